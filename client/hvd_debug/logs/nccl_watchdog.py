"""PyTorch's NCCL watchdog: its time-outs, and each rank's count of work in each process group.

`[Rank N]` in these messages names a rank that waits, and counts within its process group.
"""

from __future__ import annotations

import re
from dataclasses import replace

from hvd_debug_proto.output_pb2 import LoggedWork, Stall

from .journal import Journal
from .lines import Line, as_rank
from .messages import LogMatch, message, record_stall, stall

# `[Rank 1]`; `[PG 0 Rank 1]` in 2.3; `[PG 0 (default_pg) Rank 1]` in 2.4; since then
# `[PG ID 0 PG GUID 0(default_pg) Rank 1]`, where only the GUID is the same on all members.
_PREFIX = re.compile(
    r"\[(?:PG (?:ID \d{1,9} PG GUID )?(?P<group>\w{1,64}) ?(?:\([^)]{0,80}\))? )?"
    r"Rank (?P<rank>\d{1,7})\]"
)
SIZE_CUES = ("Init COMPLETE", "orld size", "orld_size", "WORLD_SIZE")
_SIZE = re.compile(
    r"(?:nranks|(?:[Ww]orld[ _]size|WORLD_SIZE)(?<![\w-].{10})(?<!parallel .{10}))"
    r"[\"' :=]+(\d{1,7})\b"
)

watchdog_alert = stall(
    Stall.NCCL_WATCHDOG,
    ["collective timeout", "global timeout", "watchdog got stuck", "Heartbeat monitor"],
    r"(?P<told>(?:Received|Observed) (?:a dump signal due to a collective|a global) timeout"
    r"|ProcessGroupNCCL's watchdog got stuck for \d{1,9} seconds|Heartbeat monitor timed out)",
)
# A communicator's first rank never made its id. For a pair's, the key is such as `2:3`.
unique_id_timeout = stall(
    Stall.NCCL_SETUP,
    ["ncclUniqueId from"],
    r"\[(?P<own>\d{1,7})\] is setting up NCCL communicator and retrieving ncclUniqueId from \[0\]"
    r".{1,80}? by key '[^']{0,40}'.{1,80}?got error: .{0,40}?[Tt]imeout",
    r"^.{0,80}? from \[(?P<missing>0)\](?!.{1,80}? by key '\d+:\d+')",
    r"timeout after (?P<ms>\d{1,12})ms",
    defaults={"operation": "the set-up of a NCCL communicator"},
    says="{line}",
)
# What TORCH_NCCL_DESYNC_DEBUG adds to a time-out.
desync_report = stall(
    Stall.NCCL_WATCHDOG,
    ["Timeout at collective"],
    r"(?:\[(?P<own>\d{1,7})\] )?Timeout at collective: (?P<operation>\w{1,60})",
    r"(?P<sentence>\[(?P<missing>[\d, ]{1,30000})\] finished collective #\d+, but didn't join"
    r"(?: \w+ #\d+)?)",
    more_lines=12,
    until="Snapshot of ranks",
    says="{line}",
)


@message(
    ["operation timeout"],
    r"(?:Watchdog c|C)aught collective operation timeout",
    r"^(?P<sentence>.{1,400}?timing out)",
    r"OpType=(?P<operation>\w{1,60})[,)]",
    r"SeqNum=(?P<sequence>\d{1,18})\D",
    r"NumelIn=(?P<input>\d{1,18})\D(?: ?NumelOut=(?P<output>\d{1,18})\D)?",
    r"Timeout\(ms\)=(?P<ms>\d{1,12})\)",
    more_lines=2,
    until="timing out",
    says="{line}",
    is_alarm=True,
)
def watchdog_timeout(match: LogMatch) -> None:
    fields, journal = match.fields, match.journal
    if fields["operation"] and fields["sequence"] and (work := _work(match)):
        work.operation, work.sequence = fields["operation"], int(fields["sequence"])
        if fields["input"]:
            work.input_elements = int(fields["input"])
        fewer, more = sorted(int(fields[side] or 0) for side in ("input", "output"))
        if fewer and more % fewer == 0 and re.search("ALLGATHER|REDUCE_SCATTER", work.operation):
            work.group_size = as_rank(str(more // fewer)) or 0
        journal.work.add(work, journal.attempt)
    journal.libraries.update(("torch.distributed", "nccl"))
    record_stall(match, Stall.NCCL_WATCHDOG)


@message(
    ["ast enqueued"],
    r"(?:work(?: sequence id)?: (\d{1,18})(?:,| PG status:) l|\. L)ast enqueued (?:NCCL )?"
    r"work: (-?\d{1,20}), last completed (?:NCCL )?work: (-?\d{1,20})(?=\D|$)",
)
def work_counts(match: LogMatch) -> None:
    """Printed after a time-out, by the rank that timed out and by each rank that it notifies."""
    failed, *counts = match.opening.groups()
    may_be_half_a_number = match.unfinished and match.text == match.opening[0]
    if not may_be_half_a_number and (work := _work(match)):
        # Before the first operation a count is -1, which some releases print unsigned.
        work.enqueued, work.completed = (n if 0 <= n < 1 << 63 else 0 for n in map(int, counts))
        work.sequence = int(failed or 0)
        match.journal.work.add(work, match.journal.attempt)


@message(["terminated with"], r"watchdog thread terminated with exception: (?=\S)")
def watchdog_error(match: LogMatch) -> None:
    """The watchdog polls the GPU, so it is often the first to meet a CUDA or ECC error."""
    work, line = _work(match), match.line
    if work and work.group == "0" and line.rank is None:
        line = replace(line, rank=work.group_rank)
    match.journal.error(line, match.text[len(match.opening[0]) :])


def read_size(line: Line, journal: Journal) -> None:
    """The job's size, where it is printed. The largest communicator is the default group's."""
    if any(cue in line.text for cue in SIZE_CUES) and (found := _SIZE.search(line.text)):
        journal.world_size = max(journal.world_size, as_rank(found[1]) or 0)


def _work(match: LogMatch) -> LoggedWork | None:
    """A record for the rank and group in the last prefix before the message."""
    prefixes = list(_PREFIX.finditer(match.before))
    group_rank = as_rank(prefixes[-1]["rank"]) if prefixes else None
    if group_rank is None:
        return None
    return LoggedWork(rank=match.line.rank, group=prefixes[-1]["group"], group_rank=group_rank)
