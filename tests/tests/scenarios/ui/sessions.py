"""Whom the shared dashboard answers, asked in plain HTTPS by people who sign in at the real provider."""

import json
import re
import ssl
import time
from dataclasses import dataclass
from email.message import Message
from http.client import HTTPSConnection
from pathlib import Path
from typing import Any, Self

from company import DASHBOARD_CA, Company, add, audit, company
from rig import PATIENCE_MS, cli, gate, start, state_of

API = Path(__file__).parents[4] / "cli/src/commands/ui/api.rs"
SESSION = "__Host-leasehand-session"
FORM = {"runbook": "restart", "version": 1, "inputs": {}, "hosts": "", "skip_offline": False}


@dataclass
class Answer:
    status: int
    headers: Message
    text: str

    def json(self) -> dict[str, Any] | list[Any]:
        assert self.status == 200, self
        return json.loads(self.text)

    def is_refusal(self, status: int, reason: str) -> bool:
        return self.status == status and reason in json.loads(self.text)["error"]["message"]


class Visitor:
    """Keeps cookies and the page's secret as a browser does."""

    def __init__(self, corp: Company) -> None:
        self.corp, self.secret = corp, ""
        self.cookies: dict[str, str] = {}

    def ask(self, request: str, **changed: str | None) -> Answer:
        """A keyword replaces that header, and None leaves it out."""
        method, path = request.split()
        cookies = "; ".join(f"{name}={value}" for name, value in self.cookies.items() if value)
        headers = {"origin": self.corp.origin, "cookie": cookies, "authorization": f"Bearer {self.secret}"} | changed
        body = json.dumps(FORM).encode() if re.match("POST /api/(plan|start)", request) else None
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.load_verify_locations(DASHBOARD_CA)
        connection = HTTPSConnection(self.corp.address, context=tls, timeout=PATIENCE_MS / 1000)
        connection.request(method, path, body, {name: value for name, value in headers.items() if value is not None})
        response = connection.getresponse()
        answer = Answer(response.status, response.headers, response.read().decode())
        connection.close()
        for cookie in answer.headers.get_all("set-cookie", []):
            assert cookie.startswith("__Host-") and "; Secure; HttpOnly; SameSite=" in cookie, cookie
            name, value = cookie.split(";")[0].split("=")
            self.cookies[name] = value
        return answer

    def begin(self, name: str) -> str:
        """Returns the request with which the provider sends the browser back."""
        back = self.corp.provider.authorize(self.ask("GET /login").headers["location"], name)
        return f"GET {back.removeprefix(self.corp.origin)}"

    def sign_in(self, name: str) -> Self:
        location = self.ask(self.begin(name)).headers["location"]
        assert location.startswith("/#token="), self.ask("GET /api/me")
        token = f"Bearer {location.removeprefix('/#token=')}"
        self.secret = self.ask("POST /api/session", authorization=token).json()["session"]
        assert self.ask("POST /api/session", authorization=token).is_refusal(401, "already been used")
        return self


def routes(ada: Visitor, run: str, waiting: str) -> dict[str, str]:
    """A request for each route, by its name. They are checked against the server's source, so that none is left out."""
    job = f"job?run={run}&job={ada.ask(f'GET /api/grid?run={run}').json()['jobs'][0][0]}"
    attempt = ada.ask(f"GET /api/{job}").json()["attempts"][0]["id"]
    digest = ada.ask(f"GET /api/review?run={waiting}").json()["run"]["approvals"][0]["digest"]
    reads = ["me", "status", "hosts", "host?name=web-1", "runs", "locks", "schedules", "rules", "events", "runbooks"]
    reads += ["runbook?name=restart", "host-names", "approvals", f"review?run={waiting}", "notifiers", "audit"]
    reads += [f"{name}?run={run}" for name in ["run", "why", "grid", "undo", "recording"]]
    reads += [job, f"output?attempt={attempt}&stream=stdout", f"audit-entry?seq={audit()[0]['seq']}"]
    reads += [f"results?attempt={attempt}"]
    changes = [f"{name}?run={run}" for name in ["cancel", "cancel-after-batch", "retry", "pause", "resume", "rollback"]]
    changes += ["plan", "start?key=k", f"approve?run={waiting}&digests={digest}", f"reject?run={waiting}"]
    requests = [f"GET /api/{read}" for read in reads] + [f"POST /api/{change}" for change in changes]
    named = {re.split("[/?]", request)[2]: request for request in requests}
    assert set(named) == set(re.findall(r'^ +"([a-z-]+)" =>', API.read_text(), re.MULTILINE))
    return named


def no_route_answers_a_stranger_or_another_origin(ada: Visitor, sam: Visitor, requests: list[str]) -> None:
    strangers = [
        {"cookie": None, "authorization": None},
        {"cookie": None},
        {"authorization": None},
        {"authorization": f"Bearer {sam.secret}"},
    ]
    others = ["null", "https://example.test", "https://127.0.0.1:1", f"http://{ada.corp.address}"]
    for request in [*requests, "POST /api/logout", "POST /api/session"]:
        for headers in strangers:
            assert ada.ask(request, **headers).status == 401, (request, headers)
        for origin in others + [None] * request.startswith("POST"):
            assert ada.ask(request, origin=origin).is_refusal(403, "own page"), (request, origin)
        assert ada.ask(request, host="example.test").status == 421, request
    assert ada.ask("GET /login", host="example.test").status == 421


def every_route_holds_a_viewer_to_their_rights(corp: Company, ada: Visitor, named: dict[str, str]) -> None:
    vera, gus = Visitor(corp).sign_in("vera"), Visitor(corp).sign_in("gus")
    for name, request in named.items():
        if request.startswith("POST"):
            assert ada.ask(request.replace("POST", "GET")).status == 404, request
            for visitor in [vera, gus]:
                assert (answer := visitor.ask(request)).status == 403, (request, answer)
        elif name != "recording":
            # The admin asks first, so that an answer which is shared too widely would be there to be given.
            ada.ask(request).json()
            answer = gus.ask(request)
            assert answer.status in {200, 403, 404}, (request, answer)
            assert name == "me" or answer.status != 200 or "private" not in answer.text, (request, answer)
    for name in ["hosts", "host-names", "runs", "schedules", "rules", "runbooks"]:
        assert ada.ask(named[name]).json() and gus.ask(named[name]).json() == [], name
    assert gus.ask(named["approvals"]).json()["count"] == 0
    for name in ["run", "why", "grid", "job", "output", "undo", "recording", "review", "locks", "audit", "audit-entry"]:
        assert (answer := gus.ask(named[name])).status == 403, (name, answer)
    assert vera.ask(named["run"]).json()["state"] == "running"
    assert all(vera.ask(named[name]).is_refusal(403, "is no admin") for name in ["audit", "audit-entry"])


def an_unchanged_listing_is_not_sent_again(ada: Visitor) -> None:
    tag = ada.ask("GET /api/runbooks").headers["etag"]
    assert ada.ask("GET /api/runbooks", **{"if-none-match": tag}).status == 304
    assert ada.ask("GET /api/runbooks", **{"if-none-match": tag, "cookie": None}).status == 401


def only_what_was_shown_is_approved(sam: Visitor, waiting: str, approve: str) -> None:
    assert sam.ask(f"POST /api/approve?run={waiting}&digests=other").is_refusal(409, "read it again")
    assert sam.ask(approve).json() == {"run": waiting}
    cli("attach", waiting)


def a_start_with_the_same_key_makes_one_run(corp: Company) -> None:
    olivia = Visitor(corp).sign_in("olivia")
    assert olivia.ask("POST /api/plan").json()["hosts"] == {"names": ["web-1"], "count": 1}
    first, second = (olivia.ask("POST /api/start?key=once").json()["run"] for _ in range(2))
    assert first == second and olivia.ask(f"GET /api/run?run={first}").json()["user"] == "olivia@corp"


def a_sign_in_ends_only_in_the_browser_that_began_it(corp: Company) -> None:
    own, other = Visitor(corp), Visitor(corp)
    callback = own.begin("sam")
    other.ask(callback)
    assert other.ask("GET /api/me").is_refusal(401, "not begun in this browser")
    other.cookies = dict(own.cookies)
    assert "#token=" in own.ask(callback).headers["location"]
    assert other.ask(callback).headers["location"] == "/" and not other.cookies[SESSION]


def a_refusal_ends_the_earlier_session_of_that_browser(corp: Company) -> None:
    visitor = Visitor(corp).sign_in("sam")
    visitor.ask(visitor.begin("mallory"))
    assert visitor.ask("GET /api/me").is_refusal(401, "no grant of issuer corp matches")


def signing_out_ends_that_session_alone(corp: Company, sam: Visitor) -> None:
    leaving = Visitor(corp).sign_in("sam")
    copied = dict(leaving.cookies)
    leaving.ask("POST /api/logout").json()
    assert not leaving.cookies[SESSION]
    leaving.cookies = copied
    assert leaving.ask("GET /api/hosts").is_refusal(401, "no session")
    assert "logged_out" in cli("events", "--json")
    assert len(sam.ask("GET /api/hosts").json()) == 3


def a_revocation_ends_a_session_whatever_it_asks_next(corp: Company, ada: Visitor, named: dict[str, str]) -> None:
    sessions = {name: Visitor(corp).sign_in("sam") for name in ["hosts", "runs", "grid", "events", "cancel"]}
    cli("user", "revoke", "sam@corp")
    for name, visitor in sessions.items():
        ada.ask(named["hosts"]).json()
        assert (answer := visitor.ask(named[name])).is_refusal(401, "revoked"), (name, answer)
    again = Visitor(corp)
    again.ask(again.begin("sam"))
    assert again.ask("GET /api/me").is_refusal(401, "revoked")
    cli("user", "reinstate", "sam@corp")
    assert all(visitor.ask("GET /api/hosts").status == 401 for visitor in sessions.values())


def a_session_ends_with_its_login(corp: Company) -> None:
    tim, deadline = Visitor(corp).sign_in("tim"), time.monotonic() + PATIENCE_MS / 1000
    while (answer := tim.ask("GET /api/hosts")).status == 200 and time.monotonic() < deadline:
        time.sleep(0.1)
    assert answer.is_refusal(401, "expired"), answer


def add_private_work() -> tuple[str, str]:
    """Returns a run that goes on, and one that waits for approval. All that a guest must not see says `private`."""
    workflow = {"hosts": "web-1", "steps": [{"run": ["echo", "private"]}]}
    callers = {"callers": ["group/on-call"], "approve": {"by": ["group/sre"]}}
    add("runbook", {"name": "restart", "description": "private", "workflow": workflow} | callers)
    add("schedule", {"name": "private", "every": "1d", "workflow": workflow})
    add("rule", {"name": "private", "match": "never/sent", "workflow": workflow})
    cli("emit", "app/private")
    run = start("web-1", f"echo private; touch began; {gate('never')}", "--lock", "private")
    cli("run", "web-2", "--cwd", str(Path.cwd()), "--shell", gate("began"))
    return run, cli("start", "restart", "--detach")


with company() as corp, corp.dashboard():
    run, waiting = add_private_work()
    ada, sam = Visitor(corp).sign_in("ada"), Visitor(corp).sign_in("sam")
    named = routes(ada, run, waiting)
    no_route_answers_a_stranger_or_another_origin(ada, sam, list(named.values()))
    every_route_holds_a_viewer_to_their_rights(corp, ada, named)
    an_unchanged_listing_is_not_sent_again(ada)
    a_start_with_the_same_key_makes_one_run(corp)
    a_sign_in_ends_only_in_the_browser_that_began_it(corp)
    a_refusal_ends_the_earlier_session_of_that_browser(corp)
    signing_out_ends_that_session_alone(corp, sam)
    only_what_was_shown_is_approved(sam, waiting, named["approve"])
    a_revocation_ends_a_session_whatever_it_asks_next(corp, ada, named)
    a_session_ends_with_its_login(corp)
    assert state_of(run) == "running"
    corp.provider.stop()
    assert len(ada.ask("GET /api/hosts").json()) == 3
