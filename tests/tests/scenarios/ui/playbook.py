"""A playbook's results, as a grid of hosts by tasks."""

from pathlib import Path

from playwright.sync_api import expect

from rig import Dashboard, chromium

with chromium() as browser, Dashboard(browser) as ui:
    ui.go("runs/last")
    grid = ui.page.get_by_role("table", name="Results by host and task")
    expect(grid.get_by_role("button", name="web-3 <b>greet</b>: ok")).to_be_visible()
    expect(grid.get_by_role("button", name="web-2 wait: running")).to_be_visible()
    Path("go").touch()
    ui.run_is("failed")
    expect(grid.get_by_role("rowheader")).to_have_text(["web-2", "web-1", "web-3"])
    expect(ui.page.get_by_role("region", name="Result", exact=True)).to_contain_text("<i>unwell</i>")
    grid.get_by_role("button", name="web-1 check: skipped").click()
    expect(ui.panel.get_by_role("heading", level=3)).to_have_text("check web-1: skipped")
    ui.page.get_by_label("Filter hosts").fill("WEB-3")
    expect(grid.get_by_role("rowheader")).to_have_text(["web-3"])
    expect(ui.panel.locator("b, pre i")).to_have_count(0)

    ui.panel.get_by_role("button", name="stdout").click()
    expect(ui.screen).to_contain_text('"event": "recap"')
    ui.go("runs")
    expect(ui.rows).to_have_count(1)
