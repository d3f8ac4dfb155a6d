from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from .live import diagnose_live, live_options


@click.command("snapshot")
@live_options
@click.option(
    "--bundle", type=click.Path(dir_okay=False, path_type=Path), help="Also save a bundle as FILE."
)
def command(**options: Any) -> None:
    """Diagnose a live job, even one that was started without us.

    With no --pid or --job, it takes your one running job.
    """
    diagnose_live(**options)
