from __future__ import annotations

from typing import Any

import click

from ..run.settings import Settings
from ..run.wrapper import run
from .options import (
    PASS_THROUGH,
    Seconds,
    exec_option,
    metrics_option,
    nccl_ras_option,
    out_option,
    stall_after_option,
    values_option,
)


@click.command("run", context_settings=PASS_THROUGH)
@stall_after_option(None, "[default: Horovod's check time, 60; under Gloo, 20]")
@click.option(
    "--on-hang",
    type=click.Choice(["report", "abort"]),
    default="report",
    show_default=True,
    help="Let a hung job go on, or end it and exit with status 3.",
)
@click.option(
    "--abort-after",
    "abort_after_s",
    type=Seconds(),
    help="How long a hang must last before --on-hang abort ends it.  A rank that is seen to "
    "work gets ten times --stall-after at least.  [default: --stall-after for a hang that cannot "
    "end by itself; otherwise ten times that]",
)
@exec_option
@out_option
@nccl_ras_option
@values_option
@metrics_option
@click.option(
    "--record-mpi",
    is_flag=True,
    help="Also record the MPI calls that compiled code makes. Needs the job's mpicc.",
)
@click.argument("words", metavar="-- LAUNCHER...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(words: tuple[str, ...], stall_after: float | None, on_hang: str, **others: Any) -> None:
    """Run a launch command unchanged, and diagnose the job when it hangs.

    \b
    hvd-debug run -- horovodrun -np 4 python train.py
    """
    settings = Settings(list(words), stall_after, abort=on_hang == "abort", **others)
    if settings.abort_after_s and not settings.abort:
        raise click.UsageError("--abort-after needs --on-hang abort.")
    run(settings)
