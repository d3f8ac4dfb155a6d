from __future__ import annotations

import shlex
from pathlib import Path

import click

from ..run.launch import Settings
from ..run.wrapper import exit_like, relay
from .options import PASS_THROUGH, stall_after_option


def _words(_: click.Context, __: click.Parameter, value: str | None) -> list[str]:
    try:
        return shlex.split(value or "")
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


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
    "--exec",
    "hook",
    metavar="CMD",
    callback=_words,
    help="Run CMD after each report, with the bundle's path as its last argument and the verdict's "
    "JSON on its standard input.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    metavar="DIR",
    help="Where bundles go.  [default: the current folder]",
)
@click.argument("words", metavar="-- LAUNCHER...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(
    stall_after: float | None, on_hang: str, hook: list[str], out: Path, words: tuple[str, ...]
) -> None:
    """Run a launch command unchanged, and diagnose the job when it hangs.

    \b
    hvd-debug run -- horovodrun -np 4 python train.py
    """
    exit_like(relay(Settings(list(words), stall_after, on_hang == "abort", hook, out)))
