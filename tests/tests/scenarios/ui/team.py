"""A team at its shared dashboard: one starts a runbook, a second approves it on a phone, and a third is turned away."""

import json
import os
import re
from pathlib import Path

from playwright.sync_api import Browser, Locator, expect

from company import Company, add, company
from rig import DESKTOP, Window, apply, chromium, cli, gate, state_of

PHONE = {"width": 390, "height": 844}
SCREENSHOTS = os.environ["LEASEHAND_TEST_SCREENSHOTS"]


class Person(Window):
    def __init__(self, browser: Browser, corp: Company, viewport: dict[str, int] = DESKTOP) -> None:
        self.provider = corp.provider
        super().__init__(browser.new_context(viewport=viewport, ignore_https_errors=True), f"{corp.origin}/")

    def fault(self, text: str) -> None:
        if not self.page.url.startswith(self.provider.origin):
            super().fault(text)

    def may_fetch(self, url: str) -> bool:
        return url.startswith((self.base, f"{self.provider.origin}/"))

    def button(self, name: str) -> Locator:
        return self.page.get_by_role("button", name=name, exact=True)

    def sign_in(self, name: str) -> None:
        self.page.get_by_role("link", name="Sign in", exact=True).click()
        self.provider.sign_in(self.page, name)

    def looks_right(self, name: str) -> None:
        """No page is wider than a phone. Its pictures are saved if a folder is named for them."""
        own = self.page.viewport_size
        for look, viewport in {"light": DESKTOP, "dark": DESKTOP, "phone": PHONE}.items():
            self.page.set_viewport_size(viewport)
            self.page.emulate_media(color_scheme="dark" if look == "dark" else "light")
            if SCREENSHOTS:
                self.page.screenshot(path=Path(SCREENSHOTS, f"{name}-{look}.png"), animations="disabled")
        assert self.page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], name
        self.page.set_viewport_size(own)


def add_runbooks() -> None:
    inputs = {
        "host": {"type": "host", "within": "role=web", "description": "The web server"},
        "service": {"choices": ["nginx", "app"], "description": "What to restart"},
        "ticket": {"pattern": "OPS-[0-9]+", "description": "The incident, as in OPS-12"},
    }
    steps = [{"id": "restart", "run": ["echo", "restarted {{ inputs.service }} for {{ inputs.ticket }}"]}]
    restart = {
        "name": "restart",
        "description": "Restarts a service on one web server",
        "approve": {"by": ["group/sre"]},
    }
    workflow = {"hosts": "{{ inputs.host }}", "inputs": inputs, "steps": steps}
    add("runbook", restart | {"callers": ["group/on-call"], "workflow": workflow})
    disks = {"name": "disk-usage", "description": "Shows how full each web server's disks are"}
    add("runbook", disks | {"callers": ["group/on-call"], "workflow": {"hosts": "role=web", "steps": [{"run": "df"}]}})


def on_call_starts_a_runbook(ui: Person) -> str:
    ui.go("runbooks")
    expect(ui.page.get_by_role("link", name="Sign in", exact=True)).to_be_visible()
    ui.looks_right("signed-out")
    ui.sign_in("olivia")
    expect(ui.page.locator("#user")).to_contain_text("olivia@corp")
    assert "token" not in ui.page.url and ui.page.evaluate("document.cookie") == ""
    ui.shows("disk-usage")
    ui.looks_right("runbooks")
    ui.page.get_by_role("link", name="restart").click()
    ui.page.get_by_label(re.compile("^host")).fill("web-1")
    ui.page.get_by_label(re.compile("^service")).select_option("nginx")
    ui.page.get_by_label(re.compile("^ticket")).fill("none")
    ui.button("Show plan").click()
    expect(ui.page.get_by_role("alert").filter(has_text="OPS-[0-9]+")).to_be_visible()
    ui.looks_right("runbook-refused")
    ui.page.get_by_label(re.compile("^ticket")).fill("OPS-12")
    ui.button("Show plan").click()
    ui.shows("restarted nginx for OPS-12")
    ui.looks_right("runbook-plan")
    assert json.loads(cli("runs", "--json")) == []
    ui.button("Start").click()
    ui.page.wait_for_url(re.compile("#/runs/"))
    ui.shows("group/sre")
    ui.looks_right("run-waiting")
    return re.search(r"#/runs/(\w+)", ui.page.url)[1]


def a_link_leads_through_signing_in_to_the_approval(ui: Person, run: str) -> None:
    ui.go(f"approvals/{run}")
    ui.sign_in("sam")
    expect(ui.button("Approve")).to_be_visible()
    assert ui.page.url.endswith(f"#/approvals/{run}")
    ui.shows("olivia@corp")
    ui.shows("OPS-12")
    ui.looks_right("approval")
    ui.go("approvals")
    ui.shows("restart")
    ui.looks_right("approvals")
    ui.go(f"approvals/{run}")
    ui.button("Approve").click()
    ui.page.wait_for_url(re.compile("#/runs/"))
    cli("attach", run)


def a_request_is_rejected_with_a_reason(ui: Person) -> None:
    run = cli("start", "restart", "--detach", "--input=host=web-2", "--input=service=app", "--input=ticket=OPS-13")
    ui.go(f"approvals/{run}")
    ui.shows("OPS-13")
    ui.looks_right("approval-changes")
    ui.button("Reject").click()
    ui.dialog.get_by_label("Reason").fill("not during the sale")
    ui.button("Reject run").click()
    ui.run_is("cancelled")
    ui.shows("not during the sale")


def somebody_without_a_grant_is_told_why(ui: Person) -> None:
    ui.go("runbooks")
    ui.sign_in("mallory")
    expect(ui.page.get_by_role("alert")).to_contain_text(re.compile("no grant of issuer corp matches.*sales"))
    ui.looks_right("refused")


def a_run_is_paused_resumed_and_rolled_back(ui: Person) -> None:
    steps, undo = [{"shell": gate("deployed")}], [{"shell": "touch undone"}]
    run = apply({"name": "deploy", "hosts": "role=web", "batch": 1, "steps": steps, "rollback": undo})
    ui.go(f"runs/{run}")
    ui.button("Pause").click()
    expect(ui.page.locator(".summary")).to_contain_text("paused")
    ui.looks_right("run-paused")
    ui.button("Resume").click()
    expect(ui.button("Pause")).to_be_visible()
    Path("deployed").touch()
    ui.run_is("succeeded")
    ui.button("Roll back…").click()
    ui.looks_right("run-rollback")
    ui.dialog.get_by_role("button", name="Roll back").click()
    ui.page.wait_for_url(lambda url: run not in url)
    ui.run_is("succeeded")
    assert Path("undone").exists()


def a_recorded_session_is_played(ui: Person) -> None:
    add("policy", {"name": "taped", "hosts": "gate", "record_sessions": True})
    cli("ssh", "gate", "echo $((6 * 7)) files are left")
    ui.go(f"runs/{json.loads(cli('runs', '--json'))[0]['id']}")
    ui.button("Play").click()
    ui.shows("42 files are left")
    ui.looks_right("recording")


def an_admin_reads_notifiers_and_the_audit_trail(ui: Person, corp: Company) -> None:
    add("notifier", {"name": "pager", "match": ["host/*/offline"], "webhook": {"url": f"{corp.origin}/unused"}})
    ui.go("notifiers")
    ui.shows("pager")
    ui.looks_right("notifiers")
    ui.go("audit?denied=1")
    ui.shows("mallory")
    ui.go("audit")
    ui.shows("ada@corp")
    ui.looks_right("audit")


def is_signed_out(ui: Person) -> None:
    expect(ui.page.get_by_role("link", name="Sign in", exact=True)).to_be_visible()
    expect(ui.rows).to_have_count(0)


with company() as corp, corp.dashboard(), chromium() as browser:
    add_runbooks()
    with Person(browser, corp) as olivia:
        run = on_call_starts_a_runbook(olivia)
        with Person(browser, corp, PHONE) as sam:
            a_link_leads_through_signing_in_to_the_approval(sam, run)
            a_request_is_rejected_with_a_reason(sam)
        olivia.run_is("succeeded")
        assert state_of(run) == "succeeded"
        olivia.go("fleet")
        expect(olivia.rows).to_have_count(3)
        cli("user", "revoke", "olivia@corp")
        is_signed_out(olivia)
        expect(olivia.page.get_by_role("alert")).to_contain_text("revoked")
    with Person(browser, corp) as mallory:
        somebody_without_a_grant_is_told_why(mallory)
    with Person(browser, corp) as ada:
        ada.go("fleet")
        ada.sign_in("ada")
        expect(ada.rows).to_have_count(3)
        a_run_is_paused_resumed_and_rolled_back(ada)
        a_recorded_session_is_played(ada)
        an_admin_reads_notifiers_and_the_audit_trail(ada, corp)
        ada.button("Sign out").click()
        is_signed_out(ada)
        ada.page.reload()
        is_signed_out(ada)
