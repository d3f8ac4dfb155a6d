"""Options that several commands share. This module is light: `run` loads it too."""

from __future__ import annotations

import math
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from .. import network
from ..errors import HvdDebugError

Command = Callable[..., None]
# Everything after the first word of the user's command is theirs, even without `--`.
PASS_THROUGH = {"allow_interspersed_args": False}


class Seconds(click.FloatRange):
    name = "seconds"

    def __init__(self) -> None:
        super().__init__(min=0.5)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(seconds := super().convert(value, param, ctx)):
            self.fail("give a number of seconds.", param, ctx)
        return seconds


def stall_after_option(default: float | None, more_help: str = "") -> Callable[[Command], Command]:
    return click.option(
        "--stall-after",
        type=Seconds(),
        default=default,
        show_default=default is not None,
        help=f"How long an operation must be pending to count as hung. {more_help}".strip(),
    )


def _words(_: click.Context, __: click.Parameter, value: str | None) -> list[str]:
    try:
        return shlex.split(value or "")
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _address(_: click.Context, __: click.Parameter, value: str | None) -> tuple[str, int] | None:
    if value is None:
        return None
    with suppress(ValueError):
        host, port = network.split(value)
        if 0 < port < 1 << 16:
            return host or "127.0.0.1", port
    raise click.BadParameter("give a port, as in 9400 or 0.0.0.0:9400.")


exec_option = click.option(
    "--exec",
    "hook",
    metavar="CMD",
    callback=_words,
    help="Run CMD after each report, with the bundle's path as its last argument and the verdict's "
    "JSON on its standard input.",
)
out_option = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    metavar="DIR",
    help="Where bundles go.  [default: the current folder]",
)
metrics_option = click.option(
    "--metrics",
    metavar="[HOST:]PORT",
    callback=_address,
    help="Serve Prometheus metrics there; on the loopback interface unless a HOST is given.",
)
nccl_ras_option = click.option(
    "--nccl-ras",
    is_flag=True,
    help="Also ask NCCL's RAS service how many collectives each rank has launched. Such a query "
    "has crashed jobs.",
)


values_option = click.option(
    "--values",
    type=click.Choice(["numbers", "all", "none"]),
    default="numbers",
    show_default=True,
    help="Which variables of a hung job are read: numbers, switches and lengths; short strings "
    "too; or none.",
)


sample_option = click.option(
    "--sample",
    type=click.IntRange(3, 60),
    callback=lambda _, __, seconds: seconds or 0,
    metavar="SECONDS",
    help="Sample every rank for this long, to find a straggler in a job that was started without "
    "us. Five seconds are a good start.",
)


def target_options(command: Command) -> Command:
    """Adds `pid`, `job` and `hosts`, the arguments of `controller.connect.connect`."""
    pid = click.option(
        "--pid",
        type=click.IntRange(min=1),
        metavar="PID",
        callback=_one_target,
        help="The launcher, any rank, or any other process.",
    )
    job = click.option(
        "--job",
        metavar="ID",
        callback=_one_target,
        help="An id from `hvd-debug jobs`, a Slurm job id or an MPIJob's name. To say which: "
        "slurm:123, mpijob:NAMESPACE/NAME.",
    )
    hosts = click.option(
        "-H",
        "--hosts",
        metavar="HOSTS",
        callback=_hosts,
        help="Look on these hosts too, through ssh: node1,node2 or node1:2,node2:2.",
    )
    return pid(job(hosts(command)))


def _hosts(_: click.Context, __: click.Parameter, value: str | None) -> list[str]:
    if value is None:
        return []
    from ..hosts.shell import host_names

    try:
        host_names(value.split(","))
    except HvdDebugError as error:
        raise click.BadParameter(str(error)) from None
    return value.split(",")


def _one_target(ctx: click.Context, _: click.Parameter, value: object) -> object:
    if value is not None and any(isinstance(ctx.params.get(n), (int, str)) for n in ("pid", "job")):
        raise click.UsageError("Give --pid or --job, not both.")
    return value
