"""`hvd-debug monitor`: prints each hang's verdict, writes its bundle and runs the hook."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from hvd_debug_daemon.background import in_background
from hvd_debug_daemon.collect.naming import user_name

from ..discovery import Job
from ..errors import HvdDebugError
from ..messages import say
from ..network import join
from ..run.settings import Settings
from . import events
from .watchers import Watchers

if TYPE_CHECKING:
    from .host_metrics import HostMetrics


def monitor(settings: Settings) -> None:
    """Runs until a signal ends it."""
    metrics = _serve_metrics(settings.metrics) if settings.metrics else None
    watchers = Watchers(settings, ["--tell-state"] if metrics else [])
    say("watching the jobs on this host")
    for job, event, content in watchers.events():
        if event == events.HUNG:
            _report(job, content, settings)
        elif metrics and event == events.STATE and content:
            metrics.note(job.id, content)
        elif metrics:
            metrics.forget(job.id)


def _serve_metrics(address: tuple[str, int]) -> HostMetrics:
    from ..run.metrics import serve
    from .host_metrics import HostMetrics

    metrics = HostMetrics()
    try:
        serve(address, metrics.collect, metrics.is_unhealthy)
    except (OSError, UnicodeError) as error:
        problem = f"Cannot listen on {join(*address)} ({error})."
        raise HvdDebugError(problem, "Choose another port for --metrics.") from None
    return metrics


def _report(job: Job, snapshot: str, settings: Settings) -> None:
    from ..run.announce import announce, run_hook  # large, and needed only now

    say(f"job {job.id} of {user_name(job.uid)} has stalled")
    verdict, bundle = announce(events.snapshot_in(snapshot), settings, job.uid)
    if settings.hook:
        in_background(partial(run_hook, settings.hook, verdict, bundle))
