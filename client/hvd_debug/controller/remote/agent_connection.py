"""The near end: the connection to one host's agent, and waiting for many of them at once."""

from __future__ import annotations

import os
import re
import selectors
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from hvd_debug_proto.agent_pb2 import AgentMessage, AgentRequest, JobShare
from hvd_debug_proto.snapshot_pb2 import Snapshot

from . import wire
from .hosts import CONNECT_S, Host

# How long a host may say nothing: before we reach it, while Python starts there, and afterwards.
_REACH_S = CONNECT_S + 2.0
_START_S = 45.0
_SILENCE_S = 8 * wire.PULSE_S
# However much it pulses. This is above the deadlines of an agent's own poll.
_ANSWER_S = 90.0
_CLOSE_S = 2.0
_REFUSED = re.compile(r"denied|forbidden|unauthorized|host key verification", re.IGNORECASE)


@dataclass(frozen=True)
class HostError:
    why: str
    remedy: str
    is_down: bool = True  # as opposed to up, and unable or unwilling to show us its ranks


class Link:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.shares: Sequence[JobShare] | None = None
        self.answer: Snapshot | None = None
        self.trouble: HostError | None = None
        self.heard_at: float | None = None
        self.pipes: list[int] = []
        self._patience_s = _REACH_S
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
            self.trouble = HostError(why, f"Check that `{host.check}` works.", is_down=False)
            return
        assert process.stdin and process.stdout and process.stderr
        self._input, self._output = process.stdin, process.stdout.fileno()
        os.set_blocking(process.stdin.fileno(), False)
        self.pipes = [self._output, process.stderr.fileno()]

    def ask(self, request: AgentRequest) -> None:
        """A silent host has cost its deadline, and is not asked again until it speaks."""
        self._asked, self.answer = request.id, None
        if self.trouble is None:
            with suppress(OSError):  # the end of its output will tell why
                self._input.write(wire.encode(request))

    def deadline(self, since: float) -> float:
        return max(self.heard_at or 0.0, since) + self._patience_s

    def give_up(self) -> None:
        name, check = self.host.name, self.host.check
        why = f"{name} did not answer in time"
        self.trouble = HostError(why, f"Check that {name} is up, with `{check}`.")

    def read(self, pipe: int) -> bool:
        """False at the end of that pipe."""
        data = os.read(pipe, 1 << 20)
        if not data:
            self.pipes.remove(pipe)
            if not self.pipes:
                self.trouble = self._why_it_ended()
        elif pipe != self._output:
            self._errors = (self._errors + data)[-4096:]
        else:
            *ends, rest = data.split(b"\n")
            for end in ends:
                self._take(bytes(self._line + end))
                self._line.clear()
            self._line += rest
            if self._line.startswith(wire.MARK.encode()):  # a long answer over a slow network
                self.heard_at = time.monotonic()
            if len(self._line) > wire.MAX_LINE_BYTES:
                self._line.clear()
        return bool(data)

    def hang_up(self) -> None:
        if self._process:
            self._input.close()

    def end(self, deadline: float) -> None:
        """Given the time, srun ends its step in order, and leaves no failure in the accounts."""
        if self._process is None:
            return
        with self._process as process, suppress(subprocess.TimeoutExpired):
            try:
                process.wait(0 if self.trouble else max(deadline - time.monotonic(), 0))
            finally:
                process.kill()

    def _take(self, line: bytes) -> None:
        if wire.NOT_INSTALLED.encode() in line:
            self._is_installed = False
        elif wire.REACHED.encode() in line:
            self.heard_at, self._patience_s = time.monotonic(), _START_S
        elif (message := wire.decode(line, AgentMessage)) is not None:
            self.heard_at, self._patience_s, self.trouble = time.monotonic(), _SILENCE_S, None
            if message.HasField("shares"):
                self.shares = list(message.shares.shares)
            elif message.HasField("snapshot") and message.answers == self._asked:
                self.answer = message.snapshot

    def _why_it_ended(self) -> HostError:
        name, check = self.host.name, self.host.check
        if not self._is_installed:
            remedy = f"Install it on {name}, at the same path as here or on the PATH."
            return HostError(f"hvd-debug is not installed on {name}", remedy, is_down=False)
        last = self._errors.decode(errors="replace").strip().rpartition("\n")[2][:300].rstrip(".")
        said = f" ({last})" if last else ""
        if self.shares is not None:
            remedy = f"Check that {name} is up, with `{check}`."
            return HostError(f"the connection to {name} was lost{said}", remedy)
        if self.heard_at is not None:
            remedy = f"Check that {name} has the same release of hvd-debug, and that it starts."
            return HostError(f"hvd-debug failed on {name}{said}", remedy, is_down=False)
        if _REFUSED.search(last):
            remedy = f"Check that `{check}` works without a prompt."
            return HostError(f"{name} does not let us in{said}", remedy, is_down=False)
        remedy = f"Check that {name} is up, with `{check}`."
        return HostError(f"{name} cannot be reached{said}", remedy)


def wait_for(links: Sequence[Link], is_done: Callable[[Link], bool]) -> None:
    """Until each link is done or has a `trouble`. However many are silent, it is one deadline."""
    since = time.monotonic()
    unheard = {link for link in links if link.heard_at is None}
    with selectors.DefaultSelector() as selector:
        for link in links:
            for pipe in link.pipes:
                selector.register(pipe, selectors.EVENT_READ, link)
        timeout = 0.0
        while True:
            for key, _ in selector.select(timeout):
                if not key.data.read(key.fd):
                    selector.unregister(key.fd)
                if key.data in unheard and key.data.heard_at is not None:
                    # Hosts are still coming in, so the others may be queued behind them.
                    unheard.remove(key.data)
                    since = time.monotonic()
            waiting = [link for link in links if link.trouble is None and not is_done(link)]
            now = time.monotonic()
            for link in waiting:
                if now >= min(link.deadline(since), since + _ANSWER_S):
                    link.give_up()
            if all(link.trouble for link in waiting):
                return
            timeout = wire.PULSE_S / 4


def close(links: Sequence[Link]) -> None:
    for link in links:
        link.hang_up()
    deadline = time.monotonic() + _CLOSE_S
    for link in links:
        link.end(deadline)
