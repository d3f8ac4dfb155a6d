"""What a rank is doing while it is in no communication call: its children, waits and work."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import TYPE_CHECKING

from hvd_debug_proto.report_pb2 import Identity, Process, RankReport, Work

from ..background import in_background
from ..clock import Clock
from ..probes import activity, listeners, process
from . import children
from .counters import Counters
from .probing import SLOW_S, Probing
from .stacks import Stacks
from .stillness import Stillness
from .work import WorkMeter

if TYPE_CHECKING:
    from .chains import Followed


class Doings:
    def __init__(self, probe: Probing, identity: Identity, stacks: Stacks, clock: Clock) -> None:
        self._pid, self._probe, self._identity = probe.pid, probe, identity
        self._stacks, self._clock = stacks, clock
        self.process = Process(pid=probe.pid)
        self.children: list[children.Child] = []
        self.stillness = Stillness(probe.pid)
        self.work_meter = WorkMeter(probe.pid, identity, clock)
        self.may_read_paths = False
        self._cpu: tuple[float, float] | None = None  # a moment, and the time used until then
        self._addresses: list[str] = []
        self._addresses_for: object = None
        self._descendants: list[int] = []
        self._chains: list[Followed] = []
        self._work: Work | None = None

    @property
    def _is_outside_calls(self) -> bool:
        call = self._stacks.history.message()
        return call is None or call.background

    def follow(self) -> None:
        """Notes what only shows over time. Call it after each read of the stacks."""
        self._work, self._chains = None, []
        self._probe("children", self._note_descendants, SLOW_S)
        now, threads = self._clock.monotonic(), self._stacks.threads
        may_poll = self._is_outside_calls
        self._probe("waits", lambda: self.stillness.update(threads, now, may_poll=may_poll))

    def read(self) -> None:
        """Reads the rest, which only a report needs."""
        self.read_process()
        self._probe("children", self._read_children, SLOW_S)
        if self._is_outside_calls:
            self._probe("waits", lambda: self._read_chains(to_the_end=False))

    def read_process(self) -> None:
        described = self._probe("process", self._describe)
        if described and described.state != "Z" and any(described.command):  # it has not ended
            self.process = described

    def measure(self, counters: Counters) -> None:
        """Tells whether the rank works. This takes a second, unless it is known to have slept."""
        if self._stacks.history.read_at is not None and not self._probe.needs_a_pause:
            self._probe("activity", lambda: self._measure(counters), SLOW_S)
        self._probe("waits", lambda: self._read_chains(to_the_end=True), SLOW_S)

    def add_to(self, report: RankReport) -> None:
        report.process.MergeFrom(self.process)
        if self._work:
            report.work.CopyFrom(self._work)
        report.writers.extend(self.work_meter.writers())
        report.children.extend(child.message(report.parts) for child in self.children)
        report.chains.extend(chain.message(report.parts) for chain in self._chains)

    def _describe(self) -> Process:
        described = process.describe(self._pid)
        described.listening.extend(self._listening())
        now, used = self._clock.monotonic(), process.cpu_seconds(self._pid)
        if self._cpu and now > self._cpu[0]:
            described.cpu_percent = round(100 * (used - self._cpu[1]) / (now - self._cpu[0]))
        self._cpu = now, used
        return described

    def _listening(self) -> list[str]:
        """The kernel is slow to list sockets, so this is kept until they or its line change."""
        with suppress(OSError):
            files = process.open_files(self._pid).values()
            key = {name for name in files if name.startswith("socket:")}, self._stacks.history.place
            if key != self._addresses_for:
                self._addresses, self._addresses_for = listeners.addresses(self._pid), key
        return self._addresses

    def _note_descendants(self) -> None:
        self._descendants = children.find(self._pid, self._identity.rank)
        if self._is_outside_calls:
            self.work_meter.note(self._stacks.history.place, self._descendants)

    def _read_children(self) -> None:
        # The workers of a rank that waits for its peers explain nothing, and are many.
        now, with_stacks = self._clock.monotonic(), self._is_outside_calls
        self.children = children.read(self._descendants, self.children, now, stacks=with_stacks)

    def _read_chains(self, *, to_the_end: bool) -> None:
        from . import chains  # slow to load, and a healthy job never needs it

        rank = children.Child(self.process, self._stacks.threads)
        self._chains = chains.follow(
            rank, self.children, to_the_end=to_the_end, with_paths=self.may_read_paths
        )

    def _measure(self, counters: Counters) -> None:
        main, *others = self._stacks.threads
        wanted = [main, *(one for one in others if any(frame.own for frame in one.frames))]
        now = self._clock.monotonic()
        is_asleep = activity.all_asleep(wanted, now)
        is_idle = is_asleep and not self._descendants and self._has_idled(counters)
        work = in_background(lambda: self.work_meter.measure(is_asleep=is_asleep, is_idle=is_idle))
        try:
            children.measure_activity(self._pid, wanted, self.children, now)
        finally:
            self._work = work.result()

    def _has_idled(self, counters: Counters) -> bool:
        """Whether the scheduler shows that no thread can have moved data in the last second.

        Horovod's own thread never sleeps for long. If it has begun a cycle in that second and only
        one thread has run, then that is the one.
        """
        state = counters.queues.state
        cycled_s = time.monotonic() - ((state and state.cycle_started) or 0.0)
        sleeps = (process.longest_sleep_s(self._pid, tid) for tid in process.thread_list(self._pid))
        have_run = sum(seconds < activity.LONG_SLEEP_S for seconds in sleeps)
        return have_run <= (1 if cycled_s < activity.LONG_SLEEP_S / 2 else 0)
