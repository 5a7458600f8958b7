"""Work on the loopback dashboard: a runbook's form, a run's controls, a recording, and the lists that admins read."""

import json
import os
import re
from pathlib import Path

from playwright.sync_api import expect

from rig import DESKTOP, Dashboard, apply, chromium, cli, gate, write


def picture(ui: Dashboard, name: str) -> None:
    if folder := os.environ["LEASEHAND_TEST_SCREENSHOTS"]:
        ui.page.screenshot(path=f"{folder}/work-{name}.png")


def press(ui: Dashboard, label: str) -> None:
    ui.page.get_by_role("button", name=label, exact=True).click()


def a_form_shows_the_controllers_errors_and_starts_what_was_planned(ui: Dashboard) -> None:
    inputs = {
        "host": {"type": "host", "within": "role=web", "description": "The server to work on"},
        "service": {"choices": ["nginx", "<b>app</b>"]},
        "workers": {"type": "number", "default": 4, "max": 16},
    }
    steps = [{"id": "restart", "run": ["echo", "{{ inputs.service }}", "{{ inputs.workers }}"]}]
    workflow = {"hosts": "{{ inputs.host }}", "inputs": inputs, "steps": steps}
    cli("runbook", "add", write("restart.json", {"name": "restart", "description": "Restarts", "workflow": workflow}))
    ui.press("b")
    ui.page.get_by_role("link", name="restart").click()
    picker = ui.page.get_by_role("group", name="Matching hosts")
    expect(picker.get_by_role("button")).to_have_text(["web-1", "web-2"])
    press(ui, "web-2")
    ui.page.get_by_label("service").select_option("<b>app</b>")
    ui.page.get_by_label("workers").fill("17")
    press(ui, "Show plan")
    expect(ui.page.get_by_role("alert")).to_contain_text(re.compile("workers.*16"))
    ui.page.get_by_label("workers").fill("2")
    press(ui, "Show plan")
    plan = ui.page.get_by_role("region", name="Plan")
    expect(plan).to_contain_text(re.compile("1 hostweb-2.*restart"))
    picture(ui, "form")
    ui.page.get_by_label("workers").fill("3")
    expect(plan).to_contain_text("No plan yet")
    assert json.loads(cli("runs", "--json")) == []
    press(ui, "Show plan")
    ui.page.get_by_role("button", name="Start").dblclick()
    ui.run_is("succeeded")
    expect(ui.screen).to_have_text("<b>app</b> 3")
    assert len(json.loads(cli("runs", "--json"))) == 1


def a_host_lists_only_its_own_runs(ui: Dashboard) -> None:
    ui.go("fleet?open=web-2")
    expect(ui.panel).to_contain_text(re.compile("History.*restart"))
    picture(ui, "host")
    ui.panel.get_by_role("link", name="All its runs").click()
    expect(ui.rows).to_have_count(1)
    ui.go("runs?host=web-1")
    ui.shows("No run matches")


def a_run_is_paused_resumed_and_rolled_back(ui: Dashboard) -> None:
    steps, rollback = [{"shell": gate("go")}], [{"shell": "touch undone"}]
    run = apply({"hosts": "role=web", "batch": 1, "steps": steps, "rollback": rollback})
    ui.go(f"runs/{run}")
    ui.run_is("running")
    press(ui, "Pause")
    expect(ui.page.locator(".summary .badge")).to_have_text(["running", "paused"])
    press(ui, "Resume")
    Path("go").touch()
    ui.run_is("succeeded")
    press(ui, "Roll back…")
    press(ui, "Roll back")
    ui.shows(f"Rolls back{run}")
    ui.run_is("succeeded")
    assert Path("undone").exists()


def a_recording_is_played_as_its_terminal_drew_it(ui: Dashboard) -> None:
    cli("policy", "add", write("policy.json", {"name": "recorded", "hosts": "gate", "record_sessions": True}))
    drawn = r"\033]0;title\007gone\033[2J\033[H<i>one</i>\r\ntwX\bo\033[31m red\033[0m\033[1;1H["
    cli("ssh", "-tt", "gate", f"printf '{drawn}'")
    ui.go("runs/last")
    press(ui, "Play")
    screen = ui.page.get_by_label("Recorded screen")
    expect(screen).to_have_text("[i>one</i>two red")
    expect(screen.locator(".ansi-1")).to_have_text("red")
    picture(ui, "recording")


def the_audit_trail_is_searched(ui: Dashboard) -> None:
    ui.press("8")
    ui.page.get_by_role("searchbox", name="Search these entries").fill("policy recorded")
    expect(ui.rows).to_have_count(1)
    ui.rows.click()
    expect(ui.panel).to_contain_text(re.compile("Whoadmin.*record_sessions", re.DOTALL))
    picture(ui, "audit")
    press(ui, "Denied")
    ui.shows("No entries")


def no_page_is_wider_than_a_phone(ui: Dashboard) -> None:
    ui.page.set_viewport_size({"width": 375, "height": 740})
    for route, text in {"runbooks": "Restarts", "runbooks/restart": "Show plan", "approvals": "Nothing waits"}.items():
        ui.go(route)
        ui.shows(text)
        assert ui.page.locator("main").evaluate("main => main.scrollWidth <= innerWidth"), route
    ui.page.set_viewport_size(DESKTOP)


with chromium() as browser, Dashboard(browser) as ui:
    a_form_shows_the_controllers_errors_and_starts_what_was_planned(ui)
    a_host_lists_only_its_own_runs(ui)
    a_run_is_paused_resumed_and_rolled_back(ui)
    a_recording_is_played_as_its_terminal_drew_it(ui)
    the_audit_trail_is_searched(ui)
    no_page_is_wider_than_a_phone(ui)
