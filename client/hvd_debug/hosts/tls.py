"""A port on which other hosts call, and the certificate that is made for it."""

from __future__ import annotations

import socket
from dataclasses import dataclass, field
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from hvd_debug_daemon.inrank import variables

from .. import network
from .trust import certificate_text

_MAX_ADDRESSES = 32


@dataclass(frozen=True)
class Port:
    number: int
    certificate: str
    pem_pair: tuple[bytes, bytes] = field(repr=False)  # the private key and the certificate
    reservation: socket.socket | None = None

    def addresses(self) -> list[str]:
        addresses = network.own_addresses()[:_MAX_ADDRESSES] or ["127.0.0.1"]
        return [network.join(address, self.number) for address in addresses]

    def environment(self) -> dict[str, str]:
        return {
            variables.ADDRESSES: ",".join(self.addresses()),
            variables.CERTIFICATE: self.certificate,
        }


def reserve() -> Port:
    """Holds a free port until gRPC, which is too slow to load before the job starts, binds it.

    Linux lets only the same user bind it as well.
    """
    held = socket.socket(socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET)
    if held.family == socket.AF_INET6:
        held.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    held.bind(("", 0))
    return certify(held.getsockname()[1], held)


def certify(number: int, reservation: socket.socket | None = None) -> Port:
    """The certificate never expires: the hosts' clocks may differ, and its key dies with us."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, variables.SERVER_NAME)])
    signed = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime(1970, 1, 1))
        .not_valid_after(datetime(9999, 12, 31))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(variables.SERVER_NAME)]), False)
        .sign(key, hashes.SHA256())
    )
    certificate = certificate_text(signed.public_bytes(Encoding.DER))
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return Port(number, certificate, (private, signed.public_bytes(Encoding.PEM)), reservation)
