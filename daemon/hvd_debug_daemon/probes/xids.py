"""Xid events: the numbers by which NVIDIA's driver reports a GPU's errors."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterable, Iterator

from ..inrank import procfs

_log = logging.getLogger(__name__)

Slot = tuple[int, int, int]  # a PCI domain, bus and device

KERNEL_LOG = "/dev/kmsg"
# "priority,sequence,microseconds since boot,flags;text"
_RECORD = re.compile(
    rb"^\d+,\d+,(\d+),[^;\n]*;NVRM: Xid \((?:PCI:)?([\da-f]+):([\da-f]+):([\da-f]+)[^)]*\): (\d+)",
    re.MULTILINE,
)
_MAX_RECORDS = 200_000
_RECORD_BYTES = 8192
_MAX_SHOWN = 8
_CLEANUP = 45  # the driver has removed a process that was killed, which is no error
_MEANINGS = {
    13: "a kernel raised an exception",
    31: "a kernel used an invalid address",
    43: "the GPU stopped a faulty program",
    48: "an uncorrected memory error",
    74: "an NVLink error",
    79: "the GPU has fallen off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "the GPU's firmware does not answer",
}


def from_kernel_log(pid: int) -> dict[Slot, list[int]]:
    """Each GPU's events since the process started. Most containers may not read this log."""
    started_us = procfs.stat(pid).started * 1_000_000 // os.sysconf("SC_CLK_TCK")
    events: dict[Slot, list[int]] = {}
    try:
        for moment, domain, bus, device, number in _RECORD.findall(b"".join(_records())):
            if int(moment) >= started_us:
                slot = int(domain, 16), int(bus, 16), int(device, 16)
                events.setdefault(slot, []).append(int(number))
    except OSError as error:
        _log.debug("cannot look for Xid events in the kernel's log: %s", error)
    return events


def describe(numbers: Iterable[int]) -> list[str]:
    distinct = [number for number in dict.fromkeys(numbers) if number != _CLEANUP]
    return [
        f"Xid {number}" + (f" ({_MEANINGS[number]})" if number in _MEANINGS else "")
        for number in distinct[:_MAX_SHOWN]
    ]


def _records() -> Iterator[bytes]:
    descriptor = os.open(KERNEL_LOG, os.O_RDONLY | os.O_NONBLOCK)
    try:
        for _ in range(_MAX_RECORDS):
            try:
                record = os.read(descriptor, _RECORD_BYTES)
            except BrokenPipeError:
                continue  # the kernel has overwritten the record that was next
            except BlockingIOError:
                return
            if not record:
                return
            yield record
    finally:
        os.close(descriptor)
