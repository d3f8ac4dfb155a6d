"""The command line. Each module here named in COMMANDS holds one click command, `command`."""

from __future__ import annotations

import atexit
import gc
from importlib import import_module

import click

from ..errors import HvdDebugError
from ..version import VERSION

COMMANDS = ("run", "sidecar", "snapshot", "bundle", "show", "logs", "jobs", "watch", "doctor")
_HIDDEN = ("agent",)


class _Commands(click.Group):
    """Imports only the command that is called, so `run` and `sidecar` never load gRPC."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS + _HIDDEN:
            return None
        _spare_the_collector()
        command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except HvdDebugError as error:
            from ..reports.plain import printable

            lines = map(printable, [str(error), *error.choices])
            raise click.ClickException("\n".join(lines)) from None


def _spare_the_collector() -> None:
    """A short command mostly imports, and what imports make is no garbage to search for."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="hvd-debug")
def main() -> None:
    """Find which rank holds up which operation in a hung job, on which line, and why.

    Exit status: 3 for a hang, 0 otherwise, 1 when we could not look, 2 for wrong usage.
    """
