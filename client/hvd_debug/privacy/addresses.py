"""Replaces network addresses with stand-ins. Shared subnets stay shared: they explain hangs."""

from __future__ import annotations

import re
from ipaddress import IPv4Address, IPv6Address, IPv6Network

# What follows "version", "==", "so." or "cudnn-" is a release, such as 8.9.2.26.
_IPV4 = re.compile(
    r"(?<![\d.])(?<![Vv]ersion )(?<![Vv]ersion: )(?<!VERSION=)(?<!==)(?<![A-Za-z]-)(?<!\bv)"
    r"\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)"
)
_IPV6 = re.compile(r"(?<![\w:.])(?:[0-9a-fA-F]{0,4}:){2,7}[0-9a-fA-F]{0,4}(?![\w:]|\.\d)")
_HARDWARE = re.compile(r"(?<![\w:])[0-9a-fA-F]{2}(?::[0-9a-fA-F]{2}){5}(?:(?::\w\w){14})?(?![\w:])")

# Ranges that no real host has, so a stand-in is never taken for a real address or replaced again.
_IPV4_STAND_INS = int(IPv4Address("240.0.0.0"))
_IPV6_STAND_INS = IPv6Network("2001:db8::/32")
_HARDWARE_STAND_INS = "02:00:00:"


class Addresses:
    def __init__(self) -> None:
        self.replaced: dict[object, int] = {}
        self._networks: dict[tuple[int, int], int] = {}
        self._flips: dict[tuple[int, int], int] = {}

    def replace(self, text: str) -> str:
        if text.count(":") > 1:
            text = _IPV6.sub(self._ipv6, _HARDWARE.sub(self._hardware, text))
        return _IPV4.sub(self._ipv4, text) if text.count(".") > 2 else text

    def _ipv4(self, match: re.Match[str]) -> str:
        try:
            address = IPv4Address(match[0])
        except ValueError:
            return match[0]
        real = int(address)
        if address.is_loopback or address.is_unspecified or real >= _IPV4_STAND_INS:
            return match[0]
        self._number(address)
        # Whether a bit is flipped depends only on the bits before it, so two addresses that share
        # a subnet of /16 or smaller still do.
        low = 0
        for bit in reversed(range(16)):
            value = real >> bit & 1
            flip = self._flips.setdefault((bit, real >> bit + 1), value ^ (bit == 0))
            low |= (value ^ flip) << bit
        network = self._network(4, real >> 16) % 0xF00
        return str(IPv4Address(_IPV4_STAND_INS | network << 16 | low))

    def _ipv6(self, match: re.Match[str]) -> str:
        try:
            address = IPv6Address(match[0])
        except ValueError:
            return match[0]
        # Real addresses start at 2000::, which leaves out ::1 and slices such as x[1::2].
        if int(address) >> 112 < 0x2000 or address in _IPV6_STAND_INS:
            return match[0]
        network = self._network(6, int(address) >> 64)
        return str(_IPV6_STAND_INS[network << 64 | self._number(address)])

    def _hardware(self, match: re.Match[str]) -> str:
        if match[0].startswith((_HARDWARE_STAND_INS, "00:00:00:00:00:00")):
            return match[0]
        return _HARDWARE_STAND_INS + self._number(match[0].lower()).to_bytes(3, "big").hex(":")

    def _number(self, address: object) -> int:
        return self.replaced.setdefault(address, len(self.replaced) + 1)

    def _network(self, version: int, prefix: int) -> int:
        return self._networks.setdefault((version, prefix), len(self._networks))
