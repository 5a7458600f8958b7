"""10,000 hosts that have enrolled and are offline, and a run that waits for all of them."""

import re

from playwright.sync_api import expect

from rig import Dashboard, apply, chromium

MAX_ELEMENTS = 1000


def the_last_row_is_reached(ui: Dashboard) -> None:
    expect(ui.page.get_by_role("grid")).to_have_attribute("aria-rowcount", "10001")
    ui.press("j", "End")
    expect(ui.cursor).to_contain_text("node-09999")
    expect(ui.cursor).to_be_in_viewport(ratio=0.9)
    assert ui.page.locator("*").count() < MAX_ELEMENTS


with chromium() as browser, Dashboard(browser) as ui:
    the_last_row_is_reached(ui)
    ui.shows("0 of 10,000")
    ui.page.get_by_role("searchbox").fill("node-0777")
    expect(ui.rows).to_have_count(10)
    ui.page.get_by_role("searchbox").fill("node-*4321")
    expect(ui.rows).to_have_text([re.compile("^node-04321")])

    steps = [{"id": name, "run": "true"} for name in ["first", "second"]]
    run = apply({"hosts": "all", "wait_online": "1h", "steps": steps})
    ui.go(f"runs/{run}")
    ui.shows(f"leasehand why {run}")
    the_last_row_is_reached(ui)
    expect(ui.panel).to_contain_text(re.compile("node-09999 first.*waits for"))
    ui.press("v")
    expect(ui.cursor.locator(".track")).to_be_visible()
    ui.press("c", "Tab", "Enter")
    ui.run_is("cancelled")

    ui.go("events?tag=host/*/enrolled")
    expect(ui.page.get_by_role("grid")).to_have_attribute("aria-rowcount", "201")
    ui.page.get_by_role("button", name="Older").click()
    expect(ui.page.get_by_role("grid")).to_have_attribute("aria-rowcount", "401")
