"""Turns the contents of PyTorch's Flight Recorder into a `Recording`.

The contents come from a rank's memory or from a dump file; both give the same message.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .parts import add_members
from .report_pb2 import COLLECTIVE, RECEIVE, SEND, Call, Frame, Group, Parts, Recording

LIBRARY = "torch.distributed"
# In each group:
_RECENT_BATCHES = 32
_OPEN_BATCHES = 128
MAX_TENSORS = 8  # of one call

_DEFAULT_GROUP = "default_pg"
_MESSAGE = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")  # numbers within the group
_SAME_INPUT_ON_ALL = {"all_reduce", "broadcast", "reduce", "all_gather", "gather"}
_SAME_INPUT_ON_ALL |= {"_all_gather_base", "_reduce_scatter_base"}
_COALESCED = {
    "allreduce_coalesced",
    "all_gather_into_tensor_coalesced",
    "reduce_scatter_tensor_coalesced",
}
_DTYPES = {
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "ComplexHalf": "complex32",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


class Tensor(NamedTuple):
    dtype: str  # as PyTorch's C++ names it: "Float"
    shape: Sequence[int]


class Details(NamedTuple):
    group_name: str
    group_description: str
    name: str  # "nccl:all_reduce", "nccl:send 0->1"
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    site: Frame | None


class Entry(NamedTuple):
    group: int  # `pg_id`, which differs between the members of a group
    collective: int
    p2p: int
    is_p2p: bool
    age_s: float
    started: bool
    ended: bool
    completed: bool  # PyTorch saw its kernel finish. Gloo's entries never say so.
    details: Callable[[], Details]  # a function, since few entries are worth the cost of reading
    timed_out: bool = False  # PyTorch has given up on it, and its kernel runs on


class Status(NamedTuple):
    """A group's last numbers, or -1. Sends and receives disturb them, so they only show change."""

    enqueued: int = -1
    started: int = -1
    completed: int = -1


class Trace(NamedTuple):
    """One recorder. A process has one for each backend."""

    backend: str
    entries: Sequence[Entry]  # oldest first
    members: Mapping[str, Sequence[int]]  # by the group's name
    statuses: Mapping[int, Status]


# The entries that ran as one kernel; mostly just one. Only the last is ever marked as ended.
Batch = list[Entry]


def batches(entries: Sequence[Entry]) -> dict[int, list[Batch]]:
    """Each group's, oldest first. The entries of a batch have the same numbers."""
    groups: dict[int, list[Batch]] = {}
    newest = max((at for at, entry in enumerate(entries) if entry.completed), default=len(entries))
    for at, entry in enumerate(entries):
        # With TORCH_NCCL_ASYNC_ERROR_HANDLING=0, the watchdog also retires a call that times out.
        # Nothing updates it afterwards, so it counts as running only until a later one completes.
        if at > newest and entry.ended and entry.details().name.startswith("nccl:"):
            entry = entry._replace(ended=False, timed_out=True)
        known = groups.setdefault(entry.group, [])
        if known and (known[-1][-1].collective, known[-1][-1].p2p) == (entry.collective, entry.p2p):
            known[-1].append(entry)
        else:
            known.append([entry])
    return groups


def unfinished(group: Sequence[Batch], status: Status | None) -> list[Batch]:
    """The batches of one group that are still to complete."""
    waiting = [] if _is_untracked(status) else [one for one in group if not one[-1].ended]
    if not waiting or any(one[-1].timed_out for one in waiting):  # the count has passed these too
        return waiting
    # NCCL completes in order, so an open entry that the count has passed is stale. With messages
    # in the group, the count may be theirs.
    oldest = waiting[0][-1]
    is_passed = status is not None and oldest.collective < status.completed
    if status and is_passed and not group[-1][-1].p2p and "nccl" in oldest.details().name:
        return [one for one in waiting if one[-1].collective > status.completed]
    # From PyTorch 2.15, a collective that raised never ends. A later one that ran shows this.
    ran = next((one[-1] for one in reversed(group) if one[-1].ended and not one[0].is_p2p), None)
    if ran and ran.started:
        return [one for one in waiting if one[-1].collective > ran.collective or one[0].is_p2p]
    return waiting


def recording(traces: Iterable[Trace], world_size: int, parts: Parts) -> Recording:
    """`world_size` is 0 if unknown. The groups' members are added to `parts`."""
    groups: dict[str, tuple[Group, list[Call], list[Call]]] = {}
    for trace in traces:
        used, named = batches(trace.entries), set()
        for number in sorted(used):  # of two groups with one name, the later has replaced the other
            last = used[number][-1][-1].details()
            group, members = _group(trace, number, last, world_size, parts)
            calls = _fill(group, members, used[number], trace.statuses.get(number))
            groups[group.id] = (group, *calls)
            named.add(last.group_name)
        for name in sorted(trace.members.keys() - named - {""}):
            members = trace.members[name]
            group = Group(id=_id(trace.backend, name, members), backend=trace.backend)
            group.members = add_members(parts, members) if members else ""
            group.at_least = any(number not in used for number in trace.statuses)
            # Only the default group's `pg_id` is known once its entries have left the ring.
            status = trace.statuses.get(0) if name == "0" and 0 not in used else None
            if status and 0 <= status.enqueued == status.completed:
                group.completed = status.completed
            groups.setdefault(group.id, (group, [], []))
    return Recording(
        groups=[group for group, _, _ in groups.values()],
        open=_oldest_first(call for _, calls, _ in groups.values() for call in calls),
        recent=_oldest_first(call for _, _, calls in groups.values() for call in calls),
    )


def from_dump(
    dump: Mapping[str, Any],
    now_ns: int,
    site: Callable[[list[dict[str, Any]]], Frame | None] = lambda frames: None,
) -> Trace:
    """The trace in a dump, as pickle or JSON gives it. `site` picks from frames, innermost first.

    Nothing is checked: a malformed dump raises LookupError, TypeError or ValueError, here or in
    `recording`.
    """

    def entry(row: Mapping[str, Any]) -> Entry:
        def tensors(side: str) -> list[Tensor]:
            shapes = row[f"{side}_sizes"]
            return list(map(Tensor, row.get(f"{side}_dtypes", [""] * len(shapes)), shapes))

        def details() -> Details:
            name, title = row["process_group"]
            sides, frame = (tensors("input"), tensors("output")), site(row.get("frames", []))
            return Details(name, title, row["profiling_name"], *sides, frame)

        numbers = row["pg_id"], row["collective_seq_id"], row["p2p_seq_id"]
        age_s = max(now_ns - row["time_created_ns"], 0) / 1e9
        started, completed = row["state"] != "scheduled", row["state"] == "completed"
        ended = row["retired"] or completed
        return Entry(*numbers, row["is_p2p"], age_s, started, ended, completed, details)

    rows = dump.get("entries", [])
    return Trace(
        rows[0]["profiling_name"].partition(":")[0] if rows else "nccl",
        [entry(row) for row in rows],
        {name: json.loads(group["ranks"]) for name, group in dump.get("pg_config", {}).items()},
        {
            int(number): Status(*(int(status[f"last_{key}_collective"]) for key in Status._fields))
            for number, status in dump.get("pg_status", {}).items()
        },
    )


def _is_untracked(status: Status | None) -> bool:
    """True if no entry ever ends, as when TORCH_NCCL_BLOCKING_WAIT bypasses the watchdog."""
    return status is not None and status.enqueued < 0


def _id(backend: str, name: str, members: Sequence[int]) -> str:
    """A group's id. It has the first member, as `split_group` gives all its parts one name."""
    return f"{backend}:{name}" + (f"@{members[0]}" if members and members[0] else "")


def _group(
    trace: Trace, number: int, last: Details, world_size: int, parts: Parts
) -> tuple[Group, Sequence[int]]:
    backend = last.name.rpartition(":")[0] or trace.backend
    is_default = last.group_description == _DEFAULT_GROUP
    # Up to 2.14, Gloo notes the members before the group has a name, so they are lost.
    members = trace.members.get(last.group_name) or range(world_size if is_default else 0)
    group = Group(
        # After destroy_process_group(), the next default group has the same name.
        id=_id(backend, last.group_name, members) + ("+" if is_default and number else ""),
        members=add_members(parts, members) if members else "",
        backend=backend,
        description=last.group_description,
    )
    return group, members


def _fill(
    group: Group, members: Sequence[int], history: list[Batch], status: Status | None
) -> tuple[list[Call], list[Call]]:
    """Set the group's counts, and return its open calls and its recent ones."""
    waiting = unfinished(history, status)
    ended = [one for one in history if one[-1].ended or _is_untracked(status)]
    opened = [call for one in waiting[:_OPEN_BATCHES] for call in _calls(group, members, one)]
    recent = [call for one in ended[-_RECENT_BATCHES:] for call in _calls(group, members, one)]
    group.collectives = history[-1][-1].collective  # a message carries the last collective's number
    group.omitted = len(waiting[_OPEN_BATCHES:])
    if status and waiting and waiting[0] is history[0]:  # older ones may have left the ring
        group.omitted += max(history[0][0].collective - 1 - max(status.completed, 0), 0)
    collectives = [call for call in (*opened, *recent) if call.kind == COLLECTIVE]
    # The watchdog notes a kernel's start in the group's status, and in the entry only at its end.
    # A message's number may have raised that note. We then miss a GPU that is behind.
    for call in collectives:
        call.started |= status is not None and call.sequence <= status.started
    if started := [call.sequence for call in collectives if call.started]:
        group.started = max(started)
    if not _is_untracked(status):
        undone = [call.sequence for call in opened if call.kind == COLLECTIVE]
        group.completed = max(min(undone, default=group.collectives + 1) - 1, 0)
    return opened, recent


def _calls(group: Group, members: Sequence[int], batch: Batch) -> list[Call]:
    """One call for a collective, and one for each message of a batch."""
    entries = batch[:-1] if batch[0].is_p2p else []
    if not entries or _MESSAGE.search(batch[-1].details().name):  # or else it only closes the batch
        entries.append(batch[-1])
    return [_call(group, members, entry, batch[-1].started) for entry in entries]


def _call(group: Group, members: Sequence[int], entry: Entry, started: bool) -> Call:
    details = entry.details()
    call = Call(
        library=LIBRARY,
        name=details.name.rpartition(":")[2],
        group=group.id,
        sequence=entry.p2p if entry.is_p2p else entry.collective,
        age_s=round(entry.age_s, 6),
        site=details.site,
        started=started,
        inputs=map(_describe, details.inputs[:MAX_TENSORS]),
        outputs=map(_describe, details.outputs[:MAX_TENSORS]),
    )
    call.arguments.device = "cuda" if group.backend.startswith("nccl") else "cpu"
    if entry.is_p2p:
        call.kind = SEND if call.name.startswith("send") else RECEIVE
        if found := _MESSAGE.fullmatch(call.name):
            call.name = found[1]
            if int(found[2]) < len(members):
                call.peer = members[int(found[2])]
    elif call.name in _SAME_INPUT_ON_ALL and len(details.inputs) == 1:
        call.arguments.shape = str(list(details.inputs[0].shape))
        call.arguments.dtype = _dtype(details.inputs[0])
    elif call.name in _COALESCED and details.inputs:
        call.arguments.shape = str([sum(math.prod(tensor.shape) for tensor in details.inputs)])
    return call


def _dtype(tensor: Tensor) -> str:
    return _DTYPES.get(tensor.dtype, tensor.dtype.lower())


def _describe(tensor: Tensor) -> str:
    return f"{_dtype(tensor)}{list(tensor.shape)}"


def _oldest_first(calls: Iterable[Call]) -> list[Call]:
    return sorted(calls, key=lambda call: -call.age_s)
