"""Signing in, every page, the keyboard, both themes, and users with fewer rights."""

import os
import re
import signal
from pathlib import Path

from playwright.sync_api import Browser, expect

from rig import Dashboard, chromium, cli, gate, start, state_of, write


def says_once(ui: Dashboard, failure: str, parts: int) -> None:
    """Each part of a page asks in its own time, so the alerts are counted only when this many have failed."""
    main = ui.page.locator("main")
    expect(main.locator(".problem").nth(parts - 1)).to_be_attached()
    expect(main.get_by_role("alert")).to_have_text([re.compile(failure)])


def the_link_works_once(browser: Browser, ui: Dashboard) -> None:
    assert "token" not in ui.page.url
    assert ui.page.context.cookies() == []
    stranger = browser.new_page()
    stranger.goto(ui.link)
    expect(stranger.locator("main")).to_contain_text("this link has already been used")
    stranger.close()
    tab = ui.page.context.new_page()
    tab.goto(f"{ui.base}#/fleet?open=web-2")
    expect(tab.locator("aside")).to_contain_text("Facts")
    tab.close()


def empty_pages_say_what_to_do(ui: Dashboard) -> None:
    for key, text in {"2": "No runs yet", "3": "No lock is held", "4": "No schedules", "5": "No rules"}.items():
        ui.press(key)
        ui.shows(text)
    ui.go("runs/zzzzzzzzzzzz")
    ui.shows("Not found")
    ui.go("elsewhere")
    ui.shows("no such page")


def the_fleet_is_searched_by_keyboard(ui: Dashboard) -> None:
    ui.press("1")
    expect(ui.rows).to_have_count(3)
    expect(ui.page.locator(".card", has_text="Controllers")).to_contain_text("leader")
    expect(ui.page.locator(".card", has_text="Relays")).to_contain_text("gate 1 host")
    ui.press("/")
    ui.page.keyboard.type("ROLE=web")
    expect(ui.rows).to_have_text([re.compile("^web-1"), re.compile("^web-2.*gate")])
    ui.press("Enter", "j", "Enter")
    expect(ui.panel.get_by_role("heading", level=2)).to_have_text("web-2")
    expect(ui.page.get_by_role("grid")).to_have_css("outline-style", "solid")
    ui.page.reload()
    expect(ui.panel).to_contain_text("Viagate")
    expect(ui.cursor).to_contain_text("web-2")
    ui.press("Escape", "Escape")
    expect(ui.panel).to_be_hidden()

    search = ui.page.get_by_role("searchbox")
    search.fill("web-*&!web-1")
    expect(ui.rows).to_have_text([re.compile("^web-2")])
    search.fill("web-*&(")
    ui.shows("That cannot be used")
    search.fill("")
    cli("host", "drain", "gate")
    ui.page.get_by_role("button", name="draining 1").click()
    expect(ui.rows).to_have_text([re.compile("^gatedraining")])
    expect(ui.page.get_by_role("alert")).to_have_count(0)
    cli("host", "resume", "gate")
    ui.press("?")
    expect(ui.dialog).to_contain_text("Keyboard shortcuts")
    ui.press("Escape")


def the_theme_follows_the_system_until_it_is_chosen(ui: Dashboard) -> None:
    body, light, dark = ui.page.locator("body"), "rgb(245, 246, 248)", "rgb(15, 18, 23)"
    expect(body).to_have_css("background-color", light)
    ui.page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    ui.press("t")
    ui.page.reload()
    expect(body).to_have_css("background-color", light)


def a_wait_leads_to_its_cause(ui: Dashboard) -> None:
    holder = start("web-1", f"echo password:; {gate('released')}", "--lock", "mirror")
    waiter = start("web-2", "true", "--lock", "mirror")
    ui.go(f"runs/{waiter}")
    why = ui.page.get_by_role("region", name="Why jobs wait")
    for text in ["web-2 waits for lock mirror", "password:", f"leasehand cancel {holder}"]:
        expect(why).to_contain_text(text)
    why.get_by_role("link", name=holder).click()
    expect(ui.screen).to_have_text("password:")
    ui.press("3")
    ui.rows.filter(has_text="mirror").get_by_text("mirror").click()
    expect(ui.panel).to_contain_text(re.compile(f"Holdersrun {holder} on web-1.*in orderrun {waiter} on web-2"))
    Path("released").touch()
    ui.shows("No lock is held")


def schedules_rules_and_events_are_listed(ui: Dashboard) -> None:
    workflow = {"hosts": "web-1", "steps": [{"run": "true"}]}
    cli("schedule", "add", write("schedule.json", {"name": "yearly", "cron": "0 0 1 1 *", "workflow": workflow}))
    cli("rule", "add", write("rule.json", {"name": "react", "match": "app/*", "workflow": workflow}))
    ui.go("schedules?open=yearly")
    expect(ui.rows).to_contain_text(["0 0 1 1 *"])
    expect(ui.panel.get_by_role("listitem")).to_have_count(5)

    ui.go("events?tag=app/*")
    ui.shows("No event has this tag")
    cli("emit", "app/deployed", "--data", '{"id": 12345678901234567891, "note": "<b>a, b</b>"}')
    ui.rows.filter(has_text="app/deployed").click()
    ui.page.reload()
    expect(ui.panel.locator("pre")).to_have_text('{ "id": 12345678901234567891, "note": "<b>a, b</b>" }')

    ui.go("rules?open=react")
    ui.panel.get_by_role("link", name="All its runs").click()
    expect(ui.rows).to_have_text([re.compile("succeeded.*rule react")])
    ui.press("j", "Enter")
    ui.run_is("succeeded")


def a_schedule_shows_its_result_and_its_problem(ui: Dashboard) -> None:
    cli("host", "label", "web-1", "backup=yes")
    workflow = {"hosts": "backup=yes", "steps": [{"run": "true"}]}
    cli("schedule", "add", write("backup.json", {"name": "backup", "every": "1d", "workflow": workflow}))
    ui.go("schedules?open=backup&q=backup")
    expect(ui.rows).to_have_text([re.compile("active.*never")])
    cli("schedule", "run", "backup")
    cli("host", "label", "web-1", "backup-")
    expect(ui.rows).to_have_text([re.compile("problem.*succeeded.*(ago|just now)")])
    expect(ui.panel.get_by_role("alert")).to_contain_text(re.compile("cannot run.*backup=yes"))


def a_run_shows_its_runbook_and_the_approval_that_it_awaits(ui: Dashboard) -> None:
    workflow = {"hosts": "web-1", "steps": [{"run": "true"}]}
    runbook = {"name": "restart", "approve": {"by": ["group/sre"]}, "workflow": workflow}
    cli("runbook", "add", write("runbook.json", runbook))
    run = cli("start", "restart", "--detach")
    ui.go(f"runs/{run}")
    expect(ui.page.locator(".summary .facts")).to_contain_text(re.compile(r"Runbookrestart \(version 1\)Owneradmin"))
    expect(ui.page.locator(".approval")).to_contain_text(re.compile("needs 1 of group/sre.*Review"))
    cli("cancel", run)
    expect(ui.page.locator(".approval")).to_have_count(0)


def users_meet_their_limits(browser: Browser) -> None:
    run = start("web-1", gate("never"))
    cli("user", "add", "vera", "--role", "viewer", "--out", "vera")
    cli("user", "add", "lim", "--role", "operator", "--hosts", "web-2", "--out", "lim")
    with Dashboard(browser, "--profile", "vera") as ui:
        expect(ui.page.locator("#user")).to_have_text("vera")
        ui.go(f"runs/{run}")
        ui.run_is("running")
        expect(ui.panel).to_contain_text("following")
        ui.press("c", "Tab", "Enter")
        expect(ui.dialog.get_by_role("alert")).to_contain_text(re.compile("Not allowed.*vera"))
        assert state_of(run) == "running"
        cli("user", "revoke", "vera")
        says_once(ui, "Not allowed.*revoked", parts=4)
        expect(ui.dialog.get_by_role("alert")).to_be_visible()
    with Dashboard(browser, "--profile", "lim") as ui:
        expect(ui.rows).to_have_text([re.compile("^web-2")])
        ui.go(f"runs/{run}")
        ui.shows("uses other hosts, accounts or secrets")
        ui.go("runs?state=running")
        ui.shows("No run matches")
    cli("cancel", run)


def an_outage_is_shown_and_passes(browser: Browser) -> None:
    controller = int(os.environ["CONTROLLER_PID"])
    os.environ["LEASEHAND_PATIENCE"] = "2s"
    with Dashboard(browser) as ui:
        expect(ui.rows).to_have_count(3)
        os.kill(controller, signal.SIGSTOP)
        says_once(ui, "The cluster does not answer", parts=2)
        expect(ui.rows).to_have_count(3)
        os.kill(controller, signal.SIGCONT)
        expect(ui.page.get_by_role("alert")).to_have_count(0)
        expect(ui.page.get_by_role("status")).to_have_text("Live")


with chromium() as browser:
    with Dashboard(browser) as ui:
        the_link_works_once(browser, ui)
        empty_pages_say_what_to_do(ui)
        the_fleet_is_searched_by_keyboard(ui)
        the_theme_follows_the_system_until_it_is_chosen(ui)
        a_wait_leads_to_its_cause(ui)
        schedules_rules_and_events_are_listed(ui)
        a_schedule_shows_its_result_and_its_problem(ui)
        a_run_shows_its_runbook_and_the_approval_that_it_awaits(ui)
        ui.go("fleet")
        expect(ui.rows).to_have_count(3)
        ui.stop()
        says_once(ui, "The dashboard has stopped", parts=2)
        expect(ui.rows).to_have_count(3)
    users_meet_their_limits(browser)
    an_outage_is_shown_and_passes(browser)
