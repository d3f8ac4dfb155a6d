"""The reports of NCCL's RAS service, as text or JSON. Its ranks count within a communicator."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hvd_debug_proto.output_pb2 import LoggedFailure, Stall
from hvd_debug_proto.surroundings_pb2 import NcclCommunicator

from ..ranks import MAX_RANKS, named
from .journal import Journal
from .lines import Line, as_rank
from .messages import LogMatch, failure, message

_LAUNCHED = r"(?:launched up to operation (\d{1,18})|not launched any)"
_COUNT_OR_RANK = re.compile(
    rf"(\d{{1,7}}) ranks have {_LAUNCHED}|Rank (\d{{1,7}}) (?:has {_LAUNCHED}|--)"
)

dead_processes = failure(
    LoggedFailure.LOST,
    ["considered dead"],
    r"\d{1,7} job process(?:es are| is) considered dead",
    r"Process (?P<process>\d{1,9} on node [\w.:-]{1,80})",
    defaults={"process": "(not shown)"},
    more_lines=1,
    says="by NCCL's report, {opening}, such as process {process}",
    ranks=[],
)


@message(
    [") MISMATCH"], r"#(\d+-\d+) \([0-9a-f]{1,16}\) MISMATCH", more_lines=200, until=r"\n\s*\n|\n#"
)
def counts_differ(match: LogMatch) -> None:
    """Communicators are listed from the largest down, so `#0-0` is taken for the whole job."""
    parts = re.split(r"ranks have different (\w{1,40}) operation counts", match.text)
    sizes: dict[int, int] = {}
    counts: dict[int, int] = {}
    count = 0
    for found in _COUNT_OR_RANK.finditer("".join(parts[2:3])):  # of the first operation
        size, shared, rank, own = found.groups()
        if not found[0].endswith("--"):
            count = int(shared or own or 0)
            sizes[count] = int(size or 1)
        if (number := as_rank(rank)) is not None and match.opening[1] == "0-0":
            counts[number] = count
    _record(match.journal, match.line, "".join(parts[1:2]), sizes, counts)


class Member(NamedTuple):
    """One rank of one communicator."""

    communicator: str
    size: int
    rank: int  # within the communicator
    address: str
    pid: int
    launched: dict[str, int]


def members_in(report: Mapping[str, Any]) -> Iterator[Member]:
    """Raises LookupError, TypeError, ValueError or AttributeError if the report is malformed."""
    for index, communicator in enumerate(report["communicators"]):
        name = f"{communicator.get('hash', index)}:{communicator.get('secondary_hash')}"[:100]
        for one in communicator["ranks"]:
            # Protobuf checks the types and ranges.
            checked = NcclCommunicator(size=communicator["size"], launched=one["collective_counts"])
            launched = {kind[:40]: count for kind, count in checked.launched.items() if count}
            place = str(one.get("host", "")), int(one.get("pid", 0))
            yield Member(name, checked.size, int(one["rank"]), *place, launched)


def read_json(report: Mapping[str, Any], journal: Journal) -> None:
    line = Line("NCCL", 0)
    for communicator in report["communicators"]:
        for absent in communicator.get("missing_ranks", []):
            if absent["status"].get("considered_dead"):
                sentence = f"NCCL considers process {absent['pid']} on {absent['host']} dead"
                journal.fail(LoggedFailure.LOST, line, sentence, [])
    communicators: dict[str, list[Member]] = {}
    for member in sorted(members_in(report), key=lambda member: -member.size):
        if 0 <= member.rank < MAX_RANKS:
            communicators.setdefault(member.communicator, []).append(member)
    for index, members in enumerate(communicators.values()):
        for operation in sorted({kind for member in members for kind in member.launched}):
            counts = {member.rank: member.launched.get(operation, 0) for member in members}
            sizes = dict(Counter(counts.values()))
            _record(journal, line, operation, sizes, {} if index else counts)


def _record(
    journal: Journal, line: Line, operation: str, sizes: dict[int, int], counts: dict[int, int]
) -> None:
    """`sizes` tells how many ranks have each count, and `counts` the count of some ranks."""
    if len(sizes) < 2:
        return
    lowest, highest = min(sizes), max(sizes)
    behind = sorted(rank for rank, count in counts.items() if count == lowest)
    total = sum(sizes.values())
    who = named(behind) if behind else f"{sizes[lowest]} of {total} ranks"
    sentence = f"NCCL counts {lowest} {operation} launches on {who}, and {highest} on others"
    journal.libraries.add("nccl")
    journal.wait(
        Stall.NCCL_RAS,
        line,
        sentence,
        operations=[operation],
        missing_ranks=behind,
        arrived=total - sizes[lowest],
        expected=total,
    )
