from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import suppress

import click
from rich.console import Console, RenderableType
from rich.live import Live

from hvd_debug_proto.service_pb2 import STACKS

from ..api import SNAPSHOT_STALL_AFTER_S
from ..controller import sampling
from ..controller.connect import SnapshotSource, connect
from ..controller.observe import Observation
from ..privacy import redact
from ..reports.live_table import live_table
from .options import sample_option, stall_after_option, target_options


@click.command("watch")
@target_options
@stall_after_option(SNAPSHOT_STALL_AFTER_S)
@sample_option
@click.option(
    "--interval",
    type=click.FloatRange(0.2, 3600),
    default=2.0,
    show_default=True,
    metavar="SECONDS",
    help="The pause between snapshots.",
)
def command(
    pid: int | None,
    job: str | None,
    hosts: list[str],
    stall_after: float,
    sample: int,
    interval: float,
) -> None:
    """Show each rank's operation, age and line, live, until Ctrl-C or the job's end."""
    with suppress(KeyboardInterrupt), connect(pid, job, hosts) as source:
        frames = _frames(source, stall_after, interval, sample)
        if sys.stdout.isatty():
            with Live(auto_refresh=False) as screen:
                for frame in frames:
                    screen.update(frame, refresh=True)
        else:
            console = Console(width=160, color_system=None)
            for frame in frames:
                console.print(frame, "")


def _frames(
    source: SnapshotSource, stall_after_s: float, interval_s: float, sample_s: int
) -> Iterator[RenderableType]:
    sampler = sampling.SuspectSampler(source)
    while True:
        sampling.sample(source, sample_s)
        redact(snapshot := source(STACKS))
        seen = Observation.of(snapshot, stall_after_s)
        yield live_table(seen.verdict)
        sampler.confirm(seen)  # the next frame shows the result
        if not seen.analysis.evidence.where(lambda report: not report.ending.gone):
            return
        time.sleep(interval_s)
