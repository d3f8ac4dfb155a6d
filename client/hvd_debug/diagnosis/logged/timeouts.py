"""What a time-out says. It is printed by a rank that waits, and seldom names the late one."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from hvd_debug_proto.output_pb2 import Stall

from ...ranks import named, verb
from ...verdict import Finding
from .words import CHECK_INTERFACES, LOOK_LIVE, SAME_PATH, capital, some_of

_FIND_THE_SILENT = "Look for a rank that reports no time-out, and read its last output."
_STARTED = "Check that every rank was started, and read the output of any that stopped early."
_ADVICE = {
    Stall.HOROVOD_RENDEZVOUS: [
        _STARTED,
        "If ranks are only slow to reach hvd.init(), raise horovodrun's --gloo-timeout-seconds "
        "or --start-timeout.",
        CHECK_INTERFACES,
    ],
    Stall.TORCH_STORE: [
        _STARTED,
        "Check that all ranks have the same MASTER_ADDR, MASTER_PORT and WORLD_SIZE, "
        "and make the same new_group() calls.",
    ],
    Stall.GLOO: [
        _FIND_THE_SILENT,
        "If a rank is only slow, raise the time-out: horovodrun's --gloo-timeout-seconds, "
        "or init_process_group(timeout=...).",
    ],
    Stall.NCCL_WATCHDOG: [
        _FIND_THE_SILENT,
        "Set TORCH_NCCL_DESYNC_DEBUG=1 to have PyTorch name the late rank next time.",
    ],
    Stall.MONITORED_BARRIER: ["Read the output of the group's rank 0, which names the late ranks."],
}
_START_UP_BARRIERS = ("Connect", "WaitForAllTasks", "Init", "Register")


def explain_timeout(stall: Stall) -> Finding:
    late = list(stall.missing_ranks)
    finding = Finding(
        kind="never_joined" if _in_start_up(stall) else "lagging",
        ranks=late,
        waiting_ranks=sorted(set(stall.waiting_ranks) - set(late)),
        operations=list(stall.operations),
        confidence="likely" if late or _in_start_up(stall) else "possible",
        summary=_summary(stall),
        evidence=_evidence(stall),
        advice=[*_advice(stall), LOOK_LIVE],
    )
    if stall.expected and stall.arrived > stall.expected:
        return _overfull(stall, finding)
    if not late and (clash := _clashing_operations(stall)):
        return replace(
            finding,
            kind="diverged",
            summary=f"ranks timed out in {some_of(clash)} at the same point of their sequences",
            evidence=[*finding.evidence, "They may also belong to different process groups."],
            advice=[SAME_PATH, *finding.advice],
        )
    return finding


def _in_start_up(stall: Stall) -> bool:
    if stall.source == Stall.COORDINATION_BARRIER:
        return any(word in name for name in stall.operations for word in _START_UP_BARRIERS)
    return stall.source in (Stall.HOROVOD_RENDEZVOUS, Stall.TORCH_STORE)


def _summary(stall: Stall) -> str:
    late, absent = stall.missing_ranks, stall.expected - stall.arrived
    goal = some_of(stall.operations) if stall.operations else "start-up's rendezvous"
    if late:
        more = f" and {absent - len(late)} more" if absent > len(late) else ""
        return f"{named(late)}{more} did not reach {goal} in time"
    if absent > 0:
        return f"{absent} of {stall.expected} ranks did not reach {goal}"
    if _in_start_up(stall):
        return f"not every rank reached {goal}, and the output does not say which"
    if not stall.fatal:
        return f"{some_of(stall.operations)} is stuck, and the output does not name the cause"
    after = f" after {stall.seconds:g} s" if stall.seconds else ""
    return f"{some_of(stall.operations)} timed out{after}, and the output does not name the cause"


def _evidence(stall: Stall) -> list[str]:
    repeats = f" (and {stall.count - 1} more like it)" if stall.count > 1 else ""
    lines = [f'The output says "{stall.message}"{repeats}.']
    if waiting := sorted(set(stall.waiting_ranks) - set(stall.missing_ranks)):
        lines.append(f"{capital(named(waiting))} {verb(waiting, 'was', 'were')} waiting.")
    elif not stall.missing_ranks:
        lines.append("A rank that prints this is waiting; it is not the late one.")
    if stall.missing_ranks and stall.source != Stall.COORDINATION_BARRIER:
        lines.append("PyTorch counts ranks within the process group; the default one is assumed.")
    return lines


def _advice(stall: Stall) -> list[str]:
    if stall.missing_ranks:
        advice = [f"Read the last output of {named(stall.missing_ranks)}."]
        return [*advice, _STARTED if _in_start_up(stall) else SAME_PATH]
    return _ADVICE.get(stall.source, [_FIND_THE_SILENT])


def _overfull(stall: Stall, finding: Finding) -> Finding:
    """Older PyTorch waits for the count to equal the size, which it then never does."""
    return replace(
        finding,
        summary=f"{stall.arrived} ranks checked in at {some_of(stall.operations)}, "
        f"which waits for exactly {stall.expected}",
        advice=[
            "Ranks of another run, or restarted ones, use the same store. End what is left of "
            "earlier runs, and use a fresh MASTER_PORT or init file.",
            "Check that each process calls init_process_group() once.",
        ],
    )


def _clashing_operations(stall: Stall) -> list[str]:
    """Collectives of different types under one sequence number."""
    by_sequence: defaultdict[int, set[str]] = defaultdict(set)
    for expired in stall.expired:
        if expired.operation not in ("SEND", "RECV", "COALESCED"):
            by_sequence[expired.sequence].add(expired.operation)
    return next((sorted(types) for types in by_sequence.values() if len(types) > 1), [])
