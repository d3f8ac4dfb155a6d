"""`hvd-debug show`: diagnoses a bundle again, with today's rules."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ..api import open_bundle
from .delivery import deliver, report_options, say_removed


@click.command("show")
@click.argument("bundle", type=click.Path(path_type=Path))
@report_options
def command(bundle: Path, **formats: Any) -> None:
    """Diagnose a saved bundle; needs no job and no Horovod."""
    found = open_bundle(bundle, anonymize=formats["anonymize"])
    say_removed(found.removed)
    deliver(found.verdict, found.snapshot, **formats)
