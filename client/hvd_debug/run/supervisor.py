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
from typing import TYPE_CHECKING

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.inrank import runtime_dir
from hvd_debug_daemon.sidecar import cleanup, threshold
from hvd_debug_proto.service_pb2 import STACKS, Depth, ReportRequest
from hvd_debug_proto.snapshot_pb2 import Job, Snapshot

from .. import launcher_args
from ..api import SNAPSHOT_STALL_AFTER_S
from ..controller import elastic
from ..controller.observe import examine
from ..controller.poll import poll
from ..controller.server import trust
from ..controller.server.connection import RankConnection
from ..controller.server.missing import MissingRanks
from ..controller.server.peers import Peers
from ..controller.server.registry import RankRegistry, is_complete, is_elastic, world_size
from ..controller.server.service import serve, serve_other_hosts
from ..diagnosis.logged import diagnose_output
from . import launch
from .abort import abort
from .announce import announce, run_hook, say
from .launch import Settings
from .output import Output
from .precancel_snapshot import PrecancelSnapshot
from .watchdog import Actions, Watchdog

if TYPE_CHECKING:
    from ..controller.server.tls import Port

_STEP_S = 0.25
_TICK_S = 1.0
_SEARCH_S = 4.0
_LAST_REPORTS_S = 2.0
_NOTICE_S = 0.5  # for a notice to reach the other hosts before what it announces
_DISPUTE_S = 3.0  # a restarted rank may call a moment before the old one's last report
_LEADER_ABORTS = "the leader aborts"


def supervise(
    settings: Settings,
    job_id: str,
    folder: str | None,
    port: Port | None,
    relay: socket.socket,
    copies: list[int],
) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # one connection for each rank
    _Supervisor(settings, job_id, port, relay, copies).run(folder)


class _Supervisor:
    def __init__(
        self,
        settings: Settings,
        job_id: str,
        port: Port | None,
        relay: socket.socket,
        copies: list[int],
    ) -> None:
        self._settings, self._port, self._relay = settings, port, relay
        self._job = Job(id=job_id, command=[_text(word) for word in settings.command])
        self._roster = RankRegistry(job_id)
        self._peers = Peers(
            self._roster, self._on_notice, launcher_args.starts_every_rank(settings.command)
        )
        self._missing = MissingRanks(settings.command, port.number if port else None)
        self._output = Output(copies)
        self._keepsake = PrecancelSnapshot(self._look)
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
        self._said: set[str] = set()
        self._leader_reported = threading.Event()
        self._undisputed_at = time.monotonic()
        self._members: list[RankConnection] = []  # at the last tick
        self._threshold_s = settings.stall_after_s or threshold.of(os.environ)
        self._next_tick = 0.0
        self._next_search = time.monotonic() + _SEARCH_S

    def run(self, folder: str | None) -> None:
        if folder:
            cleanup.hold(folder)
            serve(self._roster, self._look, folder)
        if self._port:
            serve_other_hosts(self._roster, self._port)
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            try:
                word, number = self._events.get(timeout=_STEP_S)
            except queue.Empty:
                self._peers.step()
                if not self._is_ending:
                    self._watch()
                continue
            if word == launch.STARTED:
                self._launcher = number
            elif word == launch.CANCELLED:
                self._on_cancelled()
            elif word == _LEADER_ABORTS:
                abort(self._launcher, self._job.id)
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
        self._job.world_size = world_size(members)
        missing = self._missing.explain(members, self._peers.advice)
        snapshot = poll(members, self._job, depth, suspects, missing=missing)
        elastic.settle(snapshot)
        snapshot.job.MergeFrom(Job(cancelled_by=self._job.cancelled_by or None))
        if self._cancelled_at is not None:
            snapshot.job.cancelled_ago_s = time.monotonic() - self._cancelled_at
        self._output.add_to(snapshot)
        return snapshot

    def _watch(self) -> None:
        if time.monotonic() >= self._next_tick:
            self._tick()
        oldest_s = max((member.waiting_s for member in self._members), default=0.0)
        stalled = oldest_s >= min(SNAPSHOT_STALL_AFTER_S, self._threshold_s)
        self._say_stalled(stalled and not self._watchdog.is_hung)
        if not self._peers.is_following:
            self._keepsake.note(self._said_stalled and oldest_s < self._threshold_s)
            self._watchdog.step(self._threshold_s, oldest_s, self._output.alarms)

    def _tick(self) -> None:
        """Takes stock of the ranks, which is too much work for every step of a large job."""
        now, self._members = time.monotonic(), self._roster.members()
        self._next_tick = now + _TICK_S
        told_s = self._settings.stall_after_s or trust.stall_after_s(self._members)
        self._threshold_s = told_s or threshold.of(os.environ)
        everyone = self._roster.everyone()
        if not is_complete(self._members):
            self._missing.investigate(everyone)
            if now >= self._next_search:
                self._next_search = now + max(_SEARCH_S, min(self._threshold_s / 4, 15))
                self._roster.adopt_local_ranks()
        self._roster.tick_direct_ranks(self._members)
        if is_elastic(everyone) or not (dispute := trust.dispute(everyone)):
            self._undisputed_at = now
        elif now - self._undisputed_at >= _DISPUTE_S:
            self._say_once("dispute", f"{dispute}, so neither is believed")

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            say(text)

    def _notify_other_hosts(self, notice: ReportRequest) -> None:
        sends = [m.send for m in self._roster.members() if m.send and not m.is_proven]
        for send in sends:
            send(notice)
        time.sleep(_NOTICE_S if sends else 0)

    def _on_notice(self, notice: ReportRequest) -> None:
        """From the `run` that leads, once for each of our ranks, on the event loop."""
        leader = f"the `hvd-debug run` on {self._peers.meeting and self._peers.meeting.host}"
        if notice.reported:
            self._leader_reported.set()
            self._say_once("verdict", f"{leader} has printed the verdict and written the bundle")
        elif not self._settings.abort:
            self._say_once("abort", f"{leader} is ending its ranks; ours lack --on-hang abort")
        elif doubt := trust.working_here(self._roster.members(), self._threshold_s):
            self._say_once("abort", f"{leader} is ending its ranks; ours go on, since {doubt}")
        elif not self._is_ending:
            self._is_ending = True
            self._say_once("ending", "ending the job (--on-hang abort)")
            self._tell(launch.ABORTING)
            self._events.put((_LEADER_ABORTS, 0))

    def _say_stalled(self, stalled: bool) -> None:
        if stalled != self._said_stalled:
            self._said_stalled = stalled
            self._tell(launch.STALLED, int(stalled))

    def _report(self, snapshot: Snapshot) -> None:
        verdict, bundle = announce(snapshot, self._settings)
        self._say_stalled(False)
        self._notify_other_hosts(ReportRequest(reported=verdict.status))
        self._hooks.append(in_background(lambda: run_hook(self._settings.hook, verdict, bundle)))

    def _abort(self) -> None:
        wait(self._hooks)  # a hook may want to look at the job while it is there
        if self._job.HasField("exit_status") or self._cancelled_at is not None:
            return
        everyone, is_chosen = self._roster.everyone(), bool(self._settings.stall_after_s)
        if doubt := trust.doubt_about_abort(everyone, self._threshold_s, is_chosen):
            self._say_once("abort", f"the job is not ended as long as {doubt}")
            return
        self._is_ending = True
        say("ending the job (--on-hang abort)")
        if lost := sorted({m.identity.host for m in self._roster.members() if m.is_silent}):
            say(f"ranks may be left on {', '.join(lost[:8])}, which cannot be reached")
        self._tell(launch.ABORTING)
        self._notify_other_hosts(ReportRequest(aborting=True))
        abort(self._launcher, self._job.id)

    def _on_cancelled(self) -> None:
        was_ending, self._is_ending = self._is_ending, True
        if was_ending or self._watchdog.is_hung or not self._roster.members():
            self._tell(launch.SAVED)
            return
        if self._peers.is_following:  # a scheduler signals the leader too, which now looks at us
            self._leader_reported.wait(_LAST_REPORTS_S if self._said_stalled else 0)
            self._tell(launch.SAVED)
            return
        seen = examine(self._look, self._last_threshold_s(), may_pause=False)
        self._tell(launch.SAVED)
        self._report(self._keepsake.better_of(seen))

    def _on_ended(self, status: int | None) -> None:
        """`status` is None if the relay is gone, and with it the job's pipes."""
        if status == 0 and not self._is_ending:
            self._watchdog.job_succeeded()
        elif status and not (self._is_ending or self._watchdog.is_hung):
            self._report_failure()
        self._peers.finish()
        wait(self._hooks)
        cleanup.sweep(runtime_dir.base(dict(os.environ)), job=self._job.id)

    def _report_failure(self) -> None:
        self._output.wait_for_end(0.5)
        deadline = time.monotonic() + _LAST_REPORTS_S
        while time.monotonic() < deadline and self._sidecars_may_yet_speak():
            time.sleep(0.05)
        if self._peers.finish() or self._leader_reported.is_set():
            self._say_once("verdict", "the verdict comes from the `hvd-debug run` that leads")
            return
        snapshot = self._look(STACKS)
        snapshot.stall_after_s = self._last_threshold_s()
        if snapshot.reports or diagnose_output(snapshot.output).findings:
            self._report(snapshot)

    def _sidecars_may_yet_speak(self) -> bool:
        members = self._roster.members()
        if not members:  # the job may have failed sooner than they could start
            return bool(cleanup.folders_of_job(runtime_dir.base(dict(os.environ)), self._job.id))
        has_all = is_complete(members) or self._peers.has_leader
        return not (has_all and all(member.has_ended for member in members))

    def _last_threshold_s(self) -> float:
        return min(SNAPSHOT_STALL_AFTER_S, self._threshold_s)


def _text(word: str) -> str:
    return os.fsencode(word).decode(errors="replace")
