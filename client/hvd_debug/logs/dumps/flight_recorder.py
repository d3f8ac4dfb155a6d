"""PyTorch's Flight Recorder dumps: one file for each rank, as a pickle or as JSON."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hvd_debug_proto import flight
from hvd_debug_proto.report_pb2 import Frame, Parts, Recording

from ...ranks import MAX_RANKS
from .frames import python_frame

MAX_ENTRIES = 100_000
MAX_GROUPS = 4096


def read_dump(dump: Mapping[str, Any], files: int, parts: Parts) -> tuple[Recording, int]:
    """Return the recording and the job's size, which is at least the number of `files`.

    Raises LookupError, TypeError, ValueError or AttributeError if the dump is malformed.
    """
    entries = dump.get("entries", [])
    if len(entries) > MAX_ENTRIES or len(dump.get("pg_config", ())) > MAX_GROUPS:
        raise ValueError(f"it has more than {MAX_ENTRIES:,} entries or {MAX_GROUPS:,} groups")
    # A dump does not say when it was written, so ages count from its last entry.
    now_ns = max((entry["time_created_ns"] for entry in entries), default=0)
    trace = flight.from_dump(dump, now_ns, _site)
    ranks = {rank for members in trace.members.values() for rank in members}
    if not all(isinstance(rank, int) and 0 <= rank < MAX_RANKS for rank in ranks):
        raise ValueError(f"a rank is not between 0 and {MAX_RANKS - 1:,}")
    size = max(max(ranks, default=-1) + 1, files)
    return flight.recording([trace], size, parts), size


def _site(frames: list[dict[str, Any]]) -> Frame | None:
    found = (python_frame(frame["filename"], frame["line"], frame["name"]) for frame in frames)
    return next((frame for frame in found if frame.own and frame.file.endswith(".py")), None)
