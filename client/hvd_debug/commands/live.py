"""What `snapshot` and `bundle` share: diagnosing a live job, and saving the result."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import click

from ..api import SNAPSHOT_STALL_AFTER_S, Diagnosis
from ..diagnosis.analysis import Analysis
from ..errors import HvdDebugError
from ..live import take_snapshot
from ..reports.plain import printable
from ..wording import still_watching
from .delivery import FORMATS, deliver, report_options, say_removed
from .options import (
    Command,
    nccl_ras_option,
    sample_option,
    stall_after_option,
    target_options,
    values_option,
)


def live_options(command: Command) -> Command:
    """Adds the options that `take_snapshot` has as parameters, and those of the report."""
    command = nccl_ras_option(sample_option(values_option(report_options(command))))
    return target_options(stall_after_option(SNAPSHOT_STALL_AFTER_S)(command))


def diagnose_live(bundle: Path | None, **options: Any) -> NoReturn:
    """Print the verdict, and only then save the bundle, since saving may fail."""
    formats = {name: options.pop(name) for name in FORMATS}
    found = take_snapshot(**options, on_waiting=_waiting_notice())
    try:
        deliver(found.verdict, found.snapshot, **formats)
    finally:
        if bundle:
            found.save(bundle)
            click.echo(printable(f"Wrote {bundle}"), err=True)
        if bundle or formats["html"] or formats["trace"] or formats["markdown"]:
            say_removed(found.removed)
        _fail_if_unreadable(found)


def _waiting_notice() -> Callable[[float], None]:
    said = False

    def say_once(seconds: float) -> None:
        nonlocal said
        if not said:
            click.echo(still_watching(seconds), err=True)
        said = True

    return say_once


def _fail_if_unreadable(found: Diagnosis) -> None:
    if found.verdict.status == "unknown" and not Analysis(found.snapshot).readable:
        gaps = sorted(found.verdict.unseen, key=lambda gap: gap.what != "stacks")
        if found.snapshot.reports and all(one.ending.gone for one in found.snapshot.reports):
            raise HvdDebugError("The job has just ended.", "`hvd-debug jobs` lists jobs.")
        if gaps:
            raise HvdDebugError(f"No rank could be read: {gaps[0].why}.", gaps[0].remedy)
        raise HvdDebugError("No rank of this job is running yet.", "Try again once they start.")
