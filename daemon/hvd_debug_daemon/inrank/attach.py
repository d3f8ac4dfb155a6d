"""Gives the rank that this Python belongs to a sidecar, once, and lets that sidecar read it."""

from __future__ import annotations

import os
import sys

from . import headroom, launchers, procfs, runtime_dir, sidecar_start
from .variables import ADDRESSES, JOB, LOG, PYTHON, PYTHONPATH, RANK_FOLDER

BOOTSTRAP = os.path.join(os.path.dirname(__file__), "bootstrap")

_folder: str | None = None


def activate() -> None:
    """Called by `sitecustomize` in every Python that the launcher starts."""
    try:
        if not launchers.is_launcher(os.getpid()):
            _restore_this_hosts_path()
            attach()
            from . import recorder  # not at the top: `run` loads this module too

            recorder.install(claim)
    except Exception as error:  # noqa: BLE001
        if os.environ.get(LOG):  # without `logging`, whose state belongs to the job
            with open(runtime_dir.log_file(os.environ[LOG], "rank"), "a", encoding="utf-8") as file:
                file.write(f"this process has no sidecar or no recorder: {error!r}\n")


def _restore_this_hosts_path() -> None:
    """Adds the PYTHONPATH of this host's login to `sys.path`: Open MPI replaces it with ours."""
    if "OMPI_COMM_WORLD_RANK" not in os.environ or ADDRESSES not in os.environ:
        return
    place = launchers.place_of(os.getpid())
    daemon = procfs.stat(place.root).parent if place else 0
    if daemon and launchers.program(procfs.command(daemon)) in ("orted", "prted"):
        entries = procfs.environment(daemon).get("PYTHONPATH", "").split(os.pathsep)
        sys.path += [entry for entry in entries if entry and entry not in (BOOTSTRAP, *sys.path)]


def attach() -> None:
    """Join the rank that a launcher's variables put this process in, if any."""
    place = launchers.place_of(os.getpid())
    inherited = os.environ.get(RANK_FOLDER, "")
    if runtime_dir.belongs_to(inherited, os.getuid()):
        numbers = runtime_dir.read_identity(inherited)[:2]
        if place is None or numbers == (place.rank, place.world_size):
            _join(inherited)
            return
    if place is not None:
        _open(place)


def claim(rank: int = 0, world_size: int = 0) -> str | None:
    """This rank's folder. Given its numbers, a process that no launcher numbered becomes a rank."""
    if world_size > 1 and (_folder is None or _is_undercounted(_folder, world_size)):
        _open(launchers.Place(rank, world_size, os.getpid()))
    return _folder


def _is_undercounted(folder: str, world_size: int) -> bool:
    """True if the launcher counted one task for what are several ranks, as with mp.spawn."""
    own = folder == runtime_dir.folder_of(os.getpid(), dict(os.environ))
    return not own and runtime_dir.read_identity(folder)[1] < world_size


def _open(place: launchers.Place) -> None:
    folder = runtime_dir.folder_of(place.root, dict(os.environ))
    try:
        os.mkdir(folder, 0o700)  # atomic, so only one Python of the rank starts a sidecar
    except FileExistsError:
        if not runtime_dir.belongs_to(folder, os.getuid()):
            raise
    else:
        reader = 0 if _is_near_thread_limit(place) else sidecar_start.start(place, folder)
        with open(os.path.join(folder, runtime_dir.IDENTITY), "w", encoding="utf-8") as file:
            file.write(f"{place.rank} {place.world_size} {reader}")
        open(os.path.join(folder, runtime_dir.JOB_MARK + os.environ.get(JOB, "")), "wb").close()
    _join(folder)


def _join(folder: str) -> None:
    global _folder
    _folder = os.environ[RANK_FOLDER] = folder
    if os.path.exists("/proc/sys/kernel/yama/ptrace_scope"):
        from .recorder import native

        native.allow_reads_by(runtime_dir.read_identity(folder)[2])


def _is_near_thread_limit(place: launchers.Place) -> bool:
    """Near a limit on threads a rank gets no sidecar. It keeps its recorder, which takes none."""
    shortage = headroom.shortage()
    if shortage and place.rank == 0 and sys.stderr:
        print(f"hvd-debug: starting no sidecars, as {shortage}", file=sys.stderr)
    return bool(shortage)


def job_environment(variables: dict[str, str]) -> dict[str, str]:
    """The variables under which every Python that is started calls `activate`."""
    before = variables.get("PYTHONPATH", "")
    # Already set up, as for `sidecar` under `run`, if both variables arrived and are valid here.
    if BOOTSTRAP in before.split(os.pathsep) and os.path.exists(variables.get(PYTHON, "")):
        return dict(variables)
    log = {LOG: os.path.abspath(variables[LOG])} if variables.get(LOG) else {}
    return {
        **variables,
        **log,
        PYTHON: sys.executable,
        PYTHONPATH: os.environ.get("PYTHONPATH", ""),  # empty, unless we are installed there
        "PYTHONPATH": BOOTSTRAP + os.pathsep + before if before else BOOTSTRAP,
    }
