"""The time-outs and errors of Horovod, torch.distributed, TensorFlow, JAX, vLLM and SGLang."""

from __future__ import annotations

import re
from itertools import dropwhile, takewhile

from hvd_debug_proto.output_pb2 import LoggedFailure, Stall

from .lines import ranks_in
from .messages import LogMatch, failure, message, record_stall, recovery, stall

# Horovod

shut_down = failure(LoggedFailure.NOTICED, ["has been shut down"], "Horovod has been shut down")
# Names no rank: the key is a rank within a Gloo context, which may be only one host's.
rendezvous_timeout = stall(
    Stall.HOROVOD_RENDEZVOUS,
    ["Wait timeout"],
    r"Wait timeout (?:after (?P<seconds>\d{1,9}) seconds )?for key\(s\):(?: ?[\w./-]{1,80})?",
)
start_timeout = stall(
    Stall.HOROVOD_RENDEZVOUS,
    ["Timed out waiting"],
    r"Timed out waiting for [\w -]{1,80}(?=\. Please check (?:connectivity|that you have))",
)


@message(
    ["Mismatched "],
    r"Mismatched [\w /]{1,50}: One rank",
    r"^(?P<sentence>.{1,400}?another rank.{1,200}?\.)(?!\w)",
    # TensorFlow adds the node: `[[{{node a}}]]`, `[[node a (defined at` or `[[Node: a = `.
    r"\[\[(?:\{\{)?[Nn]ode:? (?P<node>[^\s}\]]{1,1000})",
    more_lines=4,
    until=r"\[\[.{1,1000}?[ }\]]\W",
    says="{line}",
)
def mismatch(match: LogMatch) -> None:
    """The coordinator sends this to every rank, and does not say which of them differs."""
    fields = match.fields
    match.journal.libraries.add("horovod")
    match.journal.error(match.line, fields["sentence"], operations=fields["node"].split())


# torch.distributed

store_barrier = stall(
    Stall.TORCH_STORE,
    ["based barrier"],
    r"(?:(?P<warning>Waiting in)|Timed out initializing process group in) store based barrier",
    r"^(?P<sentence>.{1,400}?timeout=[^)]{1,40}\))",
    r"rank:? (?P<waiter>\d{1,15}),",
    r"key: (?P<operation>[^\s(]{1,200}) ?\(",
    r"world_size=(?P<expected>\d{1,9})\D",
    r"(?:worker_count|num_workers_joined)=(?P<arrived>\d{1,9})\D",
    more_lines=2,
    until=r"timeout=[^)]{1,40}\)",
    says="{line}",
)
store_barrier_passed = recovery(
    Stall.TORCH_STORE,
    ["based barrier"],
    r"Completed store-based barrier for (?:key: ?(?P<operation>\S{1,200}))?",
)
clients_missing = stall(
    Stall.TORCH_STORE,
    ["waiting for clients"],
    r"Timed out after (?P<seconds>\d{1,9}) seconds waiting for clients\. "
    r"(?P<arrived>\d{1,9})/(?P<expected>\d{1,9}) clients joined",
)
store_timeout = stall(
    Stall.TORCH_STORE,
    ["timeout after", "Timeout waiting for", "Socket Timeout", "RendezvousTime", "ket has timed"],
    r"(?:wait|barrier) timeout after \d{1,12}ms, keys?: \S{0,200}"
    r"|Timeout waiting for key: \S{1,200}"
    r"|[Ee]rror: (?P<sentence>Socket Timeout)|RendezvousTimeoutError(?=:|\s*$)"
    r"|The client socket has timed out after \w{1,20} while trying to connect to \([^)]{1,100}\)",
)
barrier_not_passed = stall(
    Stall.MONITORED_BARRIER,
    ["monitoredBarrier"],
    r"Ranks? (?P<missing>\d[\d, ]{0,30000}) failed to pass (?P<operation>monitoredBarrier) "
    r"in (?P<ms>\d{1,12}) ms",
)
barrier_reached = stall(
    Stall.MONITORED_BARRIER,
    ["monitoredBarrier"],
    r"Rank \d{1,7} (?:successfully reached|timed out in) (?P<operation>monitoredBarrier)",
    says="{line}",
)


@message(["mismatch between"], "Detected mismatch between collectives on ranks")
def fingerprint_mismatch(match: LogMatch) -> None:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL compares two ranks, which does not show the odd one."""
    calls = re.findall(
        r"Rank (\d{1,7}) is running (?:inconsistent )?collective: CollectiveFingerPrint\("
        r"(?:SequenceNumber=\d{1,18},? ?)?OpType=(\w{1,60})(?:, TensorShape=(\[[\d, ]{0,80}\]))?",
        match.text,
    )[:2]
    operations = list(dict.fromkeys(operation for _, operation, _ in calls))
    sides = [f"Rank {rank} runs {operation} {shape}".strip() for rank, operation, shape in calls]
    kind = LoggedFailure.DIVERGED if len(operations) > 1 else LoggedFailure.MISMATCHED
    match.fail(kind, ". ".join([match.opening[0], *sides]), operations=operations)


# The coordination service of TensorFlow and JAX, and XLA's own collectives

_TASK = r"/job:\w{1,60}/replica:\d{1,7}/task:\d{1,30}"
_NO_HEARTBEATS = "stopped sending heartbeats"
# What follows a list of tasks.
_LIST_END = r"Additional GRPC|RPC: |The tasks have|Check the task|\[type\.googleapis|Traceback"

service_failed = failure(
    LoggedFailure.NOTICED,
    ["detected fatal errors", "in error status"],
    r"JAX distributed service detected fatal errors"
    r"|Coordination service agent in error status: \w{1,40}",
)
# A task gave up on the service itself. Any other gRPC call times out in the same words.
call_timeout = stall(
    Stall.COORDINATION_BARRIER,
    ["DEADLINE_EXCEEDED"],
    "DEADLINE_EXCEEDED: Deadline Exceeded",
    r"CoordinationService/(?P<operation>RegisterTask|Barrier|WaitForAllTasks)",
    more_lines=2,
    until=r"CoordinationService/\w+\W",
    needs="operation",
    says="{opening} in {operation}",
)
rendezvous_unstuck = recovery(Stall.COLLECTIVE, ["is unstuck"], "[Tt]hread is unstuck")


@message(
    ["This thread has been"],
    r"This thread (?P<warning>has been waiting) for (?:`(?P<name>[^`;]{1,100})[^`]{0,600}` for )?"
    r"\d{1,9}(?: seconds|ms)",
    is_alarm=True,
)
def rendezvous_stuck(match: LogMatch) -> None:
    # The name goes on with the device that waits, which differs between the threads.
    name = re.split(" for rank| RendezvousKey", match.fields["name"] or "rendezvous")[0]
    match.fields["operation"] = f"XLA's {name}"
    record_stall(match, Stall.COLLECTIVE)


@message(
    ["Barrier timed out"],
    r"(?P<told>Barrier timed out)(?=\.)",
    more_lines=200,
    until=_LIST_END,
    is_alarm=True,
)
def barrier_timeout(match: LogMatch) -> None:
    fields, missing = match.fields, _listed_tasks(match, "out task names:")
    if name := re.search(r"(?:Barrier_id|Id): (\S{1,300}?)\.?(?:\s|$)", match.text):
        fields.update(operation=name[1], sentence=f"Barrier timed out: {name[1]}")
    if counts := re.search(r"reached the barrier: (\d{1,9})/(\d{1,9})\D", match.text):
        fields["arrived"], fields["expected"] = counts.groups()
    absent = int(fields["expected"] or 0) - int(fields["arrived"] or 0)
    is_cut = match.unfinished or len(missing) < absent
    record_stall(match, Stall.COORDINATION_BARRIER, missing_ranks=missing, truncated=is_cut)


@message(
    ["sending heartbeats"],
    r"tasks are unhealthy \(stopped sending heartbeats\)",
    more_lines=200,
    until=_LIST_END,
)
def unhealthy_tasks(match: LogMatch) -> None:
    match.fail(LoggedFailure.LOST, _NO_HEARTBEATS, ranks=_listed_tasks(match, "heartbeats):"))


@message(["heartbeat timeout"], rf"Task ({_TASK}|\d{{1,30}}) heartbeat timeout")
def heartbeat_timeout(match: LogMatch) -> None:
    match.fail(LoggedFailure.LOST, _NO_HEARTBEATS, ranks=_ranks([match.opening[1]]))


@message(
    ["set to ERROR"],
    # A task gets these statuses when it notices another's trouble.
    rf"({_TASK}) has been set to ERROR in coordination service: "
    r"(?!DEADLINE_EXCEEDED|UNAVAILABLE|ABORTED|CANCELLED|INTERNAL)(?=(\w.{0,1000}))",
)
def task_error(match: LogMatch) -> None:
    match.fail(LoggedFailure.RAISED, match.opening[2], ranks=_ranks([match.opening[1]]))


def _listed_tasks(match: LogMatch, heading: str) -> list[int]:
    listing = re.split(_LIST_END, match.text.partition(heading)[2], maxsplit=1)[0]
    if match.unfinished and match.text.endswith(listing):
        listing = listing.rstrip("0123456789")  # perhaps half of a number
    tasks = []
    for row in filter(None, map(str.strip, listing.split("\n"))):
        if re.fullmatch(r"\d{1,30}", row):  # as newer JAX lists them
            tasks.append(row)
            continue
        # The list ends at the first word after a name that is not another name.
        words = list(dropwhile(lambda word: not word.startswith("/job:"), row.split()))
        names = list(takewhile(re.compile(_TASK).fullmatch, words))
        whole = bool(words) and names == words
        if whole or (not tasks and row.startswith("/job:")):
            tasks += names
        if not whole:
            break
    return _ranks(tasks)


def _ranks(tasks: list[str]) -> list[int]:
    """None unless all are workers: other roles, such as `chief`, each count from 0 too."""
    are_workers = all(re.match(r"\d|/job:(?:jax_)?worker/", task) for task in tasks)
    return ranks_in(" ".join(task.rpartition(":")[2] for task in tasks)) if are_workers else []


# vLLM and SGLang. Their workers' numbers count within one engine or host, so no rank is named.

vllm_stall = stall(
    Stall.SERVING,
    ["broadcast block", "No available block"],
    r"(?P<warning>No available) (?:shared memory broadcast )?block found "
    r"in (?P<seconds>\d{1,9}) seconds?",
    defaults={"operation": "vLLM's broadcast to its workers"},
)
engine_timeout = stall(
    Stall.SERVING,
    ["RPC call to", "iteration timed out", "watchdog_timeout="],
    r"RPC call to (?P<operation>\w{1,60}) timed out|Engine iteration timed out"
    r"|[Ww]atchdog timeout \((?:self\.)?watchdog_timeout=(?P<seconds>\d{1,9})",
    r"(?P<warning>soft=True)",
    says="{line}",
    defaults={"operation": "a step of the engine"},
)
# vLLM also warns while its workers only compile.
engine_went_on = recovery(
    Stall.SERVING,
    ["generation throughput", "gen throughput", "startup complete", "init engine"],
    r"generation throughput: (?!0\.0 )|Application startup complete"
    r"|gen throughput \(token/s\): (?!0\.00)|init engine .{1,80}took",
)
