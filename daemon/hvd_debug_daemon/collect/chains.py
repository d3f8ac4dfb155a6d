"""Follows a blocked thread's wait to its end, one step at a time.

A step says what the thread waits for, and who can end that. The next step is that holder's own
wait, whether it is a thread, a child or any other process on this host.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import compress, islice
from typing import NamedTuple

from hvd_debug_proto.frames import file_and_function
from hvd_debug_proto.report_pb2 import Chain, Parts, Process, Step, SystemCall

from ..inrank import procfs
from ..probes import (
    file_locks,
    peers,
    polled_files,
    process,
    python_frames,
    python_tasks,
    python_waits,
    source,
    syscalls,
    threads,
)
from ..probes.awaited import Awaited
from ..probes.errors import Unreadable
from ..probes.memory import Invalid
from ..probes.source_frames import SourceFrame, with_source
from ..probes.threads import Sample
from . import children
from .children import Child

_MAX_STEPS = 7
_MAX_CHAINS = 8
_EXIT_STATUS = 52  # in /proc/PID/stat
_POOL_CALLER = re.compile(r"/multiprocessing/pool\.py$|/concurrent/futures/_base\.py$")
_POOL_WORKER = re.compile(r"/multiprocessing/pool\.py:worker$|/process\.py:_process_worker$")
_NEXT_TASK = "queues.py:get"  # where an idle worker waits


class Followed(NamedTuple):
    chain: Chain
    stacks: Parts  # of its holders

    def message(self, parts: Parts) -> Chain:
        parts.MergeFrom(self.stacks)
        return self.chain


def follow(
    rank: Child, family: list[Child], *, to_the_end: bool, with_paths: bool
) -> list[Followed]:
    """The chains of the main thread, and of the rank's and children's threads in the user's code.

    Without `to_the_end`, only the rank's own waits for files are read. Every rank is asked for
    those, since the holder may be another rank. `with_paths` lets the variables of a loop that
    polls be read, to find its file.
    """
    starts = [
        (one, thread)
        for one in ([rank, *family] if to_the_end else [rank])
        for thread in one.threads
        if thread is rank.threads[0] or any(frame.own for frame in thread.frames)
    ]
    with _Follower(rank, family, to_the_end, with_paths) as follower:
        found = [follower.follow(*start) for start in starts[:_MAX_CHAINS]]
    return [one for one in found if one.chain.steps]


class _Follower(ExitStack):
    """Stays attached to each Python that it has read, until it is closed."""

    def __init__(
        self, rank: Child, family: list[Child], to_the_end: bool, with_paths: bool
    ) -> None:
        super().__init__()
        self._rank, self._to_the_end, self._with_paths = rank.process.pid, to_the_end, with_paths
        self._known = {one.process.pid: one for one in (rank, *family)}
        self._stacks: dict[int, dict[int, list[SourceFrame]]] = {}

    def follow(self, owner: Child, start: Sample) -> Followed:
        chain, stacks = Chain(tid=start.tid), Parts()
        with suppress(OSError, Invalid):  # a process has ended or run on; the steps so far hold
            for awaited, holder, thread in islice(self._steps(owner, start), _MAX_STEPS):
                step = chain.steps.add(kind=awaited.kind, target=awaited.target, holder=holder)
                if thread:
                    step.holder.threads.append(thread.message(stacks))
                elif holder and holder.state == "Z":
                    step.exit_status = _exit_status(holder.pid)
        for end in (step.holder for step in chain.steps[-1:] if step.holder.pid != self._rank):
            for last in (one for one in end.threads if one.tid):
                last.still_s = round(process.longest_sleep_s(end.pid, last.tid), 1)
        return Followed(chain, stacks)

    def _steps(
        self, owner: Child, start: Sample
    ) -> Iterator[tuple[Awaited, Process | None, Sample | None]]:
        thread: Sample | None = start
        seen = {0}  # a task has no tid, and its own wait comes with it
        while thread and thread.tid not in seen:
            seen.add(thread.tid)
            found, holder, thread = self._awaited(owner, thread), None, None
            for awaited in found:
                holder, thread = self._holder(owner, awaited)
                yield awaited, holder, thread
            owner = self._known[holder.pid] if holder and thread else owner

    def _awaited(self, owner: Child, thread: Sample) -> list[Awaited]:
        pid, call = owner.process.pid, thread.system_call or SystemCall()
        if owner.process.stopped_by or not (call.name or thread.is_sleeping):
            return []
        if syscalls.asks_for_a_file_lock(pid, thread.tid):
            return [Awaited(Step.FILE_LOCK, call.target, file_locks.holder(pid, call.target))]
        may_poll = thread.pthread and thread.is_sleeping and (self._with_paths or self._to_the_end)
        stack = self._python(owner).get(thread.pthread) if may_poll else None
        if stack and self._with_paths and (file := polled_files.awaited(pid, stack)):
            return [file]
        if not self._to_the_end:
            return []
        if call.name in ("wait4", "waitid"):
            return self._child(pid, syscalls.awaited_child(pid, thread.tid))
        if stack and stack[-1].is_in("/subprocess.py") and (popen := stack[-1].receiver):
            child = popen.attribute("pid")  # with a time-out, it polls
            return self._child(pid, int(child.number() or 0)) if child else []
        if call.name == "futex":
            return self._python_wait(owner, thread)
        if call.name.startswith("epoll") and thread.pthread in (stacks := self._python(owner)):
            return python_tasks.awaited(pid, thread.pthread, stacks)
        return [] if call.HasField("listener") else self._peer(pid, thread.tid)

    def _python_wait(self, owner: Child, thread: Sample) -> list[Awaited]:
        stacks = self._python(owner)
        found = python_waits.awaited(thread.pthread, stacks) if stacks.get(thread.pthread) else None
        uses_a_pool = any(_POOL_CALLER.search(frame.file) for frame in thread.frames[-4:])
        is_open = uses_a_pool and not (found and found.pthread)
        return (self._pool_worker(owner, thread) if is_open else []) or ([found] if found else [])

    def _pool_worker(self, owner: Child, waiter: Sample) -> list[Awaited]:
        """A worker that has a task. If none has, the task went with a worker that died."""
        for thread in owner.threads:
            if thread is not waiter and _pool_call(thread) not in (None, "", _NEXT_TASK):
                return [Awaited(Step.FUTURE, pthread=thread.pthread)]
        its_own = [c for c in self._known.values() if c.process.parent_pid == owner.process.pid]
        calls = [(one, _pool_call(thread)) for one in its_own for thread in one.threads]
        if busy := [one for one, call in calls if call not in (None, _NEXT_TASK)]:
            return [Awaited(Step.CHILD, pid=busy[0].process.pid)]
        if all(call is None for _, call in calls):
            return []
        # The pool's own threads run the user's code too: a generator of tasks, or a callback.
        for thread in owner.threads:
            in_pool = any("pool.py:_handle_" in file_and_function(frame) for frame in thread.frames)
            if in_pool and any(frame.own for frame in thread.frames):
                return [Awaited(Step.THREAD, pthread=thread.pthread)]
        is_complete = len(self._known) <= children.MAX_CHILDREN
        is_lost = is_complete and any("/pool.py" in frame.file for frame in waiter.frames)
        return [Awaited(Step.LOST_TASK)] if is_lost else []

    def _child(self, pid: int, child: int) -> list[Awaited]:
        """`child` is 0 if any will do. The last of a shell's pipeline is the youngest."""
        its_own = [one for one, stat in peers.all_processes().items() if stat.parent == pid]
        child = child or next(reversed(its_own), 0)
        return [Awaited(Step.CHILD, pid=child)] if child in its_own else []

    def _peer(self, pid: int, tid: int) -> list[Awaited]:
        ends = [peers.behind(pid, fd) for fd in syscalls.awaited_descriptors(pid, tid)]
        found = [end for end in ends if end]
        if ends and not any(end.kind == Step.SOCKET or end.pid != pid for end in found):
            # A parent keeps both ends of a multiprocessing queue, so it misses a child's death.
            stats = peers.all_processes()
            ended = [p for p, stat in stats.items() if (stat.parent, stat.state) == (pid, "Z")]
            if failed := [child for child in ended if _exit_status(child)]:
                return [Awaited(Step.CHILD, pid=failed[0])]
        return found[:1] if len(found) == len(ends) and len({e.pid for e in found}) == 1 else []

    def _holder(self, owner: Child, awaited: Awaited) -> tuple[Process | None, Sample | None]:
        pid = owner.process.pid
        if awaited.task:
            frames = source.frames(awaited.task, process.link(pid, "cwd"), is_main=True)
            threads.add_source(pid, frames)
            task = Sample(0, None, None, name=awaited.task[0].function, frames=frames)
            return Process(pid=pid), task
        if awaited.pthread:
            thread = next((t for t in owner.threads if t.pthread == awaited.pthread), None)
            return Process(pid=pid) if thread else None, thread
        if not awaited.pid:
            return None, None
        if awaited.pid == pid or not self._to_the_end or not self._may_read(awaited.pid):
            return Process(pid=awaited.pid), None
        if awaited.pid not in self._known:
            described = children.read([awaited.pid], [], 0.0, stacks=True)
            self._known.update((one.process.pid, one) for one in described)
        if (holder := self._known.get(awaited.pid)) is None:
            return None, None
        return holder.process, None if holder.process.state == "Z" else _busy_thread(
            holder, awaited
        )

    def _may_read(self, pid: int) -> bool:
        """Another user's command line and code stay out of this job's bundle, even for root."""
        return os.stat(f"/proc/{pid}").st_uid == os.stat(f"/proc/{self._rank}").st_uid

    def _python(self, owner: Child) -> python_waits.Stacks:
        pid = owner.process.pid
        if pid not in self._stacks:
            self._stacks[pid] = stacks = {}
            with suppress(OSError, Invalid, Unreadable):
                for thread in self.enter_context(python_frames.attach(pid)).threads():
                    with suppress(Invalid):  # it is running
                        stack = with_source(thread.frames())
                        own = threads.since_fork(tuple(scope.place for scope in stack))
                        stacks[thread.pthread] = stack[len(stack) - len(own) :]
        return self._stacks[pid]


def _pool_call(thread: Sample) -> str | None:
    """The `file:function` that a pool's worker has called, or "". None for any other thread."""
    names = [file_and_function(frame).rpartition("/")[2] for frame in thread.frames]
    is_worker = (_POOL_WORKER.search(file_and_function(frame)) for frame in thread.frames)
    return next(compress([*names[1:], ""], is_worker), None)


def _busy_thread(holder: Child, awaited: Awaited) -> Sample:
    """The main thread or, in a server that goes on listening, one that handles a request."""
    main, *others = holder.threads
    listening = {
        t.tid for t in holder.threads if t.system_call and t.system_call.HasField("listener")
    }
    handlers = [t for t in others if t.tid not in listening and any(f.own for f in t.frames)]
    # The youngest is the likeliest to have been started for this request.
    return handlers[-1] if awaited.kind == Step.SOCKET and listening and handlers else main


def _exit_status(zombie: int) -> int:
    return os.waitstatus_to_exitcode(int(procfs.stat_fields(zombie)[_EXIT_STATUS]))
