"""The output options of every command that gives a verdict."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from ..errors import HvdDebugError
from ..reports.plain import accept_any_text, printable
from ..verdict import EXIT_HUNG

if TYPE_CHECKING:
    from hvd_debug_proto.snapshot_pb2 import Snapshot

    from ..verdict import Verdict

FORMATS = ("as_json", "markdown", "stacks", "html", "trace")  # the options that choose one

anonymize_option = click.option(
    "--anonymize", is_flag=True, help="Also replace hosts, users, addresses and home folders."
)


def report_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that `deliver` takes; the command passes them on as `**formats`."""
    json_option = click.option(
        "--json", "as_json", is_flag=True, callback=_one_format, help="Print the verdict as JSON."
    )
    markdown_option = click.option(
        "--markdown",
        is_flag=True,
        callback=_one_format,
        help="Print a bug report to paste on GitHub.",
    )
    stacks_option = click.option(
        "--stacks", is_flag=True, callback=_one_format, help="Also print every thread in full."
    )
    html_option = click.option(
        "--html",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Also write a self-contained web page to FILE.",
    )
    trace_option = click.option(
        "--trace",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Also write the ranks' recent operations and history to FILE, for Perfetto.",
    )
    command = html_option(trace_option(anonymize_option(command)))
    return json_option(markdown_option(stacks_option(command)))


def say_removed(removed: list[str]) -> None:
    """Tells the user what redaction took out."""
    if removed:
        click.echo(printable(f"Removed: {'; '.join(removed)}."), err=True)


def deliver(verdict: Verdict, snapshot: Snapshot, **formats: Any) -> NoReturn:
    """Print the verdict in the chosen formats and exit with its status.

    The snapshot must have been redacted, as `formats["anonymize"]` asks, before it was diagnosed.
    """
    _print(verdict, snapshot, formats)
    # After the verdict, so that a full disk does not cost the user the answer.
    if formats["html"]:
        from ..reports.html import render_html

        _write(formats["html"], render_html(verdict, snapshot))
    if formats["trace"]:
        from ..reports.trace import trace

        if not (snapshot.HasField("job") or snapshot.reports):
            raise HvdDebugError("A log holds no operations to trace.", "Leave out --trace.")
        _write(formats["trace"], json.dumps(trace(verdict, snapshot)))
    raise click.exceptions.Exit(EXIT_HUNG if verdict.status == "hung" else 0)


def _write(path: Path, text: str) -> None:
    from ..atomic_write import atomic_write

    with atomic_write(path) as file:
        file.write(text.encode(errors="replace"))
    click.echo(printable(f"Wrote {path}"), err=True)


def _print(verdict: Verdict, snapshot: Snapshot, formats: dict[str, Any]) -> None:
    accept_any_text(sys.stdout)
    if formats["as_json"]:
        click.echo(json.dumps(verdict.to_dict()))
    elif formats["markdown"]:
        from ..reports.markdown import render_markdown

        click.echo(render_markdown(verdict, snapshot))
    else:
        from ..reports.text import print_verdict

        print_verdict(verdict, snapshot, sys.stdout)
    if formats["stacks"]:
        from ..reports.stack_text import render_stacks

        click.echo(render_stacks(snapshot))


def _one_format(ctx: click.Context, _: click.Parameter, chosen: bool) -> bool:
    if chosen and True in map(ctx.params.get, ("as_json", "markdown", "stacks")):
        raise click.UsageError("--json, --markdown and --stacks each print the result; choose one.")
    return chosen
