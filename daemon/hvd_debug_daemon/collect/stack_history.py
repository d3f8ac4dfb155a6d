"""Turns successive stacks of a rank into the age of its communication call.

This is the only clock for a job with neither a readable queue nor a recorder.
"""

from __future__ import annotations

from collections.abc import Iterable
from types import ModuleType

from hvd_debug_proto.report_pb2 import STARTUP, StackCall

from .. import frameworks
from ..probes import steps
from ..probes.threads import Sample

_Place = tuple[tuple[str, int], ...]


class StackHistory:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        # The thread with no Python frame that keeps the rank's step from finishing.
        self.step_thread: Sample | None = None
        self.moved_at: float | None = None
        self.read_at: float | None = None
        self._call: StackCall | None = None
        self._caller: Sample | None = None
        self._since = self._still_since = 0.0
        self._digest: int | None = None
        self._main_place: _Place = ()

    def update(
        self,
        threads: list[Sample],
        loaded: list[ModuleType],
        files: Iterable[str],
        digest: int | None,
        now: float,
    ) -> bool:
        """Whether the call that the look before showed has returned."""
        place = _place(threads[0])
        if self.read_at is not None and place != self._main_place:
            self.moved_at = now
        caller, call = self._find_call(threads, frameworks.in_use(self._pid, loaded), files)
        ran = digest is not None and self._digest is not None and digest != self._digest
        returned = self._has_returned(caller, call, ran, alone=len(threads) == 1)
        if returned or self._call is None:
            self._since = self._still_since = now
        elif call and caller:
            if ran or digest is None:
                self._still_since = now
            # Another thread, such as a progress bar's, may run now and then.
            still_s = now - min(self._still_since, caller.asleep_since)
            call.frozen = still_s >= (now - self._since) / 2
        self._call, self._caller, self._digest = call, caller, digest
        self._main_place, self.read_at = place, now
        return returned

    def forget_call(self) -> None:
        """An operation has completed, so the call that was seen is over."""
        self._call = self._caller = None

    def waiting_s(self, now: float) -> float:
        return now - self._since if self.is_waiting else 0.0

    @property
    def is_waiting(self) -> bool:
        working = (StackCall.COMPUTING, StackCall.LOADING)
        return self._call is not None and self._call.step not in working

    def message(self) -> StackCall | None:
        if self._call is not None and self.read_at is not None:
            self._call.age_s = round(self.read_at - self._since, 2)
        return self._call

    def _find_call(
        self, threads: list[Sample], loaded: list[ModuleType], files: Iterable[str]
    ) -> tuple[Sample | None, StackCall | None]:
        self.step_thread = None
        calls = [(thread, call) for thread in threads if (call := _recognise(thread, loaded))]
        for thread, call in calls:
            if not call.step:
                return thread, call
        # Other threads use the framework for such things as preparing input.
        if not calls or not (calls[0][0] is threads[0] or _joins_a_thread(threads[0])):
            return None, None
        thread, call = calls[0]
        packages = [module.PACKAGE for module in filter(frameworks.numbers_itself, loaded)]
        call.step, self.step_thread = steps.examine(self._pid, thread, threads, packages, files)
        return thread, call

    def _has_returned(
        self, caller: Sample | None, call: StackCall | None, ran: bool, *, alone: bool
    ) -> bool:
        if self._call is None or self._caller is None:
            return False
        if call is None or caller is None or call.name != self._call.name:
            return True
        if call.step != self._call.step:
            return True
        if _place(caller) != _place(self._caller):
            return True
        if call.kind == STARTUP:  # happens once, and may poll in Python
            return False
        # Python code ran. It was this thread's if there is no other, or if this one woke up.
        waits_asleep = caller.system_call is not None and caller.system_call.name == "futex"
        woke = waits_asleep and caller.asleep_since > self._caller.asleep_since
        return ran and (alone or woke)


def _recognise(thread: Sample, loaded: list[ModuleType]) -> StackCall | None:
    system_call = thread.system_call.name if thread.system_call else ""
    return frameworks.recognise(thread.frames, loaded, system_call)


def _joins_a_thread(main: Sample) -> bool:
    return any(
        frame.file.endswith("/threading.py") and frame.function.endswith(("join", "_shutdown"))
        for frame in main.frames
    )


def _place(thread: Sample) -> _Place:
    return tuple((frame.file, frame.line) for frame in thread.frames if frame.own)
