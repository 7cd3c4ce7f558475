import json
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from earmark.cli.local_service import find_free_port
from earmark_client import Client
from tests.harness.deployment import Deployment
from tests.harness.siprec import LOOPBACK, PASSWORD, SiprecClient

RULES = [
    {
        "when": {"Request-URI": "^sip:recorder@"},
        "group": "calls",
        "customer": r"^sip:\+",
        "speaker_header": "X-Speaker",
    },
    {"when": {"Request-URI": "^sip:label@"}, "group": "calls", "label": 2, "call_id_header": "User-to-User"},
    {"when": {"Request-URI": "^sip:flow@"}, "group": "flow", "agent": "@bank"},
    {"when": {"X-Tenant": "^closed$"}, "group": "absent", "label": 1},
]


@pytest.fixture(scope="session")
def certificate_path(tmp_path_factory):
    """A self-signed certificate with its key, for both the server and the client."""
    key, name, now = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string("CN=test"),
        datetime.now(UTC),
    )
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(LOOPBACK))]), critical=False)
    pem = serialization.Encoding.PEM
    path = tmp_path_factory.mktemp("tls") / "certificate.pem"
    path.write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return path


@pytest.fixture(scope="session")
def siprec_service(certificate_path, voices, tmp_path_factory):
    settings = {
        "SIPREC_PORT": str(find_free_port()),
        "SIPREC_TLS_PORT": str(find_free_port()),
        "SIPREC_TLS_CERTIFICATE": str(certificate_path),
        "SIPREC_TLS_CLIENT_CA": str(certificate_path),
        "SIPREC_PASSWORD": PASSWORD,
        "SIPREC_RULES": json.dumps(RULES),
        "LIVE_IDLE_SECONDS": "5",
        "PROCESSES": "2",
    }
    with (
        Deployment(tmp_path_factory.mktemp("siprec"), None, settings) as service,
        Client(service.url, service.key) as api,
    ):
        api.put_group("calls", classifiers=[], replays="flag", false_match_rate=0.3)
        api.enrol("calls", "alto", voices["alto"][:2])
        api.wait_until_trained("calls")
        service.api = api
        service.sip_port, service.tls_port = int(settings["SIPREC_PORT"]), int(settings["SIPREC_TLS_PORT"])
        yield service
        assert "Traceback" not in service.log_path.read_text()


@pytest.fixture(scope="session")
def new_siprec_client(siprec_service, certificate_path):
    def create_client(transport="UDP", has_certificate=True, **options):
        if transport != "TLS":
            return SiprecClient(siprec_service.sip_port, transport, **options)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(certificate_path)
        if has_certificate:
            context.load_cert_chain(certificate_path)
        return SiprecClient(siprec_service.tls_port, transport, tls_context=context, **options)

    return create_client
