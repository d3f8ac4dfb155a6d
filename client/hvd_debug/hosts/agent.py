"""The agent: lists this host's jobs, then speaks for them on its standard streams until they end.

It opens no port and needs no key: whoever may start it could read the ranks anyway. Each message
is a marked line of text, so that login banners can be skipped.
"""

from __future__ import annotations

import binascii
import os
import threading
from base64 import b64decode, b64encode
from collections.abc import Iterable
from typing import BinaryIO, TypeVar

from google.protobuf.message import DecodeError, Message

from hvd_debug_daemon.inrank import launchers
from hvd_debug_daemon.rpc.speaker import Speaker
from hvd_debug_proto.agent_pb2 import AgentMessage, AgentRequest, JobShares
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..discovery import Job, find_jobs
from ..own_command import own_command
from ..privacy import for_another_host
from .gather import gather
from .shares import describe
from .sources import LocalRank

MARK = "@hvd-debug-1:"
# Printed by the remote shell, in place of a message.
REACHED = f"{MARK}?reached"
NOT_INSTALLED = f"{MARK}?absent"
# One line with no quote, backslash or `!` that a login shell such as csh or fish would read.
_START_AGENT = (
    f'echo "{REACHED}"; '
    'for c in "$0" hvd-debug "$HOME/.local/bin/hvd-debug"; do '
    'command -v "$c" >/dev/null && exec "$c" agent; done; '
    f'echo "{NOT_INSTALLED}"'
)

M = TypeVar("M", bound=Message)


def agent_command() -> list[str]:
    """A remote shell has activated no environment, so our own path is tried before its PATH."""
    return ["/bin/sh", "-c", _START_AGENT, own_command()]


def encode(message: Message) -> bytes:
    return MARK.encode() + b64encode(message.SerializeToString()) + b"\n"


def decode(line: bytes, kind: type[M]) -> M | None:
    """None for noise. The mark may follow some that had no line break of its own."""
    _, marked, text = line.partition(MARK.encode())
    try:
        return kind.FromString(b64decode(text.strip(), validate=True)) if marked else None
    except (binascii.Error, DecodeError):
        return None


class _Agent(Speaker):
    def __init__(self, jobs: list[Job]) -> None:
        super().__init__()
        self._jobs = {job.id: job for job in jobs}
        # Kept between requests, since ages and progress come from comparing snapshots.
        self._sources: dict[str, list[LocalRank]] = {}

    def look(self, request: AgentRequest) -> Snapshot:
        for job in self._jobs.keys() & set(request.jobs) - self._sources.keys():
            self._sources[job] = [LocalRank(rank, job) for rank in self._jobs[job].ranks]
        wanted = [source for job in request.jobs for source in self._sources.get(job, ())]
        return gather(wanted, request, lambda seen: for_another_host(seen, self.salt))


def serve(requests: Iterable[bytes], answers: BinaryIO) -> None:
    launchers.forget_own_rank()  # srun numbers us as a task
    lock = threading.Lock()

    def send(message: AgentMessage | None) -> None:
        with lock:
            try:
                answers.write(encode(message or AgentMessage()))
                answers.flush()
            except OSError:
                os._exit(0)  # the caller is gone, and another thread may be waiting for it

    jobs = [job for job in find_jobs() if job.ranks]
    agent = _Agent(jobs)
    agent.connect(send)
    send(AgentMessage(shares=JobShares(shares=map(describe, jobs))))
    for line in requests:
        if request := decode(line, AgentRequest):
            agent.receive(request)
    lock.acquire()  # never released: Python aborts if it exits while a daemon thread writes
