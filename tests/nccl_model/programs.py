"""Generates a correct program for each rank, plants one fault, and runs until nothing moves."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

FAULTS = ("laggard", "dead link", "hung GPU", "other collective", "other shape", "other order")
COLLECTIVES = ("all_reduce", "broadcast", "reduce_scatter", "all_gather")
# How a thread can wait for its GPU. Only the first shows on its line.
SYNCS = ("item", "item", "hidden", "polls", "logger")
LAGS = ("file", "sleep", "lock", "loop", "evaluation", "hook")


@dataclass(eq=False)
class Step:
    """A collective, a "send" or a "recv"; or on the CPU a "sync" or a "lag"."""

    name: str
    line: int
    group: str = ""
    peer: int | None = None
    shape: int = 8
    how: str = ""  # one of SYNCS or LAGS
    is_async: bool = False  # later work on other streams does not wait for it
    number: int = 0  # on its stream
    started: bool = False
    done: bool = False

    @property
    def stream(self):
        return self.group, self.peer


@dataclass
class Rank:
    steps: list[Step] = field(default_factory=list)
    enqueued: list[Step] = field(default_factory=list)
    at: int = 0

    @property
    def unfinished(self):
        return [step for step in self.enqueued if not step.done]


class Program:
    def __init__(self, rng, fault):
        size = rng.randint(3, 8)
        self.fault, self.guilty = fault, set()
        self.ranks = [Rank() for _ in range(size)]
        self.groups = {"world": list(range(size))}
        for number in range(rng.randrange(4)):
            self.groups[f"g{number}"] = sorted(rng.sample(range(size), rng.randint(2, size)))
        self._depth = rng.choice([4, 12, 100])  # of the launch queue
        self._eager = rng.random() < 0.5  # a send completes without its receiver
        self._never_ends, self._never_starts = [], []
        has_messages = rng.random() < 0.4
        for line in range(100, 100 + rng.randint(4, 30)):
            self._add(rng, line, has_messages)
        self._collective("world", "all_reduce", 198)
        if fault:
            self._plant(rng)
        for line in (199, 200):
            self._collective("world", "all_reduce", line)
            for rank in self.ranks:
                rank.steps.append(Step("sync", 300, how=rng.choice(SYNCS)))

    def _add(self, rng, line, has_messages):
        choice, everyone = rng.random(), range(len(self.ranks))
        if choice < 0.2:
            how = rng.choice(SYNCS)
            for rank in rng.choice([everyone, [0], rng.sample(everyone, 2)]):
                self.ranks[rank].steps.append(Step("sync", line, how=how))
        elif choice < 0.5 and has_messages:
            sender, receiver = rng.sample(everyone, 2)
            is_async = rng.random() < 0.4
            self.ranks[sender].steps.append(Step("send", line, "world", receiver))
            self.ranks[sender].steps[-1].is_async = is_async
            steps = self.ranks[receiver].steps
            at = len(steps)
            # An irecv may be posted early.
            while is_async and at and steps[at - 1].name in COLLECTIVES and rng.random() < 0.7:
                at -= 1
            steps.insert(at, Step("recv", line, "world", sender, is_async=is_async))
        else:
            group = rng.choice(sorted(self.groups))
            self._collective(group, rng.choice(COLLECTIVES), line, rng.random() < 0.25)

    def _collective(self, group, name, line, is_async=False):
        for rank in self.groups[group]:
            self.ranks[rank].steps.append(Step(name, line, group, is_async=is_async))

    def _plant(self, rng):
        culprit = rng.randrange(len(self.ranks))
        steps = self.ranks[culprit].steps
        # In a group of two, nothing tells which side is wrong.
        step = rng.choice(
            [s for s in steps if s.name in COLLECTIVES and len(self.groups[s.group]) > 2]
        )
        self.guilty = {culprit}
        if self.fault == "laggard":
            steps.insert(rng.randrange(len(steps)), Step("lag", 17, how=rng.choice(LAGS)))
        elif self.fault == "dead link":
            line = rng.choice([s.line for s in steps if s.group])
            self._never_ends = [s for r in self.ranks for s in r.steps if s.line == line]
            self._eager, self.guilty = False, set()
        elif self.fault == "hung GPU":
            rng.choice([self._never_ends, self._never_starts]).append(step)
        elif self.fault == "other collective":
            step.name, step.line = rng.choice([n for n in COLLECTIVES if n != step.name]), 50
        elif self.fault == "other shape":
            step.shape = 6
        else:  # the culprit swaps two collectives of overlapping groups
            self.groups["twin"] = self.groups["world"]
            self._collective("twin", "all_gather", 60)
            self._collective("world", "all_reduce", 61)
            steps[-2:] = steps[-1], steps[-2]

    def run(self, rounds=10**6):
        """Let every CPU and GPU go as far as it can, `rounds` times at most."""
        for _ in range(rounds):
            if not any(
                [*map(self._run_cpu, self.ranks), *map(self._run_gpu, self.groups["world"])]
            ):
                break
        return self

    def _run_cpu(self, rank):
        before = rank.at
        while rank.at < len(rank.steps):
            step, unfinished = rank.steps[rank.at], len(rank.unfinished)
            if step.name == "lag" or unfinished >= (1 if step.name == "sync" else self._depth):
                break
            if step.group:
                alike = [s for s in rank.enqueued if s.stream == step.stream]
                step.number = 1 + sum(step.peer is None or s.name == step.name for s in alike)
                rank.enqueued.append(step)
            rank.at += 1
        return rank.at != before

    def _run_gpu(self, rank):
        moved, earlier = False, []
        for step in self.ranks[rank].unfinished:
            is_free = all(one.is_async and one.stream != step.stream for one in earlier)
            if is_free and not step.started and step not in self._never_starts:
                step.started = moved = True
            if step.started and step not in self._never_ends and self._is_matched(rank, step):
                step.done = moved = True
            else:
                earlier.append(step)
        return moved

    def _is_matched(self, rank, step):
        if step.peer is None:
            wanted = dict.fromkeys(self.groups[step.group], step)
        elif step.name == "send" and self._eager:
            return True
        else:
            opposite = "send" if step.name == "recv" else "recv"
            wanted = {step.peer: replace(step, name=opposite, peer=rank)}
        return all(
            any(
                one.started and _signature(one) == _signature(half)
                for one in self.ranks[r].enqueued
            )
            for r, half in wanted.items()
        )


def _signature(step):
    return step.stream, step.number, step.name, step.shape
