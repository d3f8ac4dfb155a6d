"""What native stacks add: the communication library in which a thread is stuck."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hvd_debug_proto.report_pb2 import Frame

from ...ranks import RankSet, named
from ..evidence import Evidence

_LIBRARIES = {
    "MPI": re.compile(r"^P?(MPI_\w+)"),
    "Gloo": re.compile(r"^(gloo::(?!transport)\w+)"),
    "NCCL": re.compile(r"^p?(nccl(?:All|Broadcast|Reduce|Send|Recv|Group|CommInit)\w*)"),
    "CUDA": re.compile(r"^(cu(?:da)?(?:Stream|Event|Device|Ctx)Synchronize)"),
}
_HOROVOD_STAGES = {"PerformOperation": "executing", "ComputeResponseList": "negotiating"}
_PLUMBING = re.compile(r"/(libc|libpthread|libstdc\+\+|libgcc_s|ld-linux)[.-][^/]*$|vdso")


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
    stages = (s for f in frames for name, s in _HOROVOD_STAGES.items() if name in f.function)
    in_horovod = any("horovod::common::" in frame.function for frame in frames)
    for frame in frames:
        for library, pattern in _LIBRARIES.items():
            if found := pattern.search(frame.function):
                text = f"in flight in {library} ({found[1]})"
                if in_horovod:
                    text += f", {next(stages, 'running')} on Horovod's background thread"
                return text
    return ""


def _innermost(evidence: Evidence, stack: str) -> str:
    frames = [frame for frame in evidence.stack(stack) if not _PLUMBING.search(frame.file)]
    if not frames:
        return ""
    name = frames[-1].function.partition("(")[0]
    return f"in native code at {name} ({frames[-1].file.rpartition('/')[2]})"
