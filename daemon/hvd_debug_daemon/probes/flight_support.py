"""Which releases of PyTorch have a Flight Recorder, and what to say when none can be read."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..inrank import procfs
from ..inrank.flight_switch import ENTRIES, VARIABLES, release_of, variable_for
from ..inrank.variables import PYTHON
from . import process
from .errors import Unreadable

OLDEST, NEWEST = (2, 6), (2, 16)
_RECORDS_GLOO = (2, 8)
_EXTENSION = re.compile(r"/torch/_C\.[^/]*so$")
_VERSION = re.compile(r"^__version__ = .(.*).$", re.MULTILINE)
# PyTorch starts these once every rank has joined a group, and names them in its newer releases.
GLOO_THREAD, NCCL_THREAD = "pt_gloo_runloop", "pt_nccl_watchdg"


def release(pid: int, mapped_files: Iterable[str]) -> tuple[int, int]:
    """The major and minor version of the PyTorch that the process has imported, or zeros."""
    for path in filter(_EXTENSION.search, mapped_files):
        with suppress(FileNotFoundError):
            source = Path(f"/proc/{pid}/root{path}").with_name("version.py")
            with source.open(errors="replace") as file:
                found = _VERSION.search(file.read(4096))
            return (found and release_of(found[1])) or (0, 0)
    return 0, 0


def unknown_layout(version: tuple[int, int], or_else: str = "") -> Unreadable:
    name = "PyTorch {}.{}".format(*version)
    return Unreadable(
        f"{name} keeps its Flight Recorder in a layout that we do not know{or_else}",
        "If another snapshot says the same, upgrade hvd-debug, or give the recorder's dump files "
        "to `hvd-debug logs`.",
    )


def explain_absence(pid: int, version: tuple[int, int]) -> None:
    """Raises `Unreadable` if the rank has a group whose recorder we should have found."""
    names = process.thread_names(pid)
    if NCCL_THREAD not in names and not (GLOO_THREAD in names and version >= _RECORDS_GLOO):
        return
    variables = procfs.environment(pid)
    size = next((variables[name] for name in VARIABLES if name in variables), None)
    switch = variable_for(version)
    # Under `run` and `sidecar`, which set PYTHON, it is switched on after the process has started.
    if size == "0" or (size is None and switch and PYTHON not in variables):
        raise Unreadable(
            "PyTorch's Flight Recorder is switched off",
            f"Start the job with {switch or VARIABLES[0]}={ENTRIES}.",
        )
    if version > NEWEST:
        raise unknown_layout(version)
