// Light or dark: as the system has it, unless the user chooses.

import { fill } from "./dom.js";

const THEMES = ["auto", "light", "dark"];

/** @param {HTMLElement} button */
export function offerThemes(button) {
  let index = Math.max(0, THEMES.indexOf(localStorage.getItem("theme") ?? ""));
  function apply() {
    const theme = THEMES[index] ?? "auto";
    document.documentElement.dataset.theme = theme;
    localStorage.setItem("theme", theme);
    fill(button, `Theme: ${theme}`);
  }
  button.dataset.key = "t";
  button.addEventListener("click", () => {
    index = (index + 1) % THEMES.length;
    apply();
  });
  apply();
}
