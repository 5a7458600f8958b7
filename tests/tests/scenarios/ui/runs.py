"""A run's grid, timeline and output, and cancelling and retrying it."""

import re
from pathlib import Path

from playwright.sync_api import expect

from rig import Dashboard, apply, chromium, cli, gate, start, state_of

MARKUP = "<img src=x onerror=console.log(1)><script>console.log(2)</script>"


def a_rollout_is_followed_and_retried(ui: Dashboard) -> None:
    steps = [
        {"id": "fetch", "run": ["echo", "{{ item }}"], "loop": ["alpha", "beta"]},
        {"id": "install", "shell": f"echo begun; {gate('installed')}; echo ended"},
        {"id": "check", "shell": '[ "$LEASEHAND_HOST" = web-1 -o -e mended ] || { echo unwell >&2; exit 3; }'},
    ]
    run = apply({"name": "release", "hosts": "role=web", "steps": steps})
    ui.go("runs/last")
    expect(ui.page.get_by_role("columnheader")).to_have_text(["Host", "fetch", "install", "check"])
    assert run in ui.page.url
    expect(ui.cell("web-1 fetch: succeeded")).to_have_text("2 of 2")
    ui.cell("web-1 fetch").click()
    ui.page.get_by_label("Job of this step").select_option(index=1)
    expect(ui.screen).to_have_text("beta")
    ui.cell("web-1 install: running").click()
    expect(ui.screen).to_have_text("begun")
    Path("installed").touch()
    expect(ui.screen.locator(".lines > div")).to_have_text(["begun", "ended"])
    ui.run_is("failed")
    expect(ui.cell("web-2 check: failed")).to_be_visible()

    ui.press("j", "l", "o")
    expect(ui.screen).to_have_text("unwell")
    expect(ui.panel).to_contain_text("Exit code3")
    ui.press("v")
    ui.page.reload()
    expect(ui.screen).to_have_text("unwell")
    expect(ui.cell("web-2 check: failed")).to_have_attribute("aria-current", "true")
    install, check = ui.cell("web-2 install").bounding_box(), ui.cell("web-2 check").bounding_box()
    assert install["x"] + install["width"] <= check["x"] + 1, (install, check)

    Path("mended").touch()
    ui.press("r")
    ui.dialog.get_by_role("button", name="Retry").click()
    ui.run_is("succeeded")
    assert run not in ui.page.url
    expect(ui.rows).to_have_text([re.compile("^web-2")])


def cancelling_asks_first(ui: Dashboard) -> None:
    run = start("role=web", gate("never"))
    ui.go(f"runs/{run}")
    ui.run_is("running")
    ui.press("c", "Enter")
    expect(ui.dialog).to_have_count(0)
    assert state_of(run) == "running"
    ui.press("c", "Tab", "Enter")
    ui.run_is("cancelled")
    assert state_of(run) == "cancelled"

    ui.go("runs/" + start("role=web", gate("batch"), "--batch", "1"))
    expect(ui.cell("web-1 run: running")).to_be_visible()
    ui.page.get_by_role("button", name="Cancel run").click()
    ui.dialog.get_by_role("button", name="Stop after this batch").click()
    expect(ui.dialog).to_have_count(0)
    Path("batch").touch()
    ui.run_is("cancelled")
    expect(ui.cell("web-1 run: succeeded")).to_be_visible()


def every_attempt_can_be_read(ui: Dashboard) -> None:
    script = "[ -e tried ] && echo second || { touch tried; echo first; exit 1; }"
    ui.go("runs/" + start("web-1", script, "--retries", "1", "--retry-delay", "100ms"))
    expect(ui.screen).to_have_text("second")
    ui.page.get_by_label("Attempt").select_option("1")
    expect(ui.screen).to_have_text("first")


def output_and_names_stay_text(ui: Dashboard) -> None:
    # The first part ends within a colour sequence, and the second within a character.
    Path("one").write_bytes(f"{MARKUP}\n10%\r100%\r\n\x1b]0;title\x07\x00\u202eabc\n\x1b[2K\x1b[3".encode())
    Path("two").write_bytes(b"1mred\x1b[0m \xff \xc3")
    Path("three").write_bytes(b"\xa9\n")
    script = f"cat one; {gate('go2')}; cat two; {gate('go3')}; cat three"
    cli("host", "label", "web-1", "note=<i>x</i>")
    ui.go("runs/" + apply({"name": MARKUP + "\u202e", "hosts": "web-1", "steps": [{"shell": script}]}))
    expect(ui.screen).to_contain_text("abc")
    Path("go2").touch()
    expect(ui.screen.locator(".ansi-1")).to_have_text("red")
    Path("go3").touch()
    lines = [MARKUP, "100%", r"\x1b]0;title\x07\x00\u{202e}abc", "red \ufffd é"]
    expect(ui.screen.locator(".lines > div")).to_have_text(lines)
    expect(ui.page.get_by_role("heading", level=1)).to_have_text(MARKUP + r"\u{202e}")
    for route, text in {"runs": MARKUP, "fleet": "note=<i>x</i>"}.items():
        ui.go(route)
        ui.shows(text)
        expect(ui.page.locator("main img, main script, main .row code i")).to_have_count(0)


def a_flood_of_output_is_bounded(ui: Dashboard) -> None:
    run = start("web-1", f"seq 2000000; touch flooded; {gate('more')}; echo the end")
    cli("run", "web-1", "--cwd", str(Path.cwd()), "--shell", gate("flooded"))
    ui.go(f"runs/{run}")
    lines = ui.screen.locator(".lines > div")
    expect(lines.last).to_have_text("2000000")
    Path("more").touch()
    for _ in ["live", "ended"]:
        expect(lines.last).to_have_text("the end")
        expect(lines.last).to_be_in_viewport()
        assert lines.count() == 5000
        expect(lines.first).to_have_text("1995002")
        ui.run_is("succeeded")
        command = ui.panel.locator("footer code").inner_text()
        ui.page.reload()
    assert cli(*command.split()[1:]).count("\n") == 2_000_000


def many_steps_come_in_pages(ui: Dashboard) -> None:
    run = apply({"hosts": "web-1", "steps": [{"run": ["echo", f"n{step}"]} for step in range(1, 23)]})
    # Left to itself, the page would choose whichever job is running just then, and show that job's page of steps.
    ui.go(f"runs/{run}?job=0.0.0.0")
    ui.run_is("succeeded")
    ui.cell("web-1 step-20: succeeded").click()
    ui.press("l")
    expect(ui.page.get_by_role("columnheader")).to_have_text(["Host", "step-21", "step-22"])
    expect(ui.screen).to_have_text("n21")


with chromium() as browser, Dashboard(browser) as ui:
    a_rollout_is_followed_and_retried(ui)
    cancelling_asks_first(ui)
    every_attempt_can_be_read(ui)
    output_and_names_stay_text(ui)
    a_flood_of_output_is_bounded(ui)
    many_steps_come_in_pages(ui)
