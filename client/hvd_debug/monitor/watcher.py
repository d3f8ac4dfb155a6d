"""The process that watches one job from outside, with the rights of the job's owner."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.inrank import launchers
from hvd_debug_daemon.probes import native
from hvd_debug_proto.service_pb2 import COUNTERS
from hvd_debug_proto.snapshot_pb2 import Snapshot

from .. import messages
from ..hosts import trust
from ..run.job_watch import JobWatch
from ..run.settings import Settings
from ..run.supervisor_process import use_one_heap
from . import events, rights
from .monitored_job import MonitoredJob, is_on_one_host
from .watchers import unwatched_jobs

_STEP_S = 1.0
_STARTED_S = 30.0  # before which a rank may have no interpreter yet


def watch(job_id: str, settings: Settings, tells_state: bool) -> None:
    """Returns when the job's ranks have ended, or whoever started us has."""
    launchers.forget_own_rank()
    found = next((job for job in unwatched_jobs() if job.id == job_id), None)
    if found is None:
        return
    use_one_heap()
    native.never_pause()
    messages.speak_of(f"job {job_id}")
    if not is_on_one_host(found):
        trust.narrow_to(found.uid)
    read_state = _state_reader() if tells_state else None
    if found.uid != os.geteuid():
        rights.become_owner(found.ranks[0].root, found.uid)

    settings = replace(settings, command=found.command)
    job = MonitoredJob(found, settings)
    job_watch = JobWatch(job, settings, _report, partial(events.send, events.OVERDUE), time)
    end_of_input = in_background(sys.stdin.buffer.read)
    blindness_check = threading.Timer(_STARTED_S, _say_if_blind, [job])
    blindness_check.start()
    told: object = None
    while not (job.has_ended or end_of_input.done()):
        job.refresh()
        if job.is_ours_to_judge:
            job_watch.step()
        if read_state and (state := read_state(job, job_watch)) != told:
            events.send(events.STATE, told := state)
        time.sleep(_STEP_S)
    job.finish()


def _say_if_blind(job: MonitoredJob) -> None:
    """Or a job whose stacks cannot be read would hang without a word from us."""
    reports = [report for report in job.look(COUNTERS).reports if not report.HasField("ending")]
    gaps = [gap for report in reports for gap in report.gaps if gap.what == "stacks"]
    if reports and len(gaps) == len(reports):
        messages.say(f"its stacks cannot be read: {gaps[0].why}. {gaps[0].remedy}")


def _state_reader() -> Callable[[MonitoredJob, JobWatch], object]:
    from ..run import metrics

    def read(job: MonitoredJob, job_watch: JobWatch) -> object:
        if not job.is_ours_to_judge:
            return None
        families = metrics.of_job(job_watch)
        return {
            "is_unhealthy": job_watch.is_unhealthy(),
            "metrics": [(one.name, one.documentation, one.type, one.samples) for one in families],
        }

    return read


def _report(snapshot: Snapshot) -> None:
    events.send(events.HUNG, events.snapshot_text(snapshot))
