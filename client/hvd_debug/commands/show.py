"""`hvd-debug show`: diagnoses a bundle again, with today's rules."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NoReturn

import click

from ..api import open_bundle
from ..reports.comparison import compare
from ..reports.comparison_text import render_comparison
from ..verdict import EXIT_HUNG
from .delivery import deliver, report_options, say_removed


@click.command("show")
@click.argument("bundle", type=click.Path(path_type=Path))
@click.argument("newer", type=click.Path(path_type=Path), required=False)
@report_options
def command(bundle: Path, newer: Path | None, **formats: Any) -> None:
    """Diagnose a saved bundle; needs no job and no Horovod.

    With a second bundle, say what moved between two snapshots of a job, or what two jobs have in
    common and how they differ.
    """
    if newer:
        _compare(bundle, newer, formats)
    found = open_bundle(bundle, anonymize=formats["anonymize"])
    say_removed(found.removed)
    deliver(found.verdict, found.snapshot, **formats)


def _compare(old: Path, new: Path, formats: dict[str, Any]) -> NoReturn:
    if formats["markdown"] or formats["stacks"] or formats["html"] or formats["trace"]:
        raise click.UsageError("Two bundles are compared as text or with --json only.")
    found = compare(*(open_bundle(path, anonymize=formats["anonymize"]) for path in (old, new)))
    click.echo(json.dumps(found.to_dict()) if formats["as_json"] else render_comparison(found))
    raise click.exceptions.Exit(EXIT_HUNG if found.new.status == "hung" else 0)
