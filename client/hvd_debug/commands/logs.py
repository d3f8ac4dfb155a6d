"""`hvd-debug logs`: diagnose from a job's output alone."""

from __future__ import annotations

from typing import Any, BinaryIO

import click

from ..diagnosis.logged import diagnose_output
from ..logs import LogReader
from .delivery import deliver, report_options


@click.command("logs")
@click.argument("files", nargs=-1, required=True, type=click.File("rb"))
@report_options
def command(files: tuple[BinaryIO, ...], **formats: Any) -> None:
    """Diagnose a job from its output alone."""
    reader = LogReader()
    for file in files:
        while data := file.read(1 << 20):
            reader.feed(data)
    deliver(diagnose_output(reader.evidence()), None, **formats)
