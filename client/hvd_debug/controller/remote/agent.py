"""The agent: lists this host's jobs, then takes snapshots of them until its input ends."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterable
from typing import BinaryIO

from hvd_debug_daemon.inrank import launchers
from hvd_debug_proto.agent_pb2 import AgentMessage, AgentRequest, JobShares

from ...discovery import find_jobs
from ..poll import gather
from ..sources import LocalRank
from . import wire
from .host_jobs import describe


def serve(requests: Iterable[bytes], answers: BinaryIO) -> None:
    # srun numbers us as a task. Our py-spy must not inherit that and be taken for a rank.
    for name in launchers.RANK_VARIABLES:
        os.environ.pop(name, None)
    lock = threading.Lock()

    def send(message: AgentMessage) -> None:
        with lock:
            try:
                answers.write(wire.encode(message))
                answers.flush()
            except OSError:
                os._exit(0)  # the caller is gone, and another thread may be waiting for it

    def heartbeat() -> None:
        while True:
            time.sleep(wire.HEARTBEAT_S)
            send(AgentMessage())

    threading.Thread(target=heartbeat, daemon=True).start()
    jobs = [job for job in find_jobs() if job.ranks]
    # Kept between requests, since ages and progress come from comparing snapshots.
    sources = {job.id: [LocalRank(rank, job.id) for rank in job.ranks] for job in jobs}
    send(AgentMessage(shares=JobShares(shares=map(describe, jobs))))
    for line in requests:
        if request := wire.decode(line, AgentRequest):
            wanted = [source for job in request.jobs for source in sources.get(job, ())]
            send(AgentMessage(snapshot=gather(wanted, request), answers=request.id))
    lock.acquire()  # never released: Python aborts if it exits while a daemon thread writes
