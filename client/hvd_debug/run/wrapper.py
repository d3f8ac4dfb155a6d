"""Starts the launcher and stands in for it: same output, same signals, same exit status."""

from __future__ import annotations

import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from hvd_debug_daemon.inrank import attach, runtime_dir, variables

from .. import launcher_args
from . import launch, openmpi
from .launch import Settings
from .streams import Stream

if TYPE_CHECKING:
    from ..controller.server.tls import Port

_CANCELS = {signal.SIGINT, signal.SIGTERM}
_RELAYED = _CANCELS | {
    signal.SIGALRM,
    signal.SIGCONT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGTSTP,
    signal.SIGURG,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGWINCH,
    signal.SIGXCPU,
}
_HOLD_S = 4.0
_LAST_WORDS_S = 8.0


class _Supervisor:
    """The relay's view of the supervisor. No call waits for it without a deadline."""

    def __init__(
        self, settings: Settings, folder: str | None, port: Port | None, streams: int
    ) -> None:
        self.stalled = self.aborting = False
        self._saved = threading.Event()
        self._socket, theirs = socket.socketpair()
        pipes = [os.pipe() for _ in range(streams)]
        self.copies = [write for _, write in pipes]
        self._pid = os.fork()
        if self._pid == 0:
            self._socket.close()
            _close(self.copies)
            _become_supervisor(settings, folder, port, theirs, [read for read, _ in pipes])
        theirs.close()
        _close([read for read, _ in pipes])
        self._listener = threading.Thread(target=self._listen, daemon=True)

    def started(self, launcher: int) -> None:
        self._listener.start()
        self._tell(launch.STARTED, launcher)

    def cancelled(self, number: int) -> None:
        """A healthy job gets the signal at once: it may need the time for a checkpoint."""
        hold, self.stalled = self.stalled, False
        self._tell(launch.CANCELLED, number)
        if hold:
            self._saved.wait(_HOLD_S)

    def finish(self, status: int, seconds: float) -> None:
        self._tell(launch.ENDED, status)
        if self._listener.ident:
            self._listener.join(seconds)
        os.kill(self._pid, signal.SIGKILL)  # not yet reaped, so the pid is still its own

    def _tell(self, word: str, number: int) -> None:
        with suppress(OSError):
            self._socket.send(f"{word} {number}\n".encode(), socket.MSG_DONTWAIT)

    def _listen(self) -> None:
        with suppress(OSError):
            for word, number in map(str.split, self._socket.makefile()):
                if word == launch.STALLED:
                    self.stalled = number == "1"
                elif word == launch.SAVED:
                    self._saved.set()
                elif word == launch.ABORTING:
                    self.aborting = True
        self._saved.set()


def relay(settings: Settings) -> int:
    """Returns the status to exit with; negative for a signal."""
    wanted = {number for number in _RELAYED if signal.getsignal(number) != signal.SIG_IGN}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, wanted | {signal.SIGCHLD})
    # One pipe for both keeps their order when they go to the same place.
    targets = [1] if os.path.sameopenfile(1, 2) else [1, 2]
    folder = _make_folder()
    port = _reserve_port(settings)
    supervisor = _Supervisor(settings, folder, port, len(targets))
    status = 0
    try:
        streams = [Stream(target, copy) for target, copy in zip(targets, supervisor.copies)]
        try:
            # In a session of its own the job gets each signal from us alone, so exactly once.
            job = subprocess.Popen(
                settings.command,
                stdout=streams[0].job_end,
                stderr=streams[-1].job_end,
                env=_job_environment(settings, folder, port),
                close_fds=False,
                start_new_session=True,
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
            )
        except OSError as error:
            raise launch.cannot_start(settings.command[0], error) from None
        for stream in streams:
            stream.start()
        supervisor.started(job.pid)
        while job.poll() is None:
            number = signal.sigwait(wanted | {signal.SIGCHLD})
            if number != signal.SIGCHLD:
                _pass_on(number, job.pid, supervisor, streams)
        status = job.returncode
        for number in signal.sigpending() & _CANCELS:  # the scheduler reached the launcher first
            supervisor.cancelled(number)
        for stream in streams:
            stream.finish()
    finally:
        supervisor.finish(status, _LAST_WORDS_S + (launch.HOOK_S if settings.hook else 0))
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
    return launch.EXIT_ABORTED if supervisor.aborting else status


def exit_like(status: int) -> NoReturn:
    """A shell treats a death by Ctrl-C otherwise than an exit with status 130."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    raise SystemExit(status)


def _pass_on(number: int, group: int, supervisor: _Supervisor, streams: list[Stream]) -> None:
    if number in _CANCELS:
        supervisor.cancelled(number)
    if number == signal.SIGWINCH:
        for stream in streams:
            stream.resize()
    with suppress(OSError):
        # The kernel drops SIGTSTP for a process group that has no shell in its session.
        os.killpg(group, signal.SIGSTOP if number == signal.SIGTSTP else number)
    if number == signal.SIGTSTP:
        os.kill(os.getpid(), signal.SIGSTOP)


def _make_folder() -> str | None:
    folder = runtime_dir.folder_of(os.getpid(), dict(os.environ))
    try:
        os.mkdir(folder, 0o700)
    except OSError as error:
        sys.stderr.write(
            f"hvd-debug: cannot write in {os.path.dirname(folder)} ({error.strerror}), so the "
            "ranks get no sidecars and are read directly. "
            f"Set {variables.RUNTIME_DIR} to a local folder.\n"
        )
        return None
    return folder


def _reserve_port(settings: Settings) -> Port | None:
    if launcher_args.is_one_host(settings.command, os.environ):
        return None
    try:
        from ..controller.server.tls import reserve  # slow to load

        return reserve()
    except (ImportError, OSError) as error:
        sys.stderr.write(f"hvd-debug: ranks on other hosts will not be watched ({error}).\n")
        return None


def _job_environment(settings: Settings, folder: str | None, port: Port | None) -> dict[str, str]:
    environment = attach.job_environment(dict(os.environ))
    environment[variables.JOB] = runtime_dir.job_id(runtime_dir.folder_of(os.getpid(), environment))
    environment[variables.CONTROLLER] = folder or ""
    environment[variables.STALL_AFTER] = str(settings.stall_after_s or "")
    environment[variables.MAY_ABORT] = "1" if settings.abort else ""
    for name in (variables.ADDRESSES, variables.CERTIFICATE):  # those of a `run` above us
        environment.pop(name, None)
    if port:
        environment.update(port.environment())
        environment.update(openmpi.forwarding(settings.command, environment))
    return environment


def _become_supervisor(
    settings: Settings,
    folder: str | None,
    port: Port | None,
    line: socket.socket,
    copies: list[int],
) -> NoReturn:
    try:
        os.setsid()
        for number in _RELAYED:  # a scheduler may send them to every process
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        os.dup2(nothing, 1)
        job_id = runtime_dir.job_id(runtime_dir.folder_of(os.getppid(), dict(os.environ)))
        # Or every junk connection to our port would put a line into the job's output.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        from .supervisor import supervise

        supervise(settings, job_id, folder, port, line, copies)
    except Exception as error:  # noqa: BLE001
        sys.stderr.write(f"hvd-debug: the watchdog has failed ({error!r}); the job goes on.\n")
    finally:
        os._exit(0)


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
