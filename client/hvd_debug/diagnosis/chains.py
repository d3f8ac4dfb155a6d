"""Reads a rank's chain of waits: which thread it leads to, and how to say it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from hvd_debug_proto.report_pb2 import Process, Step

from ..verdict import Finding, Link
from ..wording import signal_name
from .evidence import Evidence
from .ranks.doing import doing
from .ranks.threads import ThreadView, explaining_thread, loop_thread

FILES = (Step.FILE_LOCK, Step.LOCK_FILE, Step.MISSING_FILE)

_MAX_WORDS, _MAX_WORD = 16, 80  # of a command
_LIBRARY = re.compile(r"(?:-packages|/python[\d.]+)/(?!site-|dist-|threading)(\w+)")

# For each kind of step: the wait with its holder, and without one.
_WORDS = {
    Step.LOCK: ("{target}, held by {holder}", "{target}, which no running thread is seen to hold"),
    Step.IMPORT: ("{holder} to finish importing {target}", "the import of {target}"),
    Step.FUTURE: ("a future, which depends on {holder}", "a future on which no thread works"),
    Step.SIGNAL: ("{target}, used by {holder}", "{target}, which nothing else is seen to use"),
    Step.THREAD: ("{holder} to end", "a thread to end"),
    Step.TASK: ("{holder}", "a task"),
    Step.CHILD: ("{holder}", "a child"),
    Step.LOST_TASK: ("", "a pool whose workers are all idle, so the task went with one that died"),
    Step.FILE_LOCK: (
        "the lock on {target}, held by {holder}",
        "the lock on {target}, which no process on this host holds",
    ),
    Step.MISSING_FILE: ("", "{target}, which does not exist"),
    Step.LOCK_FILE: (
        "{target} to go, which {holder} has open",
        "{target} to go, which no other process on this host has open",
    ),
    Step.PIPE: ("a pipe, whose other end is in {holder}", "a pipe"),
    Step.SOCKET: ("{target}, whose other end is in {holder}", "{target}"),
}
# For a chain that ends in such a step, with nobody to end the wait.
_ADVICE = {
    Step.LOCK: "Look for a path that takes this lock and does not release it, or for a fork "
    "while another thread held it.",
    Step.SIGNAL: "Look for the thread or task that should have put, set or released it. It may "
    "have ended early, or with an error.",
    Step.FUTURE: "Look for the code that should have given this future its result.",
    Step.LOST_TASK: "multiprocessing.Pool replaces a dead worker, and never repeats its task. Look "
    "for a crash or an out-of-memory kill. ProcessPoolExecutor raises an error instead.",
    Step.FILE_LOCK: "If {target} is on shared storage, run `lslocks` on the other hosts.",
    Step.MISSING_FILE: "Check what should create {target}, and whether this host can see it.",
    Step.LOCK_FILE: "If no other host is using {target}, an earlier run left it behind: delete it.",
}
_UNREAD_PIPE = "Each waits for the other. Use communicate(), or empty the queue before join()."
_LONELY_PIPE = "No other process has that pipe open. If a child should serve it, that has ended."


class Chain:
    """The waits that begin at the thread which runs a rank's training loop, or at `start`."""

    def __init__(self, evidence: Evidence, rank: int, start: ThreadView | None = None) -> None:
        self._evidence, self._rank = evidence, rank
        self._usual = explaining_thread(evidence, rank)
        self._start = start or loop_thread(evidence, rank)
        self.steps = steps_of(evidence, rank, self._start)
        # A DataLoader's worker is known by its stack, where no step leads to it.
        usual, holders = self._usual, [t.tid for s in self.steps for t in s.holder.threads]
        # A thread that stacks suggest and that works may yet end the wait, by a way that we miss.
        may_serve = usual and (usual.is_child or usual.own_activity == "moving" or not self.steps)
        if usual and may_serve and usual.thread.tid not in holders:
            self._start, self.steps = usual, steps_of(evidence, rank, usual)

    @property
    def thread(self) -> ThreadView | None:
        """The last thread or task in the rank's own code, or else the one that stacks suggest."""
        usual, start = self._usual, self._start
        if not (usual and start) or usual.is_child or start.own_activity == "moving":
            return usual
        chosen, loop = start, loop_thread(self._evidence, self._rank)
        for step, following in zip_longest(self.steps, self.steps[1:]):
            view = self._view(step)
            if view is None or view.is_child:
                break
            is_loop = loop and view.thread == loop.thread
            if step.kind == Step.LOCK and (is_loop or _awaits_the_end_of(following, chosen)):
                break  # the holder only waits for this chain, as in a backward pass on a GPU
            if step.kind == Step.TASK:  # it has no state of its own
                chosen = replace(chosen, frames=view.frames)
            elif view.location and view.thread.tid not in (0, start.thread.tid):
                chosen = view
        return replace(chosen, work=usual.work, counter=usual.counter)

    def leads_to_work(self, within_s: float) -> bool:
        """Whether a thread on the way runs, or the process at its end has woken in that time."""
        pid = self._evidence.reports[self._rank].process.pid
        ends = [t for s in self.steps[-1:] if s.holder.pid != pid for t in s.holder.threads]
        runs = any(thread.state == "R" for step in self.steps for thread in step.holder.threads)
        return runs or any(thread.still_s < within_s for thread in ends)

    def added_to(self, finding: Finding) -> Finding:
        """Adds the chain. Its advice replaces the usual, which only says where to look."""
        if not (self.steps and self._start) or (self._start.own_activity == "moving"):
            return finding
        advice = [] if finding.activity == "moving" else self._advice()
        return replace(finding, chain=list(self._links()), advice=advice or finding.advice)

    def _links(self) -> Iterator[Link]:
        view, command = self._start, list[str]()
        who, seen = _name(view) if view else "", set()
        for step in self.steps:
            pid = view.process.pid if view else 0
            seen.add((pid, view.thread.tid, view.location) if view else None)
            holder = self._holder(step, pid)
            wait = _WORDS[step.kind][0 if holder else 1]
            wait = wait.format(target=_target(step, view), holder=holder)
            yield Link(who, f"waiting for {wait}", view.location if view else None, pid, command)
            command = _command(step.holder) if step.holder.pid != pid else []
            view, who = self._view(step), holder
        if view and (view.process.pid, view.thread.tid, view.location) not in seen:
            state = doing(replace(view, is_child=False, is_main=True), view.own_activity)
            state = state if view.thread.tid else "suspended"
            yield Link(who, state, view.location, view.process.pid, command)
        elif (last := self.steps[-1]).HasField("exit_status"):
            yield Link(who, f"dead: {_ending(last.exit_status)}", None, last.holder.pid)

    def _advice(self) -> list[str]:
        last, start = self.steps[-1], self._start
        tids = [t.tid for step in self.steps for t in step.holder.threads if t.tid]
        if last.HasField("exit_status"):
            return [f"Find out why child {last.holder.pid} died, and give the wait a time-out."]
        if not last.HasField("holder"):
            return [_ADVICE[last.kind].format(target=last.target)] if last.kind in _ADVICE else []
        if start and last.kind == Step.PIPE and last.holder.pid == start.process.pid:
            return [_UNREAD_PIPE if last.holder.threads else _LONELY_PIPE]
        if start and last.holder.threads and len({start.thread.tid, *tids}) <= len(tids):
            return ["These waits form a cycle. Take locks in one order, and wait with none held."]
        if last.holder.stopped_by:
            return [f"Resume process {last.holder.pid}, then find out what stopped it."]
        if last.kind == Step.FILE_LOCK:
            return [f"Have the holder release {last.target}, or end it if it is left over."]
        view = self._view(last)
        if view and view.is_child:
            return [f"The wait ends at process {last.holder.pid}. Check why that does not go on."]
        return []

    def _view(self, step: Step) -> ThreadView | None:
        """Prefers the report's own copy of the thread, which has been sampled."""
        if not step.holder.threads:
            return None
        report, (thread, *_) = self._evidence.reports[self._rank], step.holder.threads
        known = (one for one in (report.process, *report.children) if one.pid == step.holder.pid)
        process = next(known, step.holder)
        thread = next((one for one in process.threads if 0 != one.tid == thread.tid), thread)
        is_elsewhere = process.pid != report.process.pid
        return ThreadView(process, thread, self._evidence.stack(thread.stack), is_elsewhere)

    def _holder(self, step: Step, waiter: int) -> str:
        holder, view = step.holder, self._view(step)
        if holder.pid == waiter:
            return _name(view, in_process=False) if view else "this same process"
        if not holder.pid:
            return ""
        if (rank := ranks_by_pid(self._evidence, self._rank).get(holder.pid)) is not None:
            return f"rank {rank}" if rank != self._rank else "the rank itself"
        return f"{'child' if holder.parent_pid == waiter else 'process'} {holder.pid}"


def steps_of(evidence: Evidence, rank: int, view: ThreadView | None) -> Sequence[Step]:
    chains = evidence.reports[rank].chains if view else []
    return next((one.steps for one in chains if view and one.tid == view.thread.tid), [])


def _awaits_the_end_of(step: Step | None, view: ThreadView) -> bool:
    if step is None or step.kind not in (Step.FUTURE, Step.THREAD):
        return False
    return any(thread.tid == view.thread.tid for thread in step.holder.threads)


def ranks_by_pid(evidence: Evidence, rank: int) -> dict[int, int]:
    """Those on the same host as this one."""
    here = evidence.hosts[evidence.host(rank)]
    return {evidence.reports[other].process.pid: other for other in here}


def _name(view: ThreadView, *, in_process: bool = True) -> str:
    thread = view.thread
    if not thread.tid:
        return f"task {thread.name}"
    if thread.tid != view.process.pid:
        return f"thread {thread.name or thread.tid}"
    return f"child {thread.tid}" if view.is_child and in_process else "the main thread"


def _target(step: Step, waiter: ThreadView | None) -> str:
    if step.kind == Step.SOCKET:
        return f"a connection to {step.target}" if step.target else "a socket"
    if step.kind not in (Step.LOCK, Step.SIGNAL):
        return step.target
    called = waiter.calls if waiter and " " not in step.target else ""
    libraries = [name for name in _LIBRARY.findall(called) if name not in ("queue", "asyncio")]
    return f"the {step.target}" + (f" in {libraries[-1]}" if libraries else "")


def _command(process: Process) -> list[str]:
    """Shortened only here, after redaction has seen all of it."""
    words = [program.rpartition("/")[2] for program in process.command[:1]] + process.command[1:]
    kept = [w if len(w) <= _MAX_WORD else w[: _MAX_WORD - 1] + "…" for w in words[:_MAX_WORDS] if w]
    return [*kept, "…"] if len(words) > _MAX_WORDS else kept


def _ending(status: int) -> str:
    return f"{signal_name(-status)} killed it" if status < 0 else f"it exited with status {status}"
