"""Mutual TLS, with one self-signed certificate for each job."""

import hashlib
import os
import ssl
import tempfile
from datetime import datetime, timezone
from typing import Any

from torchcrew.protocol.spec import Keys
from torchcrew.system.network import ports_for


def make_keys() -> Keys:
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec

    return _certified(ec.generate_private_key(ec.SECP256R1()), hashes.SHA256())


def derive_keys(secret: str) -> Keys:
    """The same wherever the secret is known, since Ed25519 signs without chance."""
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    cost = {"n": 1 << 15, "r": 8, "p": 1, "maxmem": 1 << 26}  # Of each guess at the secret.
    seed = hashlib.scrypt(os.fsencode(secret), salt=b"torchcrew", dklen=32, **cost)
    return _certified(Ed25519PrivateKey.from_private_bytes(seed), None)


def _certified(key: Any, digest: Any) -> Keys:
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization

    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "torchcrew")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(1)
        .not_valid_before(datetime(1970, 1, 1, tzinfo=timezone.utc))  # Hosts' clocks disagree.
        .not_valid_after(datetime(9999, 1, 1, tzinfo=timezone.utc))
        .sign(key, digest)
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Keys(certificate.public_bytes(pem).decode(), secret.decode())


def tls_context(keys: Keys, *, server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.set_ecdh_curve("prime256v1")  # In OpenSSL 3.0, the default makes a handshake slow.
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
