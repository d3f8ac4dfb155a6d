"""Phrases that the rules for a job's output share."""

from __future__ import annotations

from collections.abc import Sequence

LOOK_LIVE = (
    "Start the job with `hvd-debug run`, or call `hvd-debug snapshot` while it hangs, "
    "to see each rank's line."
)
SAME_PATH = "Make every rank call the same collectives in the same order, on every path."
CHECK_INTERFACES = (
    "Name the interface that joins the hosts, and leave out docker0 and lo: horovodrun "
    "--network-interface, NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME or `--mca btl_tcp_if_include`."
)


def some_of(operations: Sequence[str]) -> str:
    """`a`, `a and b`, or `a and 5 more`."""
    if len(operations) > 2:
        return f"{operations[0]} and {len(operations) - 1} more"
    return " and ".join(operations) or "an operation"


def times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


def capital(sentence: str) -> str:
    return sentence[:1].upper() + sentence[1:]
