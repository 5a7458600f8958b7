"""Mail servers on loopback: with STARTTLS, with implicit TLS and with neither.

It writes its CA to ca.pem, and prints its ports and then each mail as a line of JSON.
"""

import asyncio
import datetime
import email.policy
import ipaddress
import json
import ssl
from pathlib import Path

from aiosmtpd.smtp import SMTP, AuthResult
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

LOOPBACK = "127.0.0.1"
PEM = serialization.Encoding.PEM


def certify(subject, key, issuer_key, extension):
    def name(text):
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name("ca"), name(subject), key.public_key(), x509.random_serial_number())
    builder = builder.not_valid_before(now - day).not_valid_after(now + day).add_extension(extension, False)
    return builder.sign(issuer_key, hashes.SHA256()).public_bytes(PEM)


def tls_context():
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    Path("ca.pem").write_bytes(certify("ca", ca_key, ca_key, x509.BasicConstraints(True, None)))
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(LOOPBACK))])
    private = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    Path("server.pem").write_bytes(certify("server", key, ca_key, address) + private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("server.pem")
    return context


class Printer:
    async def handle_DATA(self, server, session, envelope):
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        encrypted = server.transport.get_extra_info("ssl_object") is not None
        seen = {"to": envelope.rcpt_tos, "headers": dict(mail), "text": mail.get_content(), "encrypted": encrypted}
        print(json.dumps(seen), flush=True)
        return "250 OK"


def authenticate(server, session, envelope, mechanism, login):
    return AuthResult(success=(login.login, login.password) == (b"ops", b"correct horse"), handled=False)


async def listen(implicit=None, starttls=None):
    options = {"hostname": "test", "authenticator": authenticate, "auth_required": True, "auth_require_tls": False}
    server = await asyncio.get_running_loop().create_server(
        lambda: SMTP(Printer(), tls_context=starttls, **options), LOOPBACK, 0, ssl=implicit
    )
    return server.sockets[0].getsockname()[1]


async def main():
    tls = tls_context()
    ports = {"starttls": await listen(starttls=tls), "implicit": await listen(implicit=tls), "plain": await listen()}
    print(json.dumps(ports), flush=True)
    await asyncio.Event().wait()


asyncio.run(main())
