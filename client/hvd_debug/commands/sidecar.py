from __future__ import annotations

import os
import signal

import click

from hvd_debug_daemon.inrank import attach

from ..run.launch import cannot_start
from .options import PASS_THROUGH


@click.command("sidecar", context_settings=PASS_THROUGH)
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(words: tuple[str, ...]) -> None:
    """Run one rank with a sidecar beside it.

    \b
    horovodrun -np 4 hvd-debug sidecar -- python train.py
    """
    os.environ.update(attach.job_environment(dict(os.environ)))
    try:
        attach.attach()
    except (OSError, ValueError) as error:
        click.echo(f"hvd-debug: this rank runs without a sidecar: {error}", err=True)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(words[0], words)
    except OSError as error:
        raise cannot_start(words[0], error) from None
