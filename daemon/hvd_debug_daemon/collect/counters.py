"""Tells cheaply whether a rank works or waits, from Horovod, Flight Recorder and our recorder."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from hvd_debug_proto.report_pb2 import Identity

from .. import frameworks
from ..probes import environment, horovod, process, recording
from ..probes.errors import Unreadable
from ..probes.memory import Memory, mapped_files
from .flight_history import FlightHistory
from .queue_history import QueueHistory


class Counters:
    def __init__(
        self, pid: int, identity: Identity, on_completion: Callable[[float, float], None]
    ) -> None:
        """`on_completion` gets the time of each completed operation, and that time's error."""
        self._pid, self._identity, self._on_completion = pid, identity, on_completion
        self._code_size = ""
        self._extensions: list[int] = []
        self._memos: dict[int, horovod.Memo] = {}
        self._pulse: recording.Pulse | None = None
        self.files: dict[str, int] = {}
        self.frameworks: list[ModuleType] = []
        self.queues = QueueHistory()
        self.flight = FlightHistory(pid, identity, on_completion)

    def waiting_s(self) -> float:
        recorded_s = self._pulse.waiting_s if self._pulse else 0.0
        return max(self.queues.waiting_s(), self.flight.waiting_s(), recorded_s)

    def glance(self) -> None:
        """Checks whether Horovod has completed operations, without reading its queues."""
        if self.queues.state:
            with Memory(self._pid) as memory:
                if state := horovod.glance(memory, self.queues.state):
                    self._note(state)

    def read_queues(self, *, requests: bool) -> None:
        """Updates the list of mapped files, and then reads Horovod's state."""
        code_size = process.status(self._pid).get("VmLib", "")
        if code_size != self._code_size:  # it has loaded a library, or run exec
            files = mapped_files(self._pid)
            if not files:  # it is exiting
                return
            self._extensions = [at for path, at in files.items() if horovod.EXTENSION.search(path)]
            self.files, self.frameworks = files, frameworks.loaded(files)
            self._code_size, self._memos = code_size, {}
        if not self._extensions:
            self.queues = QueueHistory()
            return
        try:
            with Memory(self._pid) as memory:
                state = horovod.read(memory, self._extensions, requests=requests, memos=self._memos)
        except horovod.Busy:
            self._on_completion(time.monotonic(), 0.0)
            return
        self._take_numbers_from(state)
        self._note(state)

    def read_pulse(self, folder: Path) -> None:
        before, self._pulse = self._pulse, None
        with suppress(ValueError):  # the report says why the recording cannot be used
            self._pulse = recording.pulse(folder, self._pid)
        moment = self._pulse and self._pulse.completed_at
        if moment and not (before and before.completed_at == moment):
            self._on_completion(moment, 0.0)

    def _note(self, state: horovod.State) -> None:
        before, now = self.queues.read_at, time.monotonic()
        if self.queues.update(state, now):
            self._on_completion(now, now - before)

    def _take_numbers_from(self, state: horovod.State) -> None:
        """Takes the rank and size from Horovod's memory, since an elastic reset changes them."""
        world, identity = state.sets.get(0), self._identity
        known = (identity.rank, identity.world_size)
        if world is None or (world.rank, len(world.members)) == known:
            return
        if identity.world_size and "HOROVOD_RANK" not in environment.read(self._pid)[1]:
            raise Unreadable(
                "Horovod runs on a part of the MPI job, and numbers its ranks in another way",
                "The verdict rests on stacks.",
            )
        identity.rank, identity.world_size = world.rank, len(world.members)
