"""The port on which sidecars of other hosts call, and the credentials made for this one job."""

from __future__ import annotations

import base64
import socket
from dataclasses import dataclass, field
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from hvd_debug_daemon.inrank import variables

from ... import network

_MAX_ADDRESSES = 32


@dataclass(frozen=True)
class Port:
    """A reserved port and its credentials.

    The number must be known before the job starts, and gRPC takes too long to load. So
    `reservation` holds the port, without listening, until gRPC binds it too.
    """

    reservation: socket.socket
    certificate: str  # the job's: DER in base64, less the padding that Open MPI would garble
    server_certificate: bytes  # signed by the job's; all that a caller sees
    server_key: bytes = field(repr=False)

    @property
    def number(self) -> int:
        return int(self.reservation.getsockname()[1])

    def addresses(self) -> list[str]:
        addresses = network.own_addresses()[:_MAX_ADDRESSES] or ["127.0.0.1"]
        return [network.join(address, self.number) for address in addresses]

    def environment(self) -> dict[str, str]:
        return {
            variables.ADDRESSES: ",".join(self.addresses()),
            variables.CERTIFICATE: self.certificate,
        }


def reserve() -> Port:
    """Reserves a port and makes the job's keys. Raises OSError."""
    job_key, server_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    job = _certificate("hvd-debug job", job_key, x509.BasicConstraints(ca=True, path_length=0))
    names = x509.SubjectAlternativeName([x509.DNSName(variables.SERVER_NAME)])
    server = _certificate(variables.SERVER_NAME, server_key, names)
    pem, der = serialization.Encoding.PEM, serialization.Encoding.DER
    return Port(
        network.bind(0, shared=True),
        base64.b64encode(job.sign(job_key, hashes.SHA256()).public_bytes(der)).decode().rstrip("="),
        server.sign(job_key, hashes.SHA256()).public_bytes(pem),
        server_key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
    )


def _certificate(
    subject: str, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType
) -> x509.CertificateBuilder:
    """Valid at any time: the hosts' clocks need not agree, and the key dies with the job."""
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, subject)]))
        .issuer_name(x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "hvd-debug job")]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime(1970, 1, 1))
        .not_valid_after(datetime(9999, 12, 31))
        .add_extension(extension, critical=False)
    )
