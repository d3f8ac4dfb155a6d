"""Finds the source lines of the return addresses that `--record-mpi` writes."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from hvd_debug_proto.report_pb2 import Frame

from ..inrank import headroom
from . import compiled
from .errors import Unreadable

_frames: dict[int, dict[int, Frame]] = {}  # by pid and address; they outlive the process


def known(pid: int) -> dict[int, Frame]:
    return _frames.get(pid, {})


def look_up(pid: int, addresses: Iterable[int]) -> None:
    """Makes these addresses known, if it can. A call without a line is still worth having."""
    new = sorted(set(addresses) - {0, *known(pid)})
    if new and not headroom.shortage():
        with suppress(OSError, Unreadable):
            _frames[pid] = {**known(pid), **compiled.callers_at(pid, new)}
