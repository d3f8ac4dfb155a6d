from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import click

from .live import diagnose_live, live_options


@click.command("bundle")
@click.option(
    "-o",
    "--output",
    "bundle",
    type=click.Path(dir_okay=False, path_type=Path),
    default=lambda: time.strftime("hvd-debug-%Y%m%d-%H%M%S.zip"),
    help="Where to save it.  [default: hvd-debug-DATE-TIME.zip]",
)
@live_options
def command(**options: Any) -> None:
    """Save a snapshot of a live job for a bug report, with secrets removed."""
    diagnose_live(**options)
