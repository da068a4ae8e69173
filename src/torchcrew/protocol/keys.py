"""Mutual TLS, with one self-signed certificate for each job."""

import ssl
import tempfile
from datetime import datetime, timedelta, timezone

from torchcrew.protocol.spec import Keys
from torchcrew.system.network import ports_for


def make_keys() -> Keys:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "torchcrew")])
    now = datetime.now(timezone.utc)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=2))  # Hosts' clocks disagree.
        .not_valid_after(now + timedelta(days=3650))
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Keys(certificate.public_bytes(pem).decode(), secret.decode())


def tls_context(keys: Keys, *, server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # The certificate is the identity, on whichever host.
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=keys.certificate)
    if server:
        context.num_tickets = 0  # A ticket would wake a blocking client with nothing to read.
    with tempfile.NamedTemporaryFile("w") as file:  # OpenSSL reads keys from a path only.
        file.write(keys.private_key + keys.certificate)
        file.flush()
        context.load_cert_chain(file.name)
    return context


def candidate_ports(keys: Keys) -> list[int]:
    """The ports that a batch job's hub tries in turn, so that a client needs no shared file."""
    return ports_for(keys.certificate)
