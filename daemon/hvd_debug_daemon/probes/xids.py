"""Xid events: the numbers by which NVIDIA's driver reports a GPU's errors."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ..inrank import procfs

_log = logging.getLogger(__name__)

Slot = tuple[int, int, int]  # a PCI domain, bus and device

KERNEL_LOG = "/dev/kmsg"
# "priority,sequence,microseconds since boot,flags;text"
_RECORD = re.compile(
    rb"^\d+,\d+,(\d+),[^;\n]*;NVRM: Xid \((?:PCI:)?([\da-f]+):([\da-f]+):([\da-f]+)[^)]*\): (\d+)"
    rb"(.*)",
    re.MULTILINE,
)
_MAX_RECORDS = 200_000
_RECORD_BYTES = 8192
_MAX_SHOWN = 8
_CLEANUP = 45  # the driver has removed a process that was killed, which is no error
# The events that stop a program's work on the GPU, after NVIDIA's catalogue. Any other is shown,
# but counts against the GPU only if its own text calls it fatal.
_FAULTS = {
    8: "the GPU has stopped",
    13: "a kernel raised an exception",
    31: "a kernel used an invalid address",
    43: "the GPU stopped a faulty program",
    46: "the GPU has stopped",
    48: "an uncorrected memory error",
    62: "the GPU's microcontroller has halted",
    64: "faulty memory could not be remapped",
    74: "an NVLink error",
    79: "the GPU has fallen off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    109: "a context switch timed out",
    119: "the GPU's firmware does not answer",
    120: "an error in the GPU's firmware",
    140: "an unrecovered memory error",
    158: "a fatal time-out",
}


class Xid(NamedTuple):
    number: int
    text: str = ""  # the rest of the driver's line; NVML gives none

    @property
    def is_fault(self) -> bool:
        return self.number in _FAULTS or bool(re.search(r"\bFatal\b", self.text))


def from_kernel_log(pid: int) -> dict[Slot, list[Xid]]:
    """Each GPU's events since the process started. Most containers may not read this log."""
    started_us = procfs.stat(pid).started * 1_000_000 // os.sysconf("SC_CLK_TCK")
    events: dict[Slot, list[Xid]] = {}
    try:
        for moment, domain, bus, device, number, text in _RECORD.findall(b"".join(_records())):
            if int(moment) >= started_us:
                slot = int(domain, 16), int(bus, 16), int(device, 16)
                events.setdefault(slot, []).append(Xid(int(number), text.decode(errors="replace")))
    except OSError as error:
        _log.debug("cannot look for Xid events in the kernel's log: %s", error)
    return events


def describe(events: Iterable[Xid]) -> list[str]:
    distinct = list(dict.fromkeys(event.number for event in events if event.number != _CLEANUP))
    return [
        f"Xid {number}" + (f" ({_FAULTS[number]})" if number in _FAULTS else "")
        for number in distinct[:_MAX_SHOWN]
    ]


def _records() -> Iterator[bytes]:
    with open(os.open(KERNEL_LOG, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as log:
        for _ in range(_MAX_RECORDS):
            with suppress(BrokenPipeError):  # the kernel has overwritten the record that was next
                if not (record := log.read(_RECORD_BYTES)):
                    return
                yield record
