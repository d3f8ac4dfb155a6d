"""Forks the supervisor, and prepares what the job's sidecars need in order to find it."""

from __future__ import annotations

import ctypes
import logging
import os
import resource
import shutil
import signal
import socket
import threading
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn

from hvd_debug_daemon import log
from hvd_debug_daemon.inrank import headroom, runtime_dir, variables

from .. import launcher_args
from ..messages import say
from . import openmpi, python_path, signals, streams
from .launcher_state import LauncherState
from .settings import HOOK_S, Settings
from .sidecar_parent import SidecarParent

if TYPE_CHECKING:
    from ..hosts.tls import Port

# The supervisor and each sidecar take a few tenths of a second of CPU time to load. For this long
# they leave the cores to the launcher and its ranks, whose recorders already run.
_HEAD_START_S = 0.5
_LAST_REPORT_S = 8.0
_M_ARENA_MAX = -8
_TASKS_TO_SPARE = 128  # gRPC takes up to 25 threads, and the job must have the rest
_FAULTS = {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV}
_log = logging.getLogger(__name__)


class SupervisorProcess:
    """As a context manager, it leaves no process and no folder behind."""

    def __init__(self, settings: Settings, environment: dict[str, str]) -> None:
        if shortage := headroom.shortage(_TASKS_TO_SPARE):
            raise OSError(shortage)
        self.launcher = LauncherState.shared()
        self.pid = 0  # until it has started, and once it has been reaped
        # A byte on it wakes the supervisor, and its end tells each side that the other has done.
        self._wrapper_end, self._supervisor_end = socket.socketpair()
        self._settings, self._environment = settings, environment
        folder = runtime_dir.folder_of(os.getpid(), environment)
        self._job_id = runtime_dir.job_id(folder)
        self._port = _reserve_port(settings, environment)
        self._folder = _make_folder(folder)

    def __enter__(self) -> SupervisorProcess:
        return self

    def __exit__(self, *_: object) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        shutil.rmtree(self._folder, ignore_errors=True)

    def start(self, output: streams.Streams) -> None:
        sidecars = SidecarParent(self._folder, self._job_id)
        self.pid = os.fork()
        if self.pid == 0:
            self._supervise(output, sidecars)
        sidecars.hand_to(self.pid)
        self._supervisor_end.close()
        for descriptor in output.copies:
            os.close(descriptor)

    def wake(self) -> None:
        with suppress(OSError):
            self._wrapper_end.send(b"!", socket.MSG_DONTWAIT)

    def finish(self, status: int) -> None:
        """Gives the supervisor time to report on how the job ended."""
        self.launcher.status, self.launcher.has_ended = status, True
        with suppress(OSError):
            self._wrapper_end.shutdown(socket.SHUT_WR)
            self._wrapper_end.settimeout(_LAST_REPORT_S + (HOOK_S if self._settings.hook else 0))
            self._wrapper_end.recv(1)

    def job_environment(self) -> dict[str, str]:
        environment = python_path.job_environment(self._settings.command, self._environment)
        environment[variables.JOB] = self._job_id
        environment[variables.CONTROLLER] = self._folder
        environment[variables.STALL_AFTER] = str(self._settings.stall_after_s or "")
        environment[variables.MAY_ABORT] = "1" if self._settings.abort else ""
        for name in (variables.ADDRESSES, variables.CERTIFICATE):  # those of a `run` above us
            environment.pop(name, None)
        if self._port:
            environment.update(self._port.environment())
            environment.update(openmpi.forwarding(self._settings.command, environment))
        return environment

    def _supervise(self, output: streams.Streams, sidecars: SidecarParent) -> NoReturn:
        try:
            self._wrapper_end.close()
            for relay in output.relays:
                relay.close()
            _detach()
            if self._load(sidecars):
                from .launched_job import LaunchedJob
                from .output import Output
                from .supervisor import supervise

                copy = Output(output.copies, output.is_partly_unread)
                job = LaunchedJob(self._settings, self._job_id, self._port, copy, self.launcher)
                supervise(self._settings, job, self._folder, self._sleep)
            shutil.rmtree(self._folder, ignore_errors=True)  # a wrapper that was killed cannot
        except Exception as error:  # noqa: BLE001
            _log.exception("the supervisor has failed")
            say(f"the watchdog has failed ({error!r}); the job goes on.")
        finally:
            try:
                sidecars.end()
            finally:
                os._exit(0)

    def _load(self, sidecars: SidecarParent) -> bool:
        """False if the job succeeds first. Its exit then does not wait for our imports."""
        sidecars.listen()
        self._sleep(_HEAD_START_S)
        loading = threading.Thread(target=_import_supervisor, daemon=True)
        if not self.launcher.has_succeeded:
            sidecars.may_start = True
            loading.start()
        while loading.is_alive() and not self.launcher.has_succeeded:
            loading.join(0.01)
        return not self.launcher.has_succeeded

    def _sleep(self, seconds: float) -> bool:
        """Ends early when the wrapper has news. False once the launcher or the wrapper is gone."""
        self._supervisor_end.settimeout(seconds)
        with suppress(socket.timeout):
            return bool(self._supervisor_end.recv(1))
        return True


def _import_supervisor() -> None:
    with suppress(Exception):  # the main thread imports it again, and tells of the error
        import_module(f"{__package__}.supervisor")


def _detach() -> None:
    """Leaves the job's session, files, signals and log."""
    os.setsid()
    use_one_heap()
    streams.close_inherited_descriptors()
    # A scheduler may signal every process. Unlike SIG_IGN, a handler is not inherited by children.
    for number in signals.CATCHABLE - _FAULTS - {signal.SIGCHLD}:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # one connection for each rank
    with suppress(OSError):  # the wrapper has already said so
        log.start("supervisor")
    # Without this, gRPC prints a line for every junk connection to our port.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")


def use_one_heap() -> None:
    """Otherwise glibc keeps what each thread has freed apart, and a snapshot's memory adds up."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _make_folder(folder: str) -> str:
    """Empty if it cannot be made."""
    try:
        os.mkdir(folder, 0o700)
    except OSError as error:
        say(
            f"cannot write in {os.path.dirname(folder)} ({error.strerror}), so the ranks get no "
            f"sidecars and are read directly. Set {variables.RUNTIME_DIR} to a local folder."
        )
        return ""
    return folder


def _reserve_port(settings: Settings, environment: dict[str, str]) -> Port | None:
    if launcher_args.is_one_host(settings.command, environment):
        return None
    try:
        from ..hosts.tls import reserve  # slow to load

        return reserve()
    except (ImportError, OSError) as error:
        say(f"ranks on other hosts will not be watched ({error}).")
        return None
