"""What the browser tests share: the command line, the dashboard's process, and Chromium."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from playwright.sync_api import Browser, BrowserContext, Locator, Page, expect, sync_playwright

LEASEHAND = sys.argv[1]
PATIENCE_MS = 60_000
DESKTOP = {"width": 1400, "height": 850}
# No name resolves, so the browser reaches nothing but loopback.
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=PATIENCE_MS)


def cli(*args: str) -> str:
    return subprocess.run([LEASEHAND, *args], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def write(name: str, content: dict[str, Any]) -> str:
    Path(name).write_text(json.dumps(content))
    return name


def start(target: str, script: str, *options: str) -> str:
    """Submits a shell script that works in this directory, and returns the run's id."""
    return cli("run", target, "--detach", "--cwd", str(Path.cwd()), *options, "--shell", script)


def apply(workflow: dict[str, Any]) -> str:
    return cli("apply", write("workflow.json", {"cwd": str(Path.cwd()), **workflow}), "--detach")


def gate(name: str) -> str:
    """Shell text that waits until a file of this name exists."""
    return f"until [ -e {name} ]; do sleep 0.1; done"


def state_of(run: str) -> str:
    return next(one["state"] for one in json.loads(cli("runs", "--json")) if one["id"] == run)


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        yield browser
        browser.close()


class Window:
    """A browser of its own at a dashboard. Any fault in a script or of the policy fails the test."""

    def __init__(self, context: BrowserContext, base: str) -> None:
        self.base = base
        self.faults: list[str] = []
        self.page: Page = context.new_page()
        self.page.set_default_timeout(PATIENCE_MS)
        self.page.on("pageerror", lambda error: self.fault(str(error)))
        self.page.on("console", lambda message: "Failed to load" in message.text or self.fault(message.text))
        self.page.on("request", lambda request: self.may_fetch(request.url) or self.faults.append(request.url))
        self.rows: Locator = self.page.locator(".rows .row")
        self.cursor = self.page.locator(".row[aria-selected=true]")
        self.panel = self.page.locator("aside")
        self.screen = self.page.get_by_role("region", name="Output")
        self.dialog = self.page.get_by_role("dialog")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.page.context.close()
        assert not self.faults, self.faults

    def fault(self, text: str) -> None:
        self.faults.append(text)

    def may_fetch(self, url: str) -> bool:
        return url.startswith(self.base)

    def go(self, route: str) -> None:
        self.page.goto(f"{self.base}#/{route}")

    def press(self, *keys: str) -> None:
        for key in keys:
            self.page.keyboard.press(key)

    def shows(self, text: str) -> None:
        expect(self.page.locator("main")).to_contain_text(text)

    def cell(self, label: str) -> Locator:
        return self.page.get_by_role("img", name=label)

    def run_is(self, state: str) -> None:
        expect(self.page.locator(".summary .toolbar .badge")).to_have_text([state])


class Dashboard(Window):
    """A `leasehand ui`, and a page that has opened its link."""

    def __init__(self, browser: Browser, *options: str) -> None:
        self.process = subprocess.Popen([LEASEHAND, "ui", "--json", *options], stdout=subprocess.PIPE)
        self.link: str = json.loads(self.process.stdout.readline())["url"]
        super().__init__(browser.new_context(viewport=DESKTOP), self.link.split("#")[0])

    def __enter__(self) -> Self:
        self.page.goto(self.link)
        expect(self.page.locator("#user")).not_to_be_empty()
        return self

    def __exit__(self, *failure: object) -> None:
        self.stop()
        super().__exit__(*failure)

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()
