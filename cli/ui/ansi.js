// A terminal's control sequences, and the style that they give to text.

export const ESC = "\x1b";
/** A pattern for a control sequence, with its parameters and its command as groups, or a choice of character set. */
export const SEQUENCE = `${ESC}\\[([0-?]{0,64})[ -/]{0,4}([@-~])|${ESC}\\([0AB]`;
export const UNFINISHED_SEQUENCE = `${ESC}(\\[[0-?]{0,64}[ -/]{0,4}|\\()?`;

/** @param {string} params */
export function numbers(params) {
  return params.split(";").map((code) => Number.parseInt(code || "0", 10));
}

export class Pen {
  /** The style, as an element's classes. */
  classes = "";
  #style = { colour: "", bold: false, underline: false };

  /**
   * Backgrounds and concealment are left out, so that no job can hide its text.
   * @param {number[]} codes
   */
  restyle(codes) {
    for (let code = codes.shift(); code !== undefined; code = codes.shift()) {
      if (code === 0) this.#style = { colour: "", bold: false, underline: false };
      else if (code === 1 || code === 22) this.#style.bold = code === 1;
      else if (code === 4 || code === 24) this.#style.underline = code === 4;
      else if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) this.#style.colour = `ansi-${code % 10}`;
      else if (code === 39) this.#style.colour = "";
      else if (code === 38 || code === 48 || code === 58) {
        const [mode, index = 16] = codes.splice(0, codes[0] === 5 ? 2 : 4);
        if (code === 38) this.#style.colour = mode === 5 && index < 16 ? `ansi-${index % 8}` : "";
      }
    }
    const { colour, bold, underline } = this.#style;
    this.classes = [colour, bold && "bold", underline && "underline"].filter(Boolean).join(" ");
  }
}
