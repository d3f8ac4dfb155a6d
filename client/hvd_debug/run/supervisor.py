"""The controller of a job under `run`: it watches, reports, and saves evidence before death."""

from __future__ import annotations

import os
import queue
import resource
import socket
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future, wait
from contextlib import suppress

from hvd_debug_daemon import housekeeping, threshold
from hvd_debug_daemon.inside import folders
from hvd_debug_proto.service_pb2 import STACKS, Depth
from hvd_debug_proto.snapshot_pb2 import Job, Snapshot

from ..api import SNAPSHOT_STALL_AFTER_S
from ..controller.observe import examine
from ..controller.poll import poll
from ..controller.sources import in_background
from ..diagnosis.logged import diagnose_output
from . import launch
from .abort import abort
from .announce import announce, run_hook, say
from .launch import Settings
from .output import Output
from .roster import Roster
from .server import serve
from .watchdog import Actions, Watchdog

_STEP_S = 0.25
_TICK_S = 1.0
_SEARCH_S = 4.0
_LAST_REPORTS_S = 2.0


def supervise(
    settings: Settings, job_id: str, folder: str | None, relay: socket.socket, copies: list[int]
) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # one connection for each rank
    _Supervisor(settings, job_id, relay, copies).run(folder)


class _Supervisor:
    def __init__(
        self, settings: Settings, job_id: str, relay: socket.socket, copies: list[int]
    ) -> None:
        self._settings, self._relay = settings, relay
        self._job = Job(id=job_id, command=[_text(word) for word in settings.command])
        self._roster = Roster(job_id)
        self._output = Output(copies)
        self._watchdog = Watchdog(
            self._look,
            Actions(
                report=self._report,
                recovered=lambda s: say(f"the job has recovered, after a stall of about {s:.0f} s"),
                abort=self._abort if settings.abort else None,
            ),
        )
        self._events: queue.SimpleQueue[tuple[str, int]] = queue.SimpleQueue()
        self._hooks: list[Future[None]] = []
        self._launcher = 0
        self._cancelled_at: float | None = None
        self._is_ending = False  # cancelled or aborted, with its evidence saved
        self._said_stalled = False
        self._next_tick = 0.0
        self._next_search = time.monotonic() + _SEARCH_S

    def run(self, folder: str | None) -> None:
        if folder:
            housekeeping.hold(folder)
            serve(self._roster, self._look, folder)
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            try:
                word, number = self._events.get(timeout=_STEP_S)
            except queue.Empty:
                if not self._is_ending:
                    self._watch()
                continue
            if word == launch.STARTED:
                self._launcher = number
            elif word == launch.CANCELLED:
                self._on_cancelled()
            else:
                self._on_ended(number if word == launch.ENDED else None)
                return

    def _listen(self) -> None:
        """Facts are noted here at once, so that a look which is under way takes them in."""
        with suppress(OSError):
            for word, number in map(str.split, self._relay.makefile()):
                if word == launch.CANCELLED and self._cancelled_at is None:
                    self._job.cancelled_by, self._cancelled_at = int(number), time.monotonic()
                elif word == launch.ENDED:
                    self._job.exit_status = int(number)
                self._events.put((word, int(number)))
        self._events.put(("the relay was killed", 0))

    def _tell(self, word: str, number: int = 0) -> None:
        with suppress(OSError):
            self._relay.sendall(f"{word} {number}\n".encode())

    def _look(self, depth: Depth.ValueType, suspects: Collection[int] = ()) -> Snapshot:
        members = self._roster.members()
        self._job.world_size = max((member.identity.world_size for member in members), default=0)
        snapshot = poll(members, self._job, depth, suspects)
        snapshot.job.MergeFrom(Job(cancelled_by=self._job.cancelled_by or None))
        if self._cancelled_at is not None:
            snapshot.job.cancelled_ago_s = time.monotonic() - self._cancelled_at
        self._output.add_to(snapshot)
        return snapshot

    def _stall_after_s(self) -> float:
        ranks_say = [member.stall_after_s for member in self._roster.members()]
        return self._settings.stall_after_s or min(ranks_say, default=threshold.of(os.environ))

    def _watch(self) -> None:
        now, stall_after_s = time.monotonic(), self._stall_after_s()
        if now >= self._next_search:
            self._next_search = now + max(_SEARCH_S, min(stall_after_s / 4, 15))
            if not self._roster.is_complete:
                self._roster.adopt_local_ranks()
        if now >= self._next_tick:
            self._next_tick = now + _TICK_S
            self._roster.tick_direct_ranks()
        oldest_s = max((member.waiting_s for member in self._roster.members()), default=0.0)
        stalled = oldest_s >= min(SNAPSHOT_STALL_AFTER_S, stall_after_s)
        self._say_stalled(stalled and not self._watchdog.is_hung)
        self._watchdog.step(stall_after_s, oldest_s, self._output.alarms)

    def _say_stalled(self, stalled: bool) -> None:
        if stalled != self._said_stalled:
            self._said_stalled = stalled
            self._tell(launch.STALLED, stalled)

    def _report(self, snapshot: Snapshot) -> None:
        verdict, bundle = announce(snapshot, self._settings)
        self._say_stalled(False)
        self._hooks.append(in_background(lambda: run_hook(self._settings.hook, verdict, bundle)))

    def _abort(self) -> None:
        wait(self._hooks)  # a hook may want to look at the job while it is there
        if self._job.HasField("exit_status") or self._cancelled_at is not None:
            return
        self._is_ending = True
        say("ending the job (--on-hang abort)")
        self._tell(launch.ABORTING)
        abort(self._launcher, self._job.id)

    def _on_cancelled(self) -> None:
        was_ending, self._is_ending = self._is_ending, True
        if was_ending or self._watchdog.is_hung or not self._roster.members():
            self._tell(launch.SAVED)
            return
        snapshot = examine(self._look, self._last_threshold_s(), may_pause=False).snapshot
        self._tell(launch.SAVED)
        self._report(snapshot)

    def _on_ended(self, status: int | None) -> None:
        """`status` is None if the relay is gone, and with it the job's pipes."""
        if status == 0 and not self._is_ending:
            self._watchdog.job_succeeded()
        elif status and not (self._is_ending or self._watchdog.is_hung):
            self._report_failure()
        wait(self._hooks)
        housekeeping.sweep(folders.base(dict(os.environ)), job=self._job.id)

    def _report_failure(self) -> None:
        self._output.wait_for_end(0.5)
        deadline = time.monotonic() + _LAST_REPORTS_S
        while time.monotonic() < deadline and self._sidecars_may_yet_speak():
            time.sleep(0.05)
        snapshot = self._look(STACKS)
        snapshot.stall_after_s = self._last_threshold_s()
        if snapshot.reports or diagnose_output(snapshot.output).findings:
            self._report(snapshot)

    def _sidecars_may_yet_speak(self) -> bool:
        members = self._roster.members()
        if not members:  # the job may have failed sooner than they could start
            return bool(housekeeping.folders_of_job(folders.base(dict(os.environ)), self._job.id))
        return not (self._roster.is_complete and all(member.has_ended for member in members))

    def _last_threshold_s(self) -> float:
        return min(SNAPSHOT_STALL_AFTER_S, self._stall_after_s())


def _text(word: str) -> str:
    return os.fsencode(word).decode(errors="replace")
