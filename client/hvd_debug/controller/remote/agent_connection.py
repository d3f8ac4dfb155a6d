"""The connection to one host's agent, and waiting for many of them at once."""

from __future__ import annotations

import logging
import os
import re
import selectors
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from hvd_debug_proto.agent_pb2 import AgentMessage, AgentRequest, JobShare
from hvd_debug_proto.snapshot_pb2 import Absence, Snapshot

from ..absences import absent
from . import wire
from .hosts import CONNECT_S, Host

_log = logging.getLogger(__name__)

# How long a host may say nothing: during the login, while Python starts there, and afterwards.
_LOGIN_S = CONNECT_S + 2.0
_START_S = 45.0
_SILENCE_S = 8 * wire.HEARTBEAT_S
# The limit for an answer, whatever heartbeats come. An agent's own deadlines are shorter.
_ANSWER_S = 90.0
_CLOSE_S = 2.0
_REFUSED = re.compile(r"denied|forbidden|unauthorized|host key verification", re.IGNORECASE)


class AgentConnection:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.host_jobs: Sequence[JobShare] | None = None
        self.answer: Snapshot | None = None
        self.absence: Absence | None = None  # set while the host gives no answers
        self.heard_at: float | None = None
        self.pipes: list[int] = []
        self._timeout_s = _LOGIN_S
        self._asked = 0
        self._line, self._errors = bytearray(), b""
        self._is_installed = True
        self._process: subprocess.Popen[bytes] | None = None
        try:
            # In its own session a Ctrl-C does not reach it, and it cannot prompt on our terminal.
            self._process = process = subprocess.Popen(
                host.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                env=host.environment,
                start_new_session=True,
            )
        except OSError as error:
            why = f"cannot start {host.command[0]} for {host.name} ({error.strerror})"
            self._fail(why, f"Check that `{host.check}` works.")
            return
        assert process.stdin and process.stdout and process.stderr
        self._input, self._output = process.stdin, process.stdout.fileno()
        os.set_blocking(process.stdin.fileno(), False)
        self.pipes = [self._output, process.stderr.fileno()]

    def ask(self, request: AgentRequest) -> None:
        """Sends the request. A host that has timed out is not asked again until it speaks."""
        self._asked, self.answer = request.id, None
        if self.absence is None:
            with suppress(OSError):  # the end of its output will tell why
                self._input.write(wire.encode(request))

    def deadline(self, since: float) -> float:
        return max(self.heard_at or 0.0, since) + self._timeout_s

    def time_out(self) -> None:
        self._fail(f"{self.host.name} did not answer in time")

    def read(self, pipe: int) -> bool:
        """Reads what the pipe holds. Returns False at its end."""
        data = os.read(pipe, 1 << 20)
        if not data:
            self.pipes.remove(pipe)
            if not self.pipes:
                self._explain_end()
        elif pipe != self._output:
            self._errors = (self._errors + data)[-4096:]
        else:
            *ends, rest = data.split(b"\n")
            for end in ends:
                self._handle_line(bytes(self._line + end))
                self._line.clear()
            self._line += rest
            if self._line.startswith(wire.MARK.encode()):  # a long answer over a slow network
                self.heard_at = time.monotonic()
            if len(self._line) > wire.MAX_LINE_BYTES:
                self._line.clear()
        return bool(data)

    def close_input(self) -> None:
        if self._process:
            self._input.close()

    def end(self, deadline: float) -> None:
        """Waits for the process, then kills it. A killed srun would be accounted as a failure."""
        if self._process is None:
            return
        with self._process as process, suppress(subprocess.TimeoutExpired):
            try:
                process.wait(0 if self.absence else max(deadline - time.monotonic(), 0))
            finally:
                process.kill()

    def _handle_line(self, line: bytes) -> None:
        if wire.NOT_INSTALLED.encode() in line:
            self._is_installed = False
        elif wire.REACHED.encode() in line:
            self.heard_at, self._timeout_s = time.monotonic(), _START_S
        elif (message := wire.decode(line, AgentMessage)) is not None:
            self.heard_at, self._timeout_s, self.absence = time.monotonic(), _SILENCE_S, None
            if message.HasField("shares"):
                self.host_jobs = list(message.shares.shares)
            elif message.HasField("snapshot") and message.answers == self._asked:
                self.answer = message.snapshot

    def _explain_end(self) -> None:
        name, check = self.host.name, self.host.check
        last = self._errors.decode(errors="replace").strip().rpartition("\n")[2][:300].rstrip(".")
        said = f" ({last})" if last else ""
        if not self._is_installed:
            remedy = f"Install it on {name}, at the same path as here or on the PATH."
            self._fail(f"hvd-debug is not installed on {name}", remedy)
        elif self.host_jobs is not None:
            self._fail(f"the connection to {name} was lost{said}")
        elif self.heard_at is not None:
            remedy = f"Check that {name} has the same release of hvd-debug, and that it starts."
            self._fail(f"hvd-debug failed on {name}{said}", remedy)
        elif _REFUSED.search(last):
            remedy = f"Check that `{check}` works without a prompt."
            self._fail(f"{name} does not let us in{said}", remedy)
        else:
            self._fail(f"{name} cannot be reached{said}")

    def _fail(self, why: str, remedy: str = "") -> None:
        """Without a remedy the host is taken to be down. With one it is up, and shows no ranks."""
        name, cause = self.host.name, Absence.ELSEWHERE if remedy else Absence.SILENT
        remedy = remedy or f"Check that {name} is up, with `{self.host.check}`."
        self.absence = absent(cause, why, remedy, name)
        _log.info("%s", why)


def wait_for(agents: Sequence[AgentConnection], is_done: Callable[[AgentConnection], bool]) -> None:
    """Waits until each agent is done or has failed. All silent agents share one deadline."""
    since = time.monotonic()
    unheard = {agent for agent in agents if agent.heard_at is None}
    with selectors.DefaultSelector() as selector:
        for agent in agents:
            for pipe in agent.pipes:
                selector.register(pipe, selectors.EVENT_READ, agent)
        timeout = 0.0
        while True:
            for key, _ in selector.select(timeout):
                if not key.data.read(key.fd):
                    selector.unregister(key.fd)
                if key.data in unheard and key.data.heard_at is not None:
                    # Hosts are still coming in, so the others may be queued behind them.
                    unheard.remove(key.data)
                    since = time.monotonic()
            waiting = [agent for agent in agents if agent.absence is None and not is_done(agent)]
            now = time.monotonic()
            for agent in waiting:
                if now >= min(agent.deadline(since), since + _ANSWER_S):
                    agent.time_out()
            if all(agent.absence for agent in waiting):
                return
            timeout = wire.HEARTBEAT_S / 4


def close(agents: Sequence[AgentConnection]) -> None:
    for agent in agents:
        agent.close_input()
    deadline = time.monotonic() + _CLOSE_S
    for agent in agents:
        agent.end(deadline)
