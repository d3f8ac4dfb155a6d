"""The reports of NCCL's RAS service, as text or JSON. Its ranks count within a communicator."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from hvd_debug_proto.output_pb2 import LoggedFailure, Stall

from ..ranks import named
from .journal import Journal
from .lines import Line, as_rank
from .messages import LogMatch, message

_LAUNCHED = r"(?:launched up to operation (\d{1,18})|not launched any)"
_COUNT_OR_RANK = re.compile(
    rf"(\d{{1,7}}) ranks have {_LAUNCHED}|Rank (\d{{1,7}}) (?:has {_LAUNCHED}|--)"
)


@message(
    ") MISMATCH",
    opening=r"#(\d{1,9})-(\d{1,9}) \([0-9a-f]{1,16}\) MISMATCH",
    more_lines=200,
    until=r"\n\s*\n|\n#",
)
def counts_differ(match: LogMatch, journal: Journal) -> None:
    """Communicators are listed from the largest down, so `#0-0` is taken for the whole job."""
    parts = re.split(r"ranks have different (\w{1,40}) operation counts", match.text)
    for operation, listing in list(zip(parts[1::2], parts[2::2]))[:1]:
        sizes: dict[int, int] = {}
        counts: dict[int, int] = {}
        count = 0
        for found in _COUNT_OR_RANK.finditer(listing):
            size, shared, rank, own = found.groups()
            if not found[0].endswith("--"):
                count = int(shared or own or 0)
                sizes[count] = int(size or 1)
            if (number := as_rank(rank)) is not None:
                counts[number] = count
        is_whole_job = match.opening.groups() == ("0", "0")
        _record(journal, match.line, operation, sizes, counts if is_whole_job else {})


@message(
    "considered dead",
    opening=r"\d{1,7} job process(?:es are| is) considered dead",
    more_lines=1,
)
def dead_processes(match: LogMatch, journal: Journal) -> None:
    process = match.find(r"(Process \d{1,9} on node [\w.:-]{1,80})")
    sentence = match.opening[0] + (f", such as {process.lower()}" if process else "")
    journal.fail(LoggedFailure.LOST, match.line, f"by NCCL's report, {sentence}", [])


def read_json(report: Mapping[str, Any], journal: Journal) -> None:
    """Raises LookupError, TypeError or ValueError if the report is malformed."""
    line = Line("NCCL", 0)
    communicators = sorted(report["communicators"], key=lambda one: -one["size"])
    for communicator in communicators:
        for absent in communicator.get("missing_ranks", []):
            if absent["status"].get("considered_dead"):
                sentence = f"NCCL considers process {absent['pid']} on {absent['host']} dead"
                journal.fail(LoggedFailure.LOST, line, sentence, [])
        members = [one for one in communicator["ranks"] if as_rank(str(one["rank"])) is not None]
        for operation in members[0]["collective_counts"] if members else ():
            counts = {int(one["rank"]): int(one["collective_counts"][operation]) for one in members}
            sizes = dict(Counter(counts.values()))
            is_whole_job = communicator is communicators[0]
            _record(journal, line, operation, sizes, counts if is_whole_job else {})


def _record(
    journal: Journal, line: Line, operation: str, sizes: dict[int, int], counts: dict[int, int]
) -> None:
    """`sizes` tells how many ranks have each count, and `counts` the count of some ranks."""
    if len(sizes) < 2:
        return
    lowest, highest = min(sizes), max(sizes)
    # If most ranks are behind, it is likelier that the rest have run ahead or made an extra call.
    is_minority = sizes[lowest] < sum(sizes.values()) / 2
    behind = sorted(rank for rank, count in counts.items() if count == lowest and is_minority)
    who = named(behind) if behind else f"{sizes[lowest]} of {sum(sizes.values())} ranks"
    sentence = f"NCCL counts {lowest} {operation} launches on {who}, and {highest} on others"
    journal.libraries.add("nccl")
    journal.wait(Stall.NCCL_RAS, line, sentence, operations=[operation], missing_ranks=behind)
