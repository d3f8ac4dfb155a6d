"""torch.distributed: its store, barriers, NCCL watchdog and checks of collectives.

`[Rank N]` in these messages names a rank that waits, and counts within its process group.
"""

from __future__ import annotations

import re
from dataclasses import replace

from hvd_debug_proto.output_pb2 import LoggedFailure, Stall

from .journal import Journal
from .lines import as_rank, ranks_in
from .messages import LogMatch, message


@message(
    "based barrier",
    opening=r"(?:Waiting in|(Timed out) initializing process group in) store based barrier",
    more_lines=2,
    until=r"timeout=[^)]{1,40}\)",
    alarm=True,
)
def store_barrier(passage: LogMatch, journal: Journal) -> None:
    key = passage.find(r"key: ([^\s(]{1,200}) ?\(")
    arrived = passage.find(r"(?:worker_count|num_workers_joined)=(\d{1,9})\D")
    expected = passage.find(r"world_size=(\d{1,9})\D")
    journal.wait(
        Stall.TORCH_STORE,
        replace(passage.line, rank=as_rank(passage.find(r"rank:? (\d{1,15}),"))),
        passage.find(r"^(.{1,400}?timeout=[^)]{1,40}\))") or passage.first_line,
        operations=[key] if key else [],
        fatal=bool(passage.opening[1]),
        arrived=int(arrived or 0),
        expected=int(expected) if expected and arrived else 0,
    )


@message("based barrier", opening=r"Completed store-based barrier for (?:key: ?(\S{1,200}))?")
def store_barrier_passed(passage: LogMatch, journal: Journal) -> None:
    key = passage.opening[1]
    for stall in journal.stalls[-8:]:
        ours = stall.source == Stall.TORCH_STORE and (not key or key in stall.operations)
        stall.passed |= ours and not stall.fatal


@message(
    "waiting for clients",
    opening=r"Timed out after (\d{1,9}) seconds waiting for clients\. "
    r"(\d{1,9})/(\d{1,9}) clients joined",
    alarm=True,
)
def clients_missing(passage: LogMatch, journal: Journal) -> None:
    seconds, arrived, expected = map(int, passage.opening.groups())
    journal.wait(
        Stall.TORCH_STORE,
        passage.line,
        passage.opening[0],
        fatal=True,
        seconds=seconds,
        arrived=arrived,
        expected=expected,
    )


@message(
    "timeout after",
    "Timeout waiting for key",
    "Socket Timeout",
    "RendezvousTimeout",
    "socket has timed out",
    opening=r"(?:wait|barrier) timeout after \d{1,12}ms, keys?: \S{0,200}"
    r"|Timeout waiting for key: \S{1,200}"
    r"|(?:Error: |error: )Socket Timeout|RendezvousTimeoutError(?=:|\s*$)"
    r"|The client socket has timed out after \w{1,20} while trying to connect to \([^)]{1,100}\)",
    alarm=True,
)
def store_timeout(passage: LogMatch, journal: Journal) -> None:
    sentence = re.sub(r"^[Ee]rror: ", "", passage.opening[0])
    journal.wait(Stall.TORCH_STORE, passage.line, sentence, fatal=True)


@message(
    "operation timeout",
    opening=r"(?:Watchdog c|C)aught collective operation timeout",
    more_lines=2,
    until=r"timing out",
    alarm=True,
)
def watchdog_timeout(passage: LogMatch, journal: Journal) -> None:
    operation = passage.find(r"OpType=(\w{1,60})[,)]")
    sequence = passage.find(r"SeqNum=(\d{1,18})\D")
    expired = []
    if operation and sequence:
        expired.append(Stall.Expired(operation=operation, sequence=int(sequence)))
    journal.wait(
        Stall.NCCL_WATCHDOG,
        passage.line,
        passage.find(r"^(.{1,400}?timing out)") or passage.first_line,
        operations=[operation] if operation else [],
        expired=expired,
        fatal=True,
        seconds=int(passage.find(r"Timeout\(ms\)=(\d{1,12})\)") or 0) / 1000,
    )


@message(
    "collective timeout",
    "global timeout",
    "watchdog got stuck",
    "Heartbeat monitor",
    opening=r"(?:Received|Observed) (?:a dump signal due to a collective|a global) timeout"
    r"|ProcessGroupNCCL's watchdog got stuck for \d{1,9} seconds|Heartbeat monitor timed out",
    alarm=True,
)
def watchdog_alert(passage: LogMatch, journal: Journal) -> None:
    """Every rank is told of a time-out, the late one too, so the printer need not be waiting."""
    anybody = replace(passage.line, rank=None)
    journal.wait(Stall.NCCL_WATCHDOG, anybody, passage.opening[0], fatal=True)


@message(
    "Timeout at collective",
    opening=r"(?:\[(\d{1,7})\] )?Timeout at collective: (\w{1,60})",
    more_lines=12,
    until=r"Snapshot of ranks",
)
def desync_report(passage: LogMatch, journal: Journal) -> None:
    """What TORCH_NCCL_DESYNC_DEBUG adds to a time-out."""
    late = passage.find(r"\[([\d, ]{1,30000})\] finished collective #\d+, but didn't join")
    in_subgroup = passage.opening[1] and passage.line.rank not in (None, int(passage.opening[1]))
    journal.wait(
        Stall.NCCL_WATCHDOG,
        passage.line,
        passage.find(r"(\[[\d, ]{1,30000}\] finished collective #\d+, but didn't join \w+ #\d+)")
        or passage.first_line,
        operations=[passage.opening[2]],
        missing_ranks=ranks_in(late) if late and not in_subgroup else [],
        fatal=True,
    )


@message(
    "monitoredBarrier",
    opening=r"Ranks? (\d[\d, ]{0,30000}) failed to pass monitoredBarrier in (\d{1,12}) ms",
    alarm=True,
)
def barrier_not_passed(passage: LogMatch, journal: Journal) -> None:
    """The group's rank 0 prints this. If that is another rank of the job, so are the numbers."""
    in_subgroup = passage.line.rank not in (None, 0)
    journal.wait(
        Stall.MONITORED_BARRIER,
        passage.line,
        passage.opening[0],
        operations=["monitoredBarrier"],
        missing_ranks=[] if in_subgroup else ranks_in(passage.opening[1]),
        fatal=True,
        seconds=int(passage.opening[2]) / 1000,
    )


@message(
    "monitoredBarrier",
    opening=r"Rank \d{1,7} (?:successfully reached monitoredBarrier, but received errors"
    r"|timed out in monitoredBarrier)",
    alarm=True,
)
def barrier_reached(passage: LogMatch, journal: Journal) -> None:
    journal.wait(
        Stall.MONITORED_BARRIER,
        passage.line,
        passage.opening[0],
        operations=["monitoredBarrier"],
        fatal=True,
    )


@message("mismatch between", opening=r"Detected mismatch between collectives on ranks")
def fingerprint_mismatch(passage: LogMatch, journal: Journal) -> None:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL compares two ranks, which does not show the odd one."""
    calls = re.findall(
        r"Rank (\d{1,7}) is running (?:inconsistent )?collective: CollectiveFingerPrint\("
        r"(?:SequenceNumber=\d{1,18},? ?)?OpType=(\w{1,60})(?:, TensorShape=(\[[\d, ]{0,80}\]))?",
        passage.text,
    )[:2]
    operations = list(dict.fromkeys(operation for _, operation, _ in calls))
    sides = [f"Rank {rank} runs {operation} {shape}".strip() for rank, operation, shape in calls]
    kind = LoggedFailure.DIVERGED if len(operations) > 1 else LoggedFailure.MISMATCHED
    sentence = ". ".join([passage.opening[0], *sides])
    journal.fail(kind, passage.line, sentence, operations=operations)
