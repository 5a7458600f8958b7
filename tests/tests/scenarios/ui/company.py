"""A company whose people sign in at the real provider, and the dashboard that they share."""

import json
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from provider import Provider, write_certificates
from rig import LEASEHAND, cli, write

# The provider's groups for each person. No grant matches Mallory's.
PEOPLE = {
    "olivia": ["on-call"],
    "sam": ["sre"],
    "ada": ["admins"],
    "vera": ["staff"],
    "gus": ["guests"],
    "tim": ["temps"],
    "mallory": ["sales"],
}
GRANTS = [
    {"claims": {"groups": "admins"}, "role": "admin", "groups": ["sre"]},
    {"claims": {"groups": "sre"}, "role": "operator", "groups": ["sre"]},
    {"claims": {"groups": "on-call"}, "role": "viewer", "groups": ["on-call"]},
    {"claims": {"groups": "staff"}, "role": "viewer"},
    {"claims": {"groups": "guests"}, "role": "viewer", "own_runs": True},
    {"claims": {"groups": "temps"}, "role": "viewer", "ttl": "1s"},
]
DASHBOARD_CA = Path("ui-ca.pem")


@dataclass
class Company:
    provider: Provider
    link: str
    # The provider wants each redirect address exactly, so the dashboard's is chosen before either starts.
    address: str

    @property
    def origin(self) -> str:
        return f"https://{self.address}"

    @contextmanager
    def dashboard(self) -> Iterator[None]:
        """It has no profile, and so no rights of its own."""
        write_certificates(DASHBOARD_CA, Path("ui.pem"), Path("ui.key"))
        Path("ui.key").chmod(0o600)
        options = ["--listen", self.address, "--login", self.link, "--cert", "ui.pem", "--key", "ui.key"]
        command = [LEASEHAND, "ui", "--json", *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env={"HOME": "nowhere"}) as process:
            try:
                assert json.loads(process.stdout.readline()) == {"url": self.origin, "issuer": "corp"}
                yield
            finally:
                process.terminate()
        assert process.returncode == 0


@contextmanager
def reserved_port() -> Iterator[int]:
    """A socket that is only bound keeps the system from giving its port away, and lets a server listen there."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def company() -> Iterator[Company]:
    with reserved_port() as login_port, reserved_port() as port:
        redirects = [f"http://127.0.0.1:{login_port}/callback", f"https://127.0.0.1:{port}/callback"]
        with Provider(Path("provider"), redirects) as provider:
            for name, groups in PEOPLE.items():
                provider.add_user(name, groups)
            issuer = {"name": "corp", "url": provider.url, "client_id": provider.client_id, "ca": str(provider.ca)}
            added = add("issuer", issuer | {"redirect_port": login_port, "grants": GRANTS})
            yield Company(provider, added["link"], f"127.0.0.1:{port}")


def add(noun: str, definition: dict[str, Any]) -> dict[str, Any]:
    return json.loads(cli(noun, "add", write(f"{noun}.json", definition), "--json"))


def audit() -> list[dict[str, Any]]:
    return json.loads(cli("audit", "--json"))
