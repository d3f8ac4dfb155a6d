"""Opens a link to an agent through the user's own ssh, srun or kubectl, and says why one fails."""

from __future__ import annotations

import logging
import os
import re
import resource
import secrets
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import IO

from hvd_debug_daemon.rpc import event_loop
from hvd_debug_proto.agent_pb2 import AgentMessage, AgentRequest, JobShare
from hvd_debug_proto.snapshot_pb2 import Absence, Snapshot

from .agent import NOT_INSTALLED, REACHED, agent_command, decode, encode
from .link import HostLink
from .shell import CONNECT_S, Host
from .sources import DIRECT_S, Source, absent

_log = logging.getLogger(__name__)

# How long a host may say nothing: during the login, and while Python starts there.
_LOGIN_S = CONNECT_S + 2.0
_START_S = 45.0
_CLOSE_S = 2.0
_MAX_LINE_BYTES = 256 << 20
_REFUSED = re.compile(r"denied|forbidden|unauthorized|host key verification", re.IGNORECASE)


class AgentLink(Source):
    is_remote, ack_s, patience_s = True, 8.0, DIRECT_S + 5.0

    def __init__(self, shell: Host, salt: str) -> None:
        self.link = HostLink(self._write, lambda *_: None, is_remote=True)
        self._chosen: list[JobShare] = []
        self.shell, self._salt = shell, salt
        self.shares: Sequence[JobShare] | None = None
        self.failure: Absence | None = None  # why it never came to speak, or has ended
        self.reached_at: float | None = None
        self._line, self._errors = bytearray(), b""
        self._is_installed = True
        self.process: subprocess.Popen[bytes] | None = None
        command, pipe = shell.command(agent_command()), subprocess.PIPE
        try:
            # In its own session a Ctrl-C does not reach it, and it cannot prompt on our terminal.
            self.process = process = subprocess.Popen(
                command, 0, None, pipe, pipe, pipe, env=shell.environment, start_new_session=True
            )
        except OSError as error:
            why = f"cannot start {command[0]} for {shell.name} ({error.strerror})"
            self.fail(why, f"Check that `{shell.check}` works.")
            return
        assert process.stdin and process.stdout and process.stderr
        self.input, self._output = process.stdin, process.stdout
        os.set_blocking(self.input.fileno(), False)
        self._pipes = {process.stdout, process.stderr}
        loop = event_loop.get()
        for output in list(self._pipes):
            loop.call_soon_threadsafe(loop.add_reader, output, self._read, output)

    def choose(self, is_wanted: Callable[[JobShare], bool]) -> bool:
        """Says which of our shares a look is about. False if none."""
        self._chosen = list(filter(is_wanted, self.shares or ()))
        self.size = sum(len(share.ranks) for share in self._chosen)
        return bool(self._chosen)

    def look(self, request: AgentRequest) -> Future[Snapshot]:
        request.jobs.extend(share.job.id for share in self._chosen)
        return self.link.ask(request)

    def complete(self, answer: Snapshot, why: str) -> None:
        if why:
            self.link.give_up()
            gap = self._absence().gap
            for share in self._chosen:
                for rank in share.ranks:
                    answer.absences.add(rank=rank, host=share.host, gap=gap)

    def _absence(self, why: str = "", remedy: str = "") -> Absence:
        """Without a remedy the host is taken to be down. With one it is up, and shows no ranks."""
        name, cause = self.shell.name, Absence.ELSEWHERE if remedy else Absence.SILENT
        remedy = remedy or f"Check that {name} is up, with `{self.shell.check}`."
        return self.failure or absent(cause, why or f"{name} did not answer in time", remedy, name)

    def fail(self, why: str = "", remedy: str = "") -> None:
        self.failure = self._absence(why, remedy)
        self.link.close()
        _log.info("%s", self.failure.gap.why)

    def _write(self, request: AgentRequest) -> None:
        with suppress(OSError, ValueError):  # the end of its output will tell why
            self.input.write(encode(request))

    def _read(self, pipe: IO[bytes]) -> None:
        if not (data := os.read(pipe.fileno(), 1 << 20)):
            event_loop.get().remove_reader(pipe)
            pipe.close()
            self._pipes.remove(pipe)
            if not self._pipes:
                self._explain_end()
        elif pipe is not self._output:
            self._errors = (self._errors + data)[-4096:]
        else:
            *ends, rest = data.split(b"\n")
            for end in ends:
                self._handle_line(bytes(self._line + end))
                self._line.clear()
            self._line += rest
            if len(self._line) > _MAX_LINE_BYTES:
                self._line.clear()

    def _handle_line(self, line: bytes) -> None:
        if NOT_INSTALLED.encode() in line:
            self._is_installed = False
        elif REACHED.encode() in line:
            self.reached_at = time.monotonic()
        elif (message := decode(line, AgentMessage)) is not None:
            self.link.receive(message)
            if message.HasField("shares") and not self.failure:
                self._write(AgentRequest(welcome=self._salt))
                self.shares = list(message.shares.shares)

    def _explain_end(self) -> None:
        name, check = self.shell.name, self.shell.check
        last = self._errors.decode(errors="replace").strip().rpartition("\n")[2][:300].rstrip(".")
        said = f" ({last})" if last else ""
        if not self._is_installed:
            remedy = f"Install it on {name}, at the same path as here or on the PATH."
            self.fail(f"hvd-debug is not installed on {name}", remedy)
        elif self.shares is not None:
            self.fail(f"the connection to {name} was lost{said}")
        elif self.reached_at is not None:
            remedy = f"Check that {name} has the same release of hvd-debug, and that it starts."
            self.fail(f"hvd-debug failed on {name}{said}", remedy)
        elif _REFUSED.search(last):
            remedy = f"Check that `{check}` works without a prompt."
            self.fail(f"{name} does not let us in{said}", remedy)
        else:
            self.fail(f"{name} cannot be reached{said}")


@contextmanager
def agents_on(hosts: Sequence[Host]) -> Iterator[list[AgentLink]]:
    """Gives the links once each agent has listed its jobs, or has failed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, 4 * len(hosts) + 256), hard), hard))
    agents: list[AgentLink] = []
    salt = secrets.token_hex(8)
    try:
        agents.extend(AgentLink(host, salt) for host in hosts)
        started_at = time.monotonic()
        while starting := [one for one in agents if one.shares is None and not one.failure]:
            # While hosts are still coming in, the others may be queued behind them.
            since_s = time.monotonic() - max(started_at, *(one.reached_at or 0 for one in agents))
            for agent in starting:
                if since_s >= (_START_S if agent.reached_at else _LOGIN_S):
                    agent.fail()
            time.sleep(0.02)
        yield agents
    finally:
        _end([(agent, agent.process) for agent in agents if agent.process])


def _end(started: list[tuple[AgentLink, subprocess.Popen[bytes]]]) -> None:
    """Waits for each process before it is killed: a killed srun is accounted as a failure."""
    for agent, _ in started:
        agent.input.close()
    deadline = time.monotonic() + _CLOSE_S
    for agent, process in started:
        with suppress(subprocess.TimeoutExpired):
            is_stuck = agent.failure or agent.link.is_silent
            process.wait(0 if is_stuck else max(deadline - time.monotonic(), 0))
        process.kill()
        process.wait()
