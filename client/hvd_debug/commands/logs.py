"""`hvd-debug logs`: diagnose from a job's output alone."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from ..diagnosis import diagnose
from ..logs.files import log_files, read_logs
from ..privacy import redact
from .delivery import deliver, report_options, say_removed

# A smaller input is read too quickly to need a progress bar.
LONG_INPUT = 8 << 20


@click.command("logs")
@click.argument(
    "paths",
    metavar="FILE...",
    nargs=-1,
    required=True,
    type=click.Path(allow_dash=True, readable=False, path_type=Path),
)
@report_options
def command(paths: tuple[Path, ...], **formats: Any) -> None:
    """Diagnose a job from its output, or from dumps.

    Each FILE is a log, which may be compressed, a folder or archive of logs, or - for stdin.
    It may also be a Flight Recorder dump, a report from NCCL's RAS, or stacks from py-spy,
    faulthandler or gdb. Together they are one job.
    """
    files = log_files(paths)
    with _progress(files) as on_read:
        snapshot = read_logs(files, on_read)
    say_removed(redact(snapshot, anonymize=formats["anonymize"]))
    deliver(diagnose(snapshot), snapshot, **formats)


@contextmanager
def _progress(files: list[Path]) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal. A pipe's length is unknown, so there it only counts."""
    total = sum(file.stat().st_size for file in files if file.is_file())
    piped = not all(file.is_file() for file in files)
    if not sys.stderr.isatty() or (total < LONG_INPUT and not piped):
        yield lambda size: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = ("Reading", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None if piped else total)
        yield lambda size: bar.advance(task, size)
