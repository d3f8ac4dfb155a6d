"""The verdict: plain data between the diagnosis and the reports. docs/verdict.md describes it."""

from __future__ import annotations

from dataclasses import dataclass, field, is_dataclass
from typing import Any, Literal

SCHEMA = 1
EXIT_HUNG = 3  # the status of a command whose verdict is `hung`

Status = Literal["hung", "progressing", "failed", "unknown"]
Kind = Literal[
    "crashed",
    "stopped",
    "never_joined",
    "lagging",
    "deadlock",
    "mismatch",
    "diverged",
    "transport",
    "unreachable",
    "stuck",
]
Activity = Literal["blocked", "spinning", "moving"]
StragglerKind = Literal["rank", "stage", "turns"]
Confidence = Literal["certain", "likely", "possible"]


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    function: str
    source: str = ""


@dataclass(frozen=True)
class Difference:
    """A setting in which a finding's ranks differ from the rest. None means unset."""

    what: str  # "environment", "version", ...
    name: str
    value: str | None
    others_value: str | None
    others: list[int]


@dataclass(frozen=True)
class Value:
    """A variable that tells a finding's sides apart, or says where in its work a rank is."""

    expression: str  # "len(batches)"
    value: str
    ranks: list[int]  # those on which it was read
    location: Location  # of the statement that uses it
    others_value: str | None = None  # None if it was read on one side only
    others: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Operation:
    """One of the last operations of a side."""

    number: int | None  # in its group; None where the library does not count
    name: str
    arguments: dict[str, str]
    location: Location | None
    shared: bool = False  # every side made this one alike


@dataclass(frozen=True)
class Side:
    """Ranks that wait in the same way, within a divergence, mismatch or deadlock."""

    ranks: list[int]
    operations: list[str]
    location: Location | None = None
    arguments: dict[str, str] = field(default_factory=dict)  # such as shape, root or group
    waits_for: list[int] = field(default_factory=list)
    history: list[Operation] = field(default_factory=list)  # oldest first, ending in its wait
    caller: str = ""  # the library callback that made the call, such as "MetricAverageCallback"


@dataclass(frozen=True)
class Link:
    """A thread, task or process in a chain of waits. Each waits for the next."""

    who: str
    doing: str  # completes "WHO is ..."
    location: Location | None = None
    pid: int | None = None
    command: list[str] = field(default_factory=list)  # where the chain enters another process


@dataclass(frozen=True)
class Finding:
    """One root cause."""

    kind: Kind
    ranks: list[int]
    waiting_ranks: list[int]
    operations: list[str]
    confidence: Confidence
    summary: str
    activity: Activity | None = None
    location: Location | None = None
    evidence: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    doing: str = ""  # completes "Rank 2 is ..."
    clues: list[str] = field(default_factory=list)  # from native stacks, GPUs and connections
    differences: list[Difference] = field(default_factory=list)
    sides: list[Side] = field(default_factory=list)  # for a deadlock, in the cycle's order
    traceback: list[str] = field(default_factory=list)  # as a log holds it
    chain: list[Link] = field(default_factory=list)  # the wait of a rank, followed to its end
    cause: str = ""  # what made it happen, where the evidence shows that
    values: list[Value] = field(default_factory=list)  # the most telling first


@dataclass(frozen=True)
class Straggler:
    """Ranks that their peers keep waiting for, in a job that makes progress."""

    ranks: list[int]
    lost_fraction: float  # of the job's time
    location: Location | None  # where they spend the difference
    summary: str
    peers: list[int]  # the ranks that they were compared with
    seconds: float  # for how long
    last_fraction: float | None = None  # of recent steps; None where calls are not recorded
    differences: list[Difference] = field(default_factory=list)
    kind: StragglerKind = "rank"


@dataclass(frozen=True)
class Trend:
    """The job has slowed against its own past, or memory grows towards its limit."""

    kind: Literal["slowdown", "memory"]
    ranks: list[int]
    seconds: float  # since it began
    summary: str


@dataclass(frozen=True)
class StepTime:
    """Where the time of alike ranks goes, in shares that add up to 1."""

    ranks: list[int]
    input: float | None  # this and `checkpoint` are None, and part of `compute`, without samples
    compute: float
    communication: float
    waiting: float  # for the slowest
    checkpoint: float | None

    def parts(self) -> dict[str, float]:
        return {name: share for name, share in vars(self).items() if isinstance(share, float)}


@dataclass(frozen=True)
class Stall:
    """A warning or time-out in the job's output, with its repeats folded in."""

    missing_ranks: list[int]
    operations: list[str]
    count: int
    truncated: bool


@dataclass(frozen=True)
class Waiting:
    """One edge of the wait-for graph."""

    ranks: list[int]
    waits_for: list[int]
    operations: list[str]
    seconds: float


@dataclass(frozen=True)
class RankState:
    """Ranks that are in the same state, on the same operations and on the same line."""

    ranks: list[int]
    state: str  # a finding's kind, or waiting, working, unknown, stopped, ended or unseen
    operations: list[str]  # those that they wait on
    seconds: float | None  # the age of their oldest wait
    location: Location | None


@dataclass(frozen=True)
class Unseen:
    """Something that could not be observed."""

    ranks: list[int]
    what: str
    why: str
    remedy: str


@dataclass(frozen=True)
class Action:
    """What a scheduler should do."""

    kind: Literal["fix_code", "retry", "exclude_hosts", "wait", "investigate"]
    hosts: list[str]  # those to exclude
    why: str


@dataclass(frozen=True)
class Verdict:
    status: Status
    world_size: int | None
    summary: str  # the answer, in one sentence
    findings: list[Finding] = field(default_factory=list)
    stalls: list[Stall] = field(default_factory=list)
    hung_seconds: float | None = None
    waits: list[Waiting] = field(default_factory=list)
    unseen: list[Unseen] = field(default_factory=list)
    rank_states: list[RankState] = field(default_factory=list)  # empty for a log
    libraries: list[str] = field(default_factory=list)  # such as "horovod" and "nccl"
    stragglers: list[Straggler] = field(default_factory=list)
    trends: list[Trend] = field(default_factory=list)
    step_times: list[StepTime] = field(default_factory=list)
    action: Action | None = None  # the diagnosis always gives one

    def to_dict(self) -> dict[str, Any]:
        """The documented JSON form."""
        return {"schema": SCHEMA, **as_plain(self)}


def as_plain(value: Any) -> Any:
    """Like `dataclasses.asdict`, which takes seconds to copy the lists of ranks of a large job."""
    if isinstance(value, list):
        return (
            list(value)
            if value and isinstance(value[0], (int, str))
            else list(map(as_plain, value))
        )
    if is_dataclass(value):
        return {name: as_plain(each) for name, each in vars(value).items()}
    return dict(value) if isinstance(value, dict) else value
