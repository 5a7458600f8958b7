"""`leasehand login` at the real provider: with a browser and PKCE, and with the device flow."""

import json
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib import request
from urllib.error import HTTPError

from playwright.sync_api import Browser, expect

from company import Company, audit, company
from rig import LEASEHAND, PATIENCE_MS, chromium, cli


class Login:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process

    def prints(self, pattern: str) -> str:
        line = self.process.stderr.readline()
        found = re.search(pattern, line)
        assert found, line
        return found[1]

    def succeeds(self) -> str:
        printed, errors = self.process.communicate(timeout=PATIENCE_MS / 1000)
        assert self.process.returncode == 0, errors
        return printed

    def fails(self, reason: str) -> None:
        _, errors = self.process.communicate(timeout=PATIENCE_MS / 1000)
        assert self.process.returncode != 0 and reason in errors, errors


@contextmanager
def login(*args: str) -> Iterator[Login]:
    pipe = subprocess.PIPE
    with subprocess.Popen([LEASEHAND, "login", *args], stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield Login(process)
        finally:
            process.kill()


def visit(url: str) -> str:
    try:
        return request.urlopen(url, timeout=PATIENCE_MS / 1000).read().decode()
    except HTTPError as refusal:
        return refusal.read().decode()


def whoami(profile: str) -> tuple[str, str]:
    identity = json.loads(cli("--profile", profile, "whoami", "--json"))
    return identity["name"], identity["role"]


def a_browser_signs_in(corp: Company, browser: Browser) -> None:
    page = browser.new_context(ignore_https_errors=True).new_page()
    page.set_default_timeout(PATIENCE_MS)
    with login(corp.link, "--no-browser", "--out", "sam") as command:
        page.goto(command.prints(r"sign in at (\S+code_challenge_method=S256\S*)"))
        corp.provider.sign_in(page, "sam")
        expect(page.locator("body")).to_contain_text("You are signed in to Leasehand as sam@corp")
        assert "signed in as sam@corp" in command.succeeds()
    assert whoami("sam") == ("sam@corp", "operator")
    assert "hello" in cli("--profile", "sam", "run", "h1", "--", "echo", "hello")


def a_code_is_good_only_for_the_login_that_asked(corp: Company) -> None:
    with login(corp.link, "--no-browser", "--out", "first") as command:
        earlier = corp.provider.authorize(command.prints(r"sign in at (\S+)"), "sam")
    with login(corp.link, "--no-browser", "--out", "second") as command:
        state = command.prints(r"state=([\w-]+)")
        assert "not the sign-in" in visit(earlier)
        assert "You are not signed in" in visit(re.sub(r"state=[\w-]+", f"state={state}", earlier))
        command.fails("the provider")
    assert not list(Path("second").glob("*"))


def a_device_signs_in(corp: Company, name: str, command: Login) -> None:
    url, code = command.prints(r"open ([^?\s]+)"), command.prints(r"the code (\S+)")
    corp.provider.approve_device(url, code, name)


def the_device_flow_works_and_follows_new_keys(corp: Company) -> None:
    with login(corp.link, "--device", "--out", "vera") as command:
        a_device_signs_in(corp, "vera", command)
        command.succeeds()
    assert whoami("vera") == ("vera@corp", "viewer")
    cli("--profile", "vera", "logout")
    corp.provider.rotate_keys(keep_old=False)
    with login("--device", "--out", "vera") as command:
        a_device_signs_in(corp, "vera", command)
        command.succeeds()
    assert whoami("vera") == ("vera@corp", "viewer")


def those_without_a_grant_or_revoked_are_told_why(corp: Company) -> None:
    cli("user", "revoke", "vera@corp")
    for name, reason in {"mallory": "no grant of issuer corp matches", "vera": "vera@corp is revoked"}.items():
        with login(corp.link, "--no-browser", "--out", "refused") as command:
            assert reason in visit(corp.provider.authorize(command.prints(r"sign in at (\S+)"), name))
            command.fails(reason)
        assert any(entry["denied"] and reason in entry["detail"] for entry in audit()), audit()


def a_profile_outlives_the_provider(corp: Company) -> None:
    corp.provider.stop()
    with login(corp.link, "--device", "--out", "sam") as command:
        command.fails("cannot reach the provider")
    assert "hello" in cli("--profile", "sam", "run", "h1", "--", "echo", "hello")


with company() as corp:
    with chromium() as browser:
        a_browser_signs_in(corp, browser)
    a_code_is_good_only_for_the_login_that_asked(corp)
    the_device_flow_works_and_follows_new_keys(corp)
    those_without_a_grant_or_revoked_are_told_why(corp)
    a_profile_outlives_the_provider(corp)
