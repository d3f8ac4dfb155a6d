"""Turns a stream of output into evidence."""

from __future__ import annotations

import re

from hvd_debug_proto.output_pb2 import OutputEvidence

_HEADER = b"One or more tensors were submitted"
_ROW = re.compile(r"(\d{1,6})!?: \[(.*?)( \.\.\.)?\]")


class LogReader:
    """Reads Horovod's current stall warning."""

    def __init__(self) -> None:
        self.alarms = 0
        self._tail = b""

    def feed(self, data: bytes) -> None:
        self.alarms += (self._tail[1 - len(_HEADER) :] + data).count(_HEADER)
        self._tail = (self._tail + data)[-65536:]

    def evidence(self) -> OutputEvidence:
        evidence = OutputEvidence()
        _, found, listing = self._tail.decode(errors="replace").rpartition("Missing ranks:")
        if found:
            stall = evidence.stalls.add(count=self.alarms)
            for rank, names, cut in _ROW.findall(listing):
                stall.missing_ranks.append(int(rank))
                stall.operations.extend(n for n in names.split(", ") if n not in stall.operations)
                stall.truncated |= bool(cut)
        return evidence
