"""Starts the launcher and stands in for it: same output, same signals, same exit status."""

from __future__ import annotations

import ctypes
import logging
import math
import os
import resource
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NoReturn

from .. import launcher_args
from ..messages import say
from ..user_environment import user_environment
from . import record_mpi, signals, streams
from .compiled_ranks import with_sidecars
from .launch import exec_command
from .relay import Relay
from .settings import Settings
from .supervisor_process import SupervisorProcess

EXIT_ABORTED = 3

_LATE_CANCEL_S = 0.25
_STOP_WITHIN_S = 10.0
_PR_SET_PDEATHSIG = 1
_log = logging.getLogger(__name__)


def run(settings: Settings) -> NoReturn:
    """Exits as the job does. If we cannot watch the job, this process becomes its launcher."""
    environment = user_environment()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.CATCHABLE)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def become(command: Sequence[str], variables: dict[str, str]) -> NoReturn:
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        exec_command(command, variables)

    with ExitStack() as cleanup:
        try:
            output = streams.Streams(cleanup, launcher_args.starts_every_rank(settings.command))
            supervisor = cleanup.enter_context(SupervisorProcess(settings, environment))
            supervisor.start(output)
            watched_environment = supervisor.job_environment()
            if settings.record_mpi:
                command = record_mpi.prepare(settings.command, watched_environment)
            else:
                command = with_sidecars(settings.command, environment)
            prctl, wrapper = ctypes.CDLL(None).prctl, os.getpid()
            launcher = os.fork()
        except Exception as error:  # noqa: BLE001
            _log.exception("cannot watch the job")
            say(f"the job runs unwatched: {error}")
            cleanup.close()
            become(settings.command, environment)
        if launcher == 0:
            try:
                # SIGKILL cannot be passed on, so the kernel is asked to send it when we die.
                prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
                if os.getppid() == wrapper:
                    for relay in output.relays:
                        relay.redirect()
                    become(command, watched_environment)
            finally:
                os._exit(1)
        supervisor.launcher.pid = launcher
        status = _Wrapper(settings.command, supervisor, output.relays).wait()
    _exit_like(status)


class _Wrapper:
    def __init__(
        self, command: Sequence[str], supervisor: SupervisorProcess, relays: list[Relay]
    ) -> None:
        self._launcher, self._supervisor, self._relays = supervisor.launcher, supervisor, relays
        self._witness = signals.Witness(self._launcher.pid, command)
        self._status: int | None = None
        self._stopped_by = 0  # the signal that has stopped the launcher
        self._asked_to_stop_at = -math.inf

    def wait(self) -> int:
        """Returns the status to exit with; negative for a signal."""
        _log.info("started the launcher, pid %d", self._launcher.pid)
        for relay in self._relays:
            relay.job_started()
        with suppress(OSError):
            streams.close_inherited_descriptors()
        while self._status is None:
            received = signal.sigwaitinfo(signals.CATCHABLE)
            if received.si_signo == signal.SIGCHLD:
                self._reap()
            elif received.si_pid == self._launcher.pid:
                self._on_signal_from_launcher(received.si_signo)
            elif received.si_pid != os.getpid():  # skips a SIGPIPE from a write of our own
                self._on_signal(received.si_signo)
            self._stop_with_launcher()
        _log.info("the launcher ended with status %d", self._status)
        # A scheduler may have reached the launcher before us.
        is_explained = not self._status or self._launcher.cancelled_by or self._launcher.is_aborted
        if not is_explained and (late := signal.sigtimedwait(signals.CANCELS, _LATE_CANCEL_S)):
            self._note_cancellation(late.si_signo)
        self._witness.end()
        for relay in self._relays:
            relay.finish()
        self._supervisor.finish(self._status)
        return EXIT_ABORTED if self._launcher.is_aborted else self._status

    def _reap(self) -> None:
        """Reaps every child, since the first process of a container inherits all orphans."""
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
                has_ended = os.WIFEXITED(status) or os.WIFSIGNALED(status)
                if pid == 0:
                    return
                if pid == self._launcher.pid and has_ended:
                    self._status, self._stopped_by = os.waitstatus_to_exitcode(status), 0
                elif pid == self._launcher.pid:
                    self._stopped_by = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else 0
                elif pid == self._supervisor.pid and has_ended:
                    _log.warning("the supervisor has ended")
                    self._supervisor.pid = 0

    def _on_signal(self, number: int) -> None:
        self._note(number)
        is_alone = signals.is_for_wrapper_alone(number, self._witness)
        _log.info("got signal %d, which %s", number, "is passed on" if is_alone else "all got")
        if is_alone:
            with suppress(OSError):
                os.kill(self._launcher.pid, number)

    def _on_signal_from_launcher(self, number: int) -> None:
        """One that it has sent to its parent, as to say that it is ready, is meant for ours."""
        if not signals.is_for_wrapper_alone(number, self._witness):
            self._note(number)
        elif parent := os.getppid():  # a container's first process has none
            with suppress(OSError):
                os.kill(parent, number)

    def _note(self, number: int) -> None:
        if number in signals.CANCELS and signal.getsignal(number) != signal.SIG_IGN:
            self._note_cancellation(number)
        elif number in signals.STOPS:
            self._asked_to_stop_at = time.monotonic()
        elif number == signal.SIGCONT:
            self._asked_to_stop_at = -math.inf
        elif number == signal.SIGWINCH and [relay for relay in self._relays if relay.resize()]:
            os.killpg(0, number)  # again, since the job may have read the old size

    def _note_cancellation(self, number: int) -> None:
        if not self._launcher.cancelled_by:
            self._launcher.cancelled_at, self._launcher.cancelled_by = time.monotonic(), number
            self._supervisor.wake()

    def _stop_with_launcher(self) -> None:
        """After Ctrl-Z, the shell waits for us to stop.

        We do not follow a launcher that was stopped on its own, since nobody would resume us.
        """
        is_asked = time.monotonic() - self._asked_to_stop_at < _STOP_WITHIN_S
        if is_asked and self._stopped_by and signal.SIGCONT not in signal.sigpending():
            self._asked_to_stop_at = -math.inf
            signals.raise_with_default_action(self._stopped_by)


def _exit_like(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signals.raise_with_default_action(-status)
    os._exit(128 - status if status < 0 else status)  # a container's first process cannot be killed
