"""A run's stages as a graph, and what comes with them: waits, ignored failures, rollback, parents and children."""

import os
import re
from pathlib import Path

from playwright.sync_api import Locator, expect

from rig import LEASEHAND, Dashboard, apply, chromium, cli, gate, start


def stage(ui: Dashboard, label: str) -> Locator:
    return ui.page.get_by_role("region", name="Stages").get_by_role("button", name=label)


def a_release_is_followed_through_its_rollback(ui: Dashboard) -> None:
    probe = {"id": "probe", "run": "false", "ignore_errors": True}
    web = [{"id": "soak", "wait": {"event": "go/on", "timeout": "10m"}, "when": "batch.number == 1"}]
    web += [{"id": "check", "shell": '[ "$LEASEHAND_HOST" = web-1 ]'}]
    undo = {"id": "undo", "shell": 'echo undone; [ "$LEASEHAND_HOST" = web-1 ]'}
    stages = [
        {"id": "build", "hosts": "gate", "steps": [probe, {"id": "make", "shell": gate("built")}]},
        {"id": "docs", "hosts": "gate", "steps": [{"id": "publish", "run": "true"}]},
        {"id": "web", "needs": "build", "hosts": "role=web", "batch": 1, "steps": web, "rollback": [undo]},
        {"id": "tell", "needs": ["build", "web"], "hosts": "gate", "steps": [{"id": "mail", "run": "true"}]},
    ]
    run = apply({"stages": stages})
    ui.go(f"runs/{run}")
    expect(stage(ui, "build: running")).to_be_visible()
    expect(ui.cell("gate probe: failed, ignored")).to_be_visible()
    expect(ui.page.locator(".canvas path")).to_have_count(4)
    build, docs, web, tell = (stage(ui, f"{name}:").bounding_box() for name in ["build", "docs", "web", "tell"])
    assert build["x"] < docs["x"] == web["x"] < tell["x"] and docs["y"] + docs["height"] < web["y"]

    cli("pause", run)
    expect(ui.page.locator(".summary")).to_contain_text("paused")
    cli("resume", run)
    Path("built").touch()
    expect(stage(ui, "docs: succeeded, after build")).to_contain_text("1 host · 1/1 job")
    ui.cell("no host soak: waiting").click()
    expect(ui.panel).to_contain_text("go/on")
    cli("emit", "go/on")
    expect(stage(ui, "web: failed")).to_contain_text("1 rolled back, 1 not")
    expect(ui.page.locator(".summary")).to_contain_text("1 rolled back, 1 not: web-2")
    expect(stage(ui, "tell: skipped")).to_be_visible()

    stage(ui, "web:").click()
    ui.page.reload()
    headers = ["Host", "websoak", "check", "rollbackundo"]
    expect(ui.page.get_by_role("columnheader")).to_have_text(headers)
    ui.cell("web-1 undo: succeeded").click()
    expect(ui.screen).to_have_text("undone")
    stage(ui, "web:").focus()
    ui.press("ArrowLeft", "Enter")
    expect(ui.rows).to_have_text([re.compile("^gate")])
    ui.page.get_by_role("button", name="Show all stages").click()
    expect(ui.rows).to_have_count(4)


def the_most_stages_open_at_the_one_that_failed(ui: Dashboard) -> None:
    stages = [{"steps": [{"wait": "1ms"}]} for _ in range(200)]
    stages[149] = {"hosts": "gate", "steps": [{"run": "false"}]}
    run = apply({"stages": stages})
    ui.go(f"runs/{run}")
    ui.run_is("failed")
    ui.page.reload()
    expect(ui.page.locator(".stage")).to_have_count(200)
    expect(stage(ui, "stage-150: failed")).to_be_in_viewport()
    expect(ui.rows.first).to_be_in_viewport()


def a_parent_and_its_child_lead_to_each_other(ui: Dashboard) -> None:
    profile = f"LEASEHAND_PROFILE={os.environ['LEASEHAND_PROFILE']}"
    parent = start("gate", f"{LEASEHAND} run web-1 --name inner -- true", "--env", profile)
    ui.go(f"runs/{parent}")
    ui.page.locator(".summary .facts div", has_text="Children").get_by_role("link").click()
    expect(ui.page.get_by_role("heading", level=1)).to_have_text("inner")
    expect(ui.page.locator(".summary")).to_contain_text(f"Parent{parent}")
    ui.go(f"runs?parent={parent}")
    expect(ui.rows).to_have_text([re.compile(f"inner child of {parent}")])


def hosts_that_were_left_out_are_named(ui: Dashboard) -> None:
    ui.go("runs/" + start("gate,gone", "true", "--offline", "skip"))
    expect(ui.page.locator(".summary")).to_contain_text("Left outgone (offline)")


with chromium() as browser, Dashboard(browser) as ui:
    a_release_is_followed_through_its_rollback(ui)
    the_most_stages_open_at_the_one_that_failed(ui)
    a_parent_and_its_child_lead_to_each_other(ui)
    hosts_that_were_left_out_are_named(ui)
