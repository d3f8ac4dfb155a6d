"""A small model of MPI that runs programs until they stop, and reports them as the recorder does.

A program is a list of steps for each rank. Messages match in order by sender, receiver and tag.
"""

from collections import Counter
from dataclasses import dataclass, field

from hvd_debug_proto.parts import add_members, add_stack
from hvd_debug_proto.report_pb2 import COLLECTIVE, RECEIVE, SEND, Arguments, Call, SystemCall
from tests.builders import ASLEEP, Job, own

ANY = None
AGE_S = 60
ROOM = 6  # for requests in one wait; the rest are summarised by peer
LISTENER, HEARTBEAT = 71, 72  # thread ids


@dataclass(frozen=True)
class Collective:
    name: str
    group: str
    root: int = 0


@dataclass(frozen=True)
class Messages:
    """One blocking call, or a Waitall. Each message is (peer, tag)."""

    sends: tuple = ()
    receives: tuple = ()
    group: str = "world"
    buffered: bool = True  # otherwise a send completes only once its receive has begun
    polls: bool = False


@dataclass(frozen=True)
class Sleep:
    """It never ends."""

    line: int


@dataclass
class Rank:
    steps: list
    at: int = 0
    begun: bool = False
    collectives: dict = field(default_factory=dict)  # by group, those that it has begun
    sent: Counter = field(default_factory=Counter)  # by (group, peer)
    received: Counter = field(default_factory=Counter)
    matched: list = field(default_factory=list)  # for each receive of its step, the sender
    history: list = field(default_factory=list)

    @property
    def step(self):
        return self.steps[self.at]


class World:
    def __init__(self, programs, groups):
        self.ranks, self.groups = [Rank(steps) for steps in programs], groups
        self.in_flight = []  # (group, sender, receiver, tag)
        while any([self._advance(number) for number in range(len(self.ranks))]):  # noqa: C419
            pass

    def _advance(self, number):
        rank = self.ranks[number]
        step, has_moved = rank.step, not rank.begun
        if not rank.begun:
            self._begin(number, rank, step)
        if isinstance(step, Messages):
            has_moved |= self._match(number, rank, step)
        if not self._is_done(number, rank, step):
            return has_moved
        rank.history += self._calls(rank, step)
        rank.received.update((step.group, sender) for sender in rank.matched)
        rank.at, rank.begun, rank.matched = rank.at + 1, False, []
        return True

    def _begin(self, number, rank, step):
        rank.begun = True
        if isinstance(step, Collective):
            rank.collectives.setdefault(step.group, []).append(step)
        elif isinstance(step, Messages):
            rank.matched = [None] * len(step.receives)
            rank.sent.update((step.group, peer) for peer, _ in step.sends)
            self.in_flight += [(step.group, number, peer, tag) for peer, tag in step.sends]

    def _match(self, number, rank, step):
        before = len(self.in_flight)
        for index, (peer, tag) in enumerate(step.receives):
            fitting = (
                one
                for one in self.in_flight
                if (one[0], *one[2:]) == (step.group, number, tag) and peer in (ANY, one[1])
            )
            if rank.matched[index] is None and (message := next(fitting, None)):
                self.in_flight.remove(message)
                rank.matched[index] = message[1]
        return len(self.in_flight) < before

    def _is_done(self, number, rank, step):
        if isinstance(step, Collective):
            nth = len(rank.collectives[step.group]) - 1
            theirs = (
                self.ranks[r].collectives.get(step.group, []) for r in self.groups[step.group]
            )
            return all(begun[nth : nth + 1] == [step] for begun in theirs)
        if isinstance(step, Sleep) or None in rank.matched:
            return False
        mine = {(step.group, number, peer, tag) for peer, tag in step.sends}
        return step.buffered or not mine.intersection(self.in_flight)

    def _calls(self, rank, step):
        common = {"library": "mpi4py", "site": own(100 + rank.at), "thread": 0, "age_s": AGE_S}
        if isinstance(step, Sleep):
            return []
        common["group"] = step.group
        if isinstance(step, Collective):
            number, root = len(rank.collectives[step.group]), Arguments(root=step.root)
            return [Call(name=step.name, sequence=number, arguments=root, **common)]
        requests = [(RECEIVE, *one) for one in step.receives] + [(SEND, *o) for o in step.sends]
        omitted = Counter((kind, peer) for kind, peer, _ in requests[:-ROOM])
        return [
            *(
                Call(name="Request", kind=k, peer=p, tag=t, **common)
                for k, p, t in requests[-ROOM:]
            ),
            *(
                Call(name="Waitall", kind=k, peer=p, omitted=n, **common)
                for (k, p), n in omitted.items()
            ),
        ]

    def report(self):
        """A Job whose ranks have all been where they are for AGE_S."""
        job = Job(len(self.ranks), age_s=AGE_S)
        for number, (rank, report) in enumerate(zip(self.ranks, job.reports)):
            report.ClearField("horovod")
            report.progress.seen = report.recording.counts_messages = True
            for name, members in self.groups.items():
                if number in members:
                    self._add_group(job, number, name)
            report.recording.recent.extend(rank.history[-32:])
            step, place = rank.step, own(100 + rank.at)
            polls = isinstance(step, Messages) and step.polls
            for call in self._calls(rank, step):
                call.MergeFrom(Call(polled_s=0.01) if polls else Call(blocking=True))
                report.recording.open.append(call)
            place.polls = "Iprobe" if polls else ""
            if isinstance(step, Sleep):
                place = own(step.line, source="time.sleep(1000)")
                report.process.threads[0].burst.CopyFrom(ASLEEP)
                report.process.threads[0].system_call.CopyFrom(SystemCall(name="clock_nanosleep"))
            job.at([number], place)
        return job

    def _add_group(self, job, number, name):
        rank = self.ranks[number]
        job.reports[number].recording.groups.add(
            id=name,
            members=add_members(job.parts, self.groups[name]),
            own_rank=number,
            collectives=len(rank.collectives.get(name, [])),
            sent={peer: n for (group, peer), n in rank.sent.items() if group == name},
            received={peer: n for (group, peer), n in rank.received.items() if group == name},
        )


def add_thread(job, rank, tid, function, *frames):
    stack = add_stack(job.parts, [own(7, function), *frames])
    job.reports[rank].process.threads.add(tid=tid, name=function, stack=stack, state="S")
    return {"library": "mpi4py", "group": "control", "thread": tid, "site": own(7, function)}


def add_listeners(job):
    """Each rank has a thread that is parked in a receive from the next."""
    for rank, report in enumerate(job.reports):
        details = add_thread(job, rank, LISTENER, "listen")
        peer = (rank + 1) % len(job.reports)
        report.recording.open.add(
            name="recv", kind=RECEIVE, peer=peer, blocking=True, age_s=2 * AGE_S, **details
        )


def add_heartbeats(job, caught):
    """Each rank has a thread that has just completed an allreduce. `caught` is in the next."""
    for rank, report in enumerate(job.reports):
        details = {**add_thread(job, rank, HEARTBEAT, "beat"), "name": "allreduce"}
        report.recording.recent.add(kind=COLLECTIVE, sequence=90, age_s=0.4, **details)
        if rank == caught:
            report.recording.open.add(sequence=91, age_s=0.01, blocking=True, **details)
        group = next(group for group in report.recording.groups if group.id == "control")
        group.collectives, report.progress.idle_s = 90 + (rank == caught), 0.4


def add_stop_flags(job):
    """Each rank has posted a receive from rank 0, and has tested it between its steps."""
    for report in job.reports[1:]:
        details = {"library": "mpi4py", "group": "world", "thread": 0, "site": own(3), "tag": 999}
        report.recording.open.add(
            name="Irecv", kind=RECEIVE, peer=0, age_s=2 * AGE_S, polled_s=AGE_S, **details
        )
