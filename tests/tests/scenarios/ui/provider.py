"""A real OpenID Connect provider on loopback: Debian's glewlwyd, which scripts/install-test-tools unpacks."""

import json
import os
import secrets
import shutil
import socket
import sqlite3
import ssl
import subprocess
import sys
import time
from base64 import urlsafe_b64encode
from contextlib import closing
from datetime import UTC, datetime, timedelta
from http.client import HTTPResponse
from ipaddress import ip_address
from pathlib import Path
from typing import Any, Self
from urllib import request
from urllib.parse import parse_qsl, urlencode, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from playwright.sync_api import Page

# It lies beside this Python's environment. A test has a home directory of its own.
GLEWLWYD = Path(sys.prefix).parent / "glewlwyd"
PATIENCE_S = 60
SCOPES = ["openid", "email", "profile"]
# Everyone's. It is the one that glewlwyd's schema gives to its user `admin`.
PASSWORD = "password"
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".json": "application/json"}


def write_certificates(ca: Path, certificate: Path, key: Path) -> None:
    ca_key, server_key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())

    def issue(name: str, owner: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        now, day = datetime.now(UTC), timedelta(days=1)
        issuer, subject = x509.Name.from_rfc4514_string("CN=Test CA"), x509.Name.from_rfc4514_string(f"CN={name}")
        draft = x509.CertificateBuilder(
            issuer, subject, owner.public_key(), x509.random_serial_number(), now - day, now + day
        )
        return draft.add_extension(extension, critical=True).sign(ca_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    loopback = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    ca.write_bytes(issue("Test CA", ca_key, x509.BasicConstraints(ca=True, path_length=0)))
    certificate.write_bytes(issue("Test provider", server_key, loopback))
    key.write_bytes(server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))


def signing_key() -> dict[str, str]:
    key = rsa.generate_private_key(65537, 2048).private_numbers()
    numbers = {"n": key.public_numbers.n, "e": key.public_numbers.e, "d": key.d, "p": key.p, "q": key.q}
    numbers |= {"dp": key.dmp1, "dq": key.dmq1, "qi": key.iqmp}
    jwk = {"kty": "RSA", "alg": "RS256", "use": "sig", "kid": secrets.token_hex(8)}
    for name, number in numbers.items():
        jwk[name] = urlsafe_b64encode(number.to_bytes((number.bit_length() + 7) // 8)).decode().rstrip("=")
    return jwk


class Session:
    """Someone who has signed in over the REST API. No redirect is followed."""

    def __init__(self, origin: str, ca: Path, name: str) -> None:
        self.origin, self.opener = origin, request.OpenerDirector()
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.load_verify_locations(ca)
        self.opener.add_handler(request.HTTPSHandler(context=tls))
        self.opener.add_handler(request.HTTPCookieProcessor())
        self.call("POST", "auth/", {"username": name, "password": PASSWORD})

    def open(self, method: str, url: str, body: object = None) -> HTTPResponse:
        data = None if body is None else json.dumps(body).encode()
        asked = request.Request(url, data, {"Content-Type": "application/json"}, method=method)
        return self.opener.open(asked, timeout=PATIENCE_S)

    def call(self, method: str, path: str, body: object = None) -> bytes:
        with self.open(method, f"{self.origin}/api/{path}", body) as response:
            answer = response.read()
            assert response.status == 200, (method, path, response.status, answer)
            return answer

    def redirect(self, url: str) -> str:
        with self.open("GET", url) as response:
            assert response.status == 302, (url, response.status, response.read())
            return response.headers["Location"]

    def consent(self, url: str) -> str:
        """Does what the login page does, if the URL leads there, and returns where the provider then sends one."""
        target = self.redirect(url)
        asked = dict(parse_qsl(urlsplit(target).query))
        if "callback_url" not in asked:
            return target
        self.call("PUT", f"auth/grant/{asked['client_id']}", {"scope": asked["scope"]})
        return self.redirect(f"{asked['callback_url']}&g_continue")


class Provider:
    """`url` is the issuer, and `ca` the PEM file to trust. A browser's context needs `ignore_https_errors=True`."""

    client_id = "leasehand"

    def __init__(self, folder: Path, redirect_uris: list[str]) -> None:
        self.folder, self.redirect_uris = folder.resolve(), redirect_uris
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.port: int = unused.getsockname()[1]
        self.origin = f"https://127.0.0.1:{self.port}"
        self.url = f"{self.origin}/api/oidc"
        self.ca = self.folder / "ca.pem"
        self.log = self.folder / "glewlwyd.log"
        self.keys = [signing_key()]

    def __enter__(self) -> Self:
        self._write_files()
        self.start()
        try:
            admin = self._session("admin")
            for scope in SCOPES[1:]:
                admin.call("POST", "scope/", {"name": scope, "display_name": scope, "password_required": True})
            admin.call("POST", "mod/plugin/", self._plugin())
            self.add_client(self.client_id)
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        libraries = ":".join(str(path) for path in GLEWLWYD.glob("**/lib/*-linux-*"))
        with self.log.open("a") as log:
            command = [GLEWLWYD / "usr/bin/glewlwyd", f"--config-file={self.folder}/glewlwyd.conf"]
            environment = os.environ | {"LD_LIBRARY_PATH": libraries}
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        deadline = time.monotonic() + PATIENCE_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.02)
        self.stop()
        raise AssertionError(f"glewlwyd did not start:\n{self.log.read_text()}")

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def add_client(self, client_id: str, secret: str | None = None) -> None:
        """With a secret the client is confidential, and may send it as HTTP Basic or in the form."""
        client = {
            "client_id": client_id,
            "name": client_id,
            "confidential": secret is not None,
            "redirect_uri": self.redirect_uris,
            "authorization_type": ["code", "device_authorization", "refresh_token"],
        }
        if secret is not None:
            methods = ["client_secret_basic", "client_secret_post"]
            client |= {"client_secret": secret, "token_endpoint_auth_method": methods}
        self._session("admin").call("POST", "client/", client)

    def add_user(self, name: str, groups: list[str]) -> None:
        user = {"username": name, "name": name, "password": PASSWORD, "email": f"{name}@example.com"}
        self._session("admin").call("POST", "user/", user | {"groups": groups, "scope": SCOPES})

    def sign_in(self, page: Page, name: str) -> None:
        """Returns once the browser has left the provider. The session there is dropped, so anyone can sign in next."""
        page.get_by_placeholder("Your username").fill(name)
        page.get_by_placeholder("Your password").fill(PASSWORD)
        page.get_by_role("button", name="OK", exact=True).click()
        grant, go_on = page.get_by_role("button", name="Grant access"), page.get_by_role("button", name="Continue")
        grant.or_(go_on).first.wait_for()
        if grant.is_visible():
            for scope in page.get_by_role("checkbox").all():
                scope.check()
            grant.click()
        go_on.click()
        page.wait_for_url(lambda url: not url.startswith(f"{self.origin}/"), wait_until="commit")
        page.context.clear_cookies(name="GLEWLWYD2_SESSION_ID")

    def authorize(self, url: str, name: str) -> str:
        """Returns the redirect, with its code or its error, and does not follow it."""
        return self._session(name).consent(url)

    def approve_device(self, verification_uri: str, user_code: str, name: str) -> None:
        end = self._session(name).consent(f"{verification_uri}?{urlencode({'code': user_code})}")
        assert "prompt=deviceComplete" in end, end

    def rotate_keys(self, keep_old: bool = True) -> None:
        self.keys = [signing_key(), *(self.keys if keep_old else [])]
        admin = self._session("admin")
        admin.call("PUT", "mod/plugin/oidc", self._plugin())
        admin.call("PUT", "mod/plugin/oidc/reset")

    def _session(self, name: str) -> Session:
        return Session(self.origin, self.ca, name)

    def _plugin(self) -> dict[str, Any]:
        claims = {"groups": "groups", "preferred_username": "username"}
        parameters = {
            "iss": self.url,
            "oauth-as-iss-id": True,
            # The first key signs.
            "jwks-private": json.dumps({"keys": self.keys}),
            "jwks-show": True,
            "secret-type": "public",
            "access-token-duration": 3600,
            "refresh-token-duration": 3600,
            "code-duration": 600,
            "auth-type-code-enabled": True,
            "auth-type-refresh-enabled": True,
            "auth-type-device-enabled": True,
            "device-authorization-expiration": 600,
            "device-authorization-interval": 1,
            "pkce-allowed": True,
            "pkce-required": True,
            "allowed-scope": SCOPES,
            "name-claim": "mandatory",
            "email-claim": "mandatory",
            "claims": [{"name": name, "user-property": source, "mandatory": True} for name, source in claims.items()],
        }
        return {"module": "oidc", "name": "oidc", "display_name": "OpenID Connect", "parameters": parameters}

    def _write_files(self) -> None:
        folder, share, modules = self.folder, GLEWLWYD / "usr/share", GLEWLWYD / "usr/lib/glewlwyd"
        # glewlwyd follows no link out of the directory that it serves.
        shutil.copytree(share / "glewlwyd/webapp", folder / "webapp", ignore=shutil.ignore_patterns("config.json"))
        shutil.copy(share / "glewlwyd/templates/config.json", folder / "webapp")
        write_certificates(self.ca, folder / "server.pem", folder / "server.key")
        with closing(sqlite3.connect(folder / "glewlwyd.db")) as database, database:
            database.execute("PRAGMA synchronous = OFF")
            database.executescript((share / "dbconfig-common/data/glewlwyd/install/sqlite3").read_text())
            database.execute(
                "UPDATE g_user_module_instance"
                " SET gumi_parameters = json_set(gumi_parameters, '$.data-format.groups', json(?))",
                [json.dumps({"multiple": True, "read": True, "write": True})],
            )
        types = ", ".join(f'{{ extension = "{end}"; mime_type = "{kind}" }}' for end, kind in MEDIA_TYPES.items())
        (folder / "glewlwyd.conf").write_text(f"""
            bind_address = "127.0.0.1"
            port = {self.port}
            external_url = "{self.origin}"
            api_prefix = "api"
            login_url = "login.html"
            log_mode = "console"
            log_level = "DEBUG"
            cookie_secure = 1
            use_secure_connection = true
            secure_connection_pem_file = "{folder}/server.pem"
            secure_connection_key_file = "{folder}/server.key"
            database = {{ type = "sqlite3"; path = "{folder}/glewlwyd.db" }}
            static_files_path = "{folder}/webapp/"
            static_files_mime_types = ({types})
            user_module_path = "{modules}/user"
            client_module_path = "{modules}/client"
            user_auth_scheme_module_path = "{modules}/scheme"
            plugin_module_path = "{modules}/plugin"
        """)
