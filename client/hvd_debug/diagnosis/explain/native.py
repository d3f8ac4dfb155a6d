"""Says, from native stacks, in which communication library a thread is stuck."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hvd_debug_proto.native_calls import native_call
from hvd_debug_proto.report_pb2 import Frame

from ...ranks import RankSet, named
from ..evidence import Evidence

_HOROVOD_STAGES = {"PerformOperation": "executing", "ComputeResponseList": "negotiating"}
_SYSTEM_LIBRARY = re.compile(r"/(libc|libpthread|libstdc\+\+|libgcc_s|ld-linux)[.-][^/]*$|vdso")


def in_flight(evidence: Evidence, ranks: RankSet) -> list[str]:
    """`rank 0: in flight in MPI (MPI_Allreduce), executing on Horovod's background thread`."""
    alike: dict[str, list[int]] = {}
    for rank in ranks & evidence.reported:
        report = evidence.reports[rank]
        calls = [_call(evidence.stack(thread.stack)) for thread in report.native_threads]
        main = [t for t in report.native_threads if t.tid == report.process.pid]
        texts = filter(None, calls) if any(calls) else (_innermost(evidence, t.stack) for t in main)
        for text in dict.fromkeys(texts):
            alike.setdefault(text, []).append(rank)
    return [f"{named(members)}: {text}" for text, members in alike.items() if text]


def _call(frames: Sequence[Frame]) -> str:
    call = native_call(frames)
    if call is None:
        return ""
    text = f"in flight in {call.library} ({call.name})"
    if not any("horovod::common::" in frame.function for frame in frames):
        return text
    stages = (s for f in frames for name, s in _HOROVOD_STAGES.items() if name in f.function)
    return f"{text}, {next(stages, 'running')} on Horovod's background thread"


def _innermost(evidence: Evidence, stack: str) -> str:
    frames = [frame for frame in evidence.stack(stack) if not _SYSTEM_LIBRARY.search(frame.file)]
    if not frames:
        return ""
    name = frames[-1].function.partition("(")[0]
    return f"in native code at {name} ({frames[-1].file.rpartition('/')[2]})"
