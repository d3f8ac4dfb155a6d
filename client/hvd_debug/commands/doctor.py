from __future__ import annotations

import shutil

import click

from hvd_debug_daemon.probes.errors import ptrace_scope

from ..doctor import checks
from ..reports.plain import printable

_COLOURS = {"ok": "green", "limited": "yellow", "failed": "red", "skipped": None}
_YAMA = {
    None: "this kernel has no Yama, so you may read any of your own processes",
    0: "ptrace_scope is 0: you may read any of your own processes",
    1: "ptrace_scope is 1: a job can be read under `run` or `sidecar`, and otherwise with sudo",
    2: "ptrace_scope is 2: only root, or a process with SYS_PTRACE, may read a job",
    3: "ptrace_scope is 3: nobody may read another process until the next boot",
}


@click.command("doctor")
@click.option("--python", metavar="PROGRAM", help="The job's Python.  [default: the one on PATH]")
def command(python: str | None) -> None:
    """Check that this machine lets us look at a job, and say how to fix it if not."""
    if python and not shutil.which(python):
        raise click.BadParameter(f"{printable(python)} is not a program.", param_hint="--python")
    has_failed = False
    for check in checks(python):
        result = click.style(f"{check.result:8}", fg=_COLOURS[check.result])
        click.echo(f"{result} {check.name}: {printable(check.detail)}")
        if check.remedy:
            click.echo(f"{'':8} {printable(check.remedy)}")
        has_failed |= check.result == "failed"
    click.echo(f"{'note':8} Yama: {_YAMA.get(ptrace_scope(), 'an unknown setting')}")
    click.echo(f"{'':8} In a container, reading may also need the SYS_PTRACE capability.")
    raise click.exceptions.Exit(int(has_failed))
