"""The supervisor's copy of the job's output: its warnings, its head and its tail."""

from __future__ import annotations

import os
import threading

from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..logs import LogReader

HEAD_BYTES = 128 << 10
TAIL_BYTES = 512 << 10
_CHUNK = 1 << 20


class Output:
    def __init__(self, copies: list[int]) -> None:
        self._reader = LogReader()
        self._lock = threading.Lock()
        self._head, self._tail = bytearray(), bytearray()
        self._is_cut = False
        self._threads = [
            threading.Thread(target=self._read, args=[fd], daemon=True) for fd in copies
        ]
        for thread in self._threads:
            thread.start()

    @property
    def alarms(self) -> int:
        return self._reader.alarms

    def wait_for_end(self, seconds: float) -> None:
        for thread in self._threads:
            thread.join(seconds)

    def add_to(self, snapshot: Snapshot) -> None:
        with self._lock:
            snapshot.output.CopyFrom(self._reader.evidence())
            head, tail = bytes(self._head), bytes(self._tail)
        if self._is_cut:  # at line ends: half a secret would escape redaction
            head, tail = head[: head.rfind(b"\n") + 1], tail.partition(b"\n")[2]
        else:
            head, tail = head + tail, b""
        snapshot.output_head = head.decode(errors="replace")
        snapshot.output_tail = tail.decode(errors="replace")

    def _read(self, descriptor: int) -> None:
        """Whole lines at a time, so that the two streams do not cut into each other."""
        rest = b""
        while data := os.read(descriptor, _CHUNK):
            data = rest + data
            end = data.rfind(b"\n") + 1 or (len(data) if len(data) > _CHUNK else 0)
            self._keep(data[:end])
            rest = data[end:]
        self._keep(rest)

    def _keep(self, data: bytes) -> None:
        with self._lock:
            self._reader.feed(data)
            room = HEAD_BYTES - len(self._head)
            self._head += data[:room]
            self._tail += data[room:]
            if len(self._tail) > TAIL_BYTES:
                del self._tail[:-TAIL_BYTES]
                self._is_cut = True
