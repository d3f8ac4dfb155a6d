"""The output options of every command that gives a verdict."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import click

from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..verdict import Verdict

EXIT_HUNG = 3


def report_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that `deliver` takes; the command passes them on as `**formats`."""
    return click.option("--json", "as_json", is_flag=True, help="Print the verdict as JSON.")(
        command
    )


def deliver(verdict: Verdict, snapshot: Snapshot | None, **formats: Any) -> NoReturn:
    """Print the verdict in the chosen formats and exit with its status."""
    if formats["as_json"]:
        click.echo(json.dumps(verdict.to_dict()))
    else:
        from ..reports.text import print_verdict

        print_verdict(verdict, snapshot, sys.stdout)
    raise click.exceptions.Exit(EXIT_HUNG if verdict.status == "hung" else 0)
