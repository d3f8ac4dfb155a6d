"""Decides what `run` does about a hang, a failure or a cancellation: report, abort, or nothing."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.clock import Clock
from hvd_debug_daemon.sidecar.termination import end_job
from hvd_debug_proto.agent_pb2 import Notice
from hvd_debug_proto.service_pb2 import STACKS
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..controller.observe import examine
from ..diagnosis import diagnose
from ..messages import say, say_once
from ..network import join
from .announce import announce, run_hook
from .job_watch import JobWatch
from .launched_job import LaunchedJob
from .precancel_snapshot import PrecancelSnapshot
from .settings import Settings

_STEP_S = 0.25
_LAST_REPORTS_S = 2.0
_log = logging.getLogger(__name__)


def supervise(
    settings: Settings, job: LaunchedJob, folder: str, sleep: Callable[[float], bool]
) -> None:
    """Returns after `sleep` has returned False."""
    supervisor = Supervisor(settings, job)
    job.serve(folder, supervisor.on_notice)
    if address := settings.metrics:
        from . import metrics

        watch = supervisor.watch
        try:
            metrics.serve(address, partial(metrics.of_job, watch), watch.is_unhealthy)
        except (OSError, UnicodeError) as error:
            say(f"no metrics: cannot listen on {join(*address)} ({error}). The job goes on.")
    while sleep(_STEP_S):
        supervisor.step()
    supervisor.finish()


class Supervisor:
    def __init__(self, settings: Settings, job: LaunchedJob, clock: Clock = time) -> None:
        self._settings, self._job, self._launcher, self._clock = settings, job, job.launcher, clock
        self.watch = JobWatch(job, settings, self._report, self._abort, clock)
        self._precancel = PrecancelSnapshot(job.look, clock)
        self._tasks: list[Future[None]] = []  # hooks, and an abort that the leader has ordered
        self._is_ending = False  # cancelled or aborted, with its evidence saved
        self._leader_reported = threading.Event()

    def step(self) -> None:
        self._report_cancellation()
        if self._is_ending:
            return
        job = self._job
        job.refresh()
        if not job.hosts.peers.is_following:
            self._precancel.note(self.watch.is_stalled and job.status.waiting_s < job.threshold_s)
            self.watch.step()

    def finish(self) -> None:
        """Call this once the launcher has ended, or the wrapper has been killed."""
        self._report_cancellation()
        if self._launcher.has_ended and not self._is_ending:
            _log.info("the job has ended with status %d", self._launcher.status)
            if self._launcher.status == 0:
                self.watch.watchdog.recover()
                self._job.tell_first_failure()
            elif not self.watch.watchdog.is_hung:
                self._report_failure()
        self._job.hosts.peers.finish()
        wait(self._tasks)

    def on_notice(self, notice: Notice) -> None:
        """Called on the event loop, with word from the `run` that leads."""
        endpoint = self._job.hosts.peers.endpoint
        leader = f"the `hvd-debug run` on {endpoint and endpoint.host}"
        if notice.reported:
            self._leader_reported.set()
            say_once("verdict", f"{leader} has printed the verdict and written the bundle")
        elif not self._settings.abort:
            say_once("abort", f"{leader} is ending its ranks; ours lack --on-hang abort")
        elif not self._is_ending:
            self._begin_abort()
            ending = partial(end_job, self._launcher.pid, self._job.description.id)
            self._tasks.append(in_background(ending))

    def _report(self, snapshot: Snapshot) -> None:
        verdict, bundle = announce(snapshot, self._settings, os.geteuid(), self._job.output)
        self._job.hosts.notify(Notice(reported=verdict.status))
        if hook := self._settings.hook:
            self._tasks.append(in_background(lambda: run_hook(hook, verdict, bundle)))

    def _abort(self) -> None:
        job = self._job
        if not all(task.done() for task in self._tasks):
            return  # a hook may want to look at the job; the watchdog looks and asks again
        if self._launcher.has_ended or self._launcher.cancelled_by:
            return
        if job.hosts.hide_ranks_for_want_of_the_key():  # those ranks may be at work
            doubt = "some ranks are not seen for want of the key"
            say_once("abort", f"the job is not ended as long as {doubt}")
            return
        self._begin_abort()
        if lost := job.hosts.silent():
            say(f"ranks may be left on {', '.join(lost[:8])}, which cannot be reached")
        job.hosts.notify(Notice(aborting=True))
        end_job(self._launcher.pid, job.description.id)

    def _begin_abort(self) -> None:
        self._is_ending = self._launcher.is_aborted = True
        say("ending the job (--on-hang abort)")

    def _report_cancellation(self) -> None:
        if self._is_ending or not self._launcher.cancelled_by:
            return
        _log.info("the job is cancelled by signal %d", self._launcher.cancelled_by)
        self._is_ending = True
        if self.watch.watchdog.is_hung or not self._job.has_ranks:
            return
        if self._job.hosts.peers.is_following:  # a scheduler signals the leader too, which polls us
            self._leader_reported.wait(_LAST_REPORTS_S if self.watch.is_stalled else 0)
        else:
            threshold_s = self.watch.short_threshold_s
            seen = examine(self._job.look, threshold_s, may_pause=False, clock=self._clock)
            self._report(self._precancel.better_of(seen))

    def _report_failure(self) -> None:
        self._job.output.wait_for_end(0.5)
        deadline = self._clock.monotonic() + _LAST_REPORTS_S
        while self._clock.monotonic() < deadline and self._job.expects_last_reports():
            self._clock.sleep(0.05)
        if self._job.hosts.peers.finish() or self._leader_reported.is_set():
            say_once("verdict", "the verdict comes from the `hvd-debug run` that leads")
            return
        snapshot = self._job.look(STACKS)
        snapshot.stall_after_s = self.watch.short_threshold_s
        if snapshot.reports or diagnose(snapshot).findings:
            self._report(snapshot)
