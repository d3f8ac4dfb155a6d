"""Finds ranks that a script has started itself, as Lightning, Ray and `mp.spawn` do.

No launcher numbered them before they started. The number comes from a variable that the process
has set since; or else it is inferred, from Lightning's variables or from the order of starting.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from hvd_debug_daemon.inrank.launchers import HOROVOD, TORCHRUN, number
from hvd_debug_daemon.probes import process
from hvd_debug_daemon.probes.errors import Unreadable
from hvd_debug_daemon.probes.flight_support import GLOO_THREAD, NCCL_THREAD

from . import sockets
from .candidates import Candidate, Unnumbered
from .jobs import RankProcess

_BY_LOCAL_RANK = "LOCAL_RANK and NODE_RANK"
_BY_ORDER = "the order in which their processes started"
_HOW_TO_NUMBER = "Have each one put RANK and WORLD_SIZE into os.environ"
_STACKS_TRIED = 2


def find(candidates: list[Candidate]) -> Iterator[RankProcess | Unnumbered]:
    by_local_rank: dict[object, list[Candidate]] = {}
    siblings: dict[tuple[int, bool], list[Candidate]] = {}
    pythons = {one.pid: one for one in candidates}
    numbered = {one.pid: rank for one in candidates if (rank := _by_rank_variable(one))}
    # A notebook may have set RANK for itself, and then forked children that each set their own.
    forked: dict[int, set[int]] = {}
    for pid, each in numbered.items():
        forked.setdefault(pythons[pid].stat.parent, set()).add(each.rank)
    starters = {p for p in numbered if len(forked.get(p, ())) == numbered[p].world_size}
    for one in candidates:
        parent, variables = pythons.get(one.stat.parent), one.environment
        if rank := numbered.get(one.pid):
            is_below_a_rank = one.stat.parent in numbered.keys() - starters
            if not (one.pid in starters or (is_below_a_rank and sockets.of(one.stat.parent))):
                yield rank
        elif {"LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"} <= variables.keys():
            by_local_rank.setdefault((one.uid, variables["MASTER_PORT"]), []).append(one)
        elif (is_fork := bool(parent and _may_be_fork(one, parent))) or is_spawned(one.command):
            siblings.setdefault((one.stat.parent, is_fork), []).append(one)
    for group in by_local_rank.values():
        yield from _by_local_rank(group)
    for (_, is_fork), group in siblings.items():
        yield from _by_order(group, is_fork)


def is_spawned(command: list[str]) -> bool:
    """True for a child that multiprocessing has started with the method `spawn`."""
    return command[-1] == "--multiprocessing-fork"


def _may_be_fork(one: Candidate, parent: Candidate) -> bool:
    """It has its parent's command, or only a title that it has given itself, as in vLLM."""
    return one.command == parent.command or len(one.command) == 1


def _is_one_of_several(rank: int, world_size: int) -> bool:
    return world_size > 1 and 0 <= rank < world_size


def _by_rank_variable(one: Candidate) -> RankProcess | None:
    for launcher in (HOROVOD, TORCHRUN) if one.frameworks else ():
        rank, size = (number(one.environment, name) for name in (launcher.rank, launcher.size))
        if rank is not None and size and _is_one_of_several(rank, size):
            return one.as_rank(*(one.numbers or (rank, size)))
    return None


def _by_local_rank(group: list[Candidate]) -> Iterator[RankProcess]:
    """Number Lightning's ranks. Its script is local rank 0, and starts itself for each other."""
    oldest: dict[int, Candidate] = {}
    for one in group:  # a rank's workers have its variables too
        if (local_rank := number(one.environment, "LOCAL_RANK")) is not None:
            oldest.setdefault(local_rank, one)
    if not any(one.frameworks for one in oldest.values()):
        return
    for local_rank, one in oldest.items():
        node, size = (number(one.environment, name) or 0 for name in ("NODE_RANK", "WORLD_SIZE"))
        rank = node * (max(oldest) + 1) + local_rank
        if one.numbers:
            yield one.as_rank(*one.numbers)
        elif _is_one_of_several(rank, size):
            yield one.as_rank(rank, size, _BY_LOCAL_RANK)


def _by_order(siblings: list[Candidate], is_fork: bool) -> Iterator[RankProcess | Unnumbered]:
    """Number the children of one process by age, since `mp.spawn` starts them in rank order."""
    if not any(one.frameworks for one in siblings):
        return
    inherited = sockets.of(siblings[0].stat.parent)
    own = {one.pid: sockets.of(one.pid) - inherited for one in siblings}
    every = {socket for found in own.values() for socket in found}
    joined = [
        one for one in siblings if one.numbers or any(s.other_end in every for s in own[one.pid])
    ]
    # During start-up, those that have not connected yet are ranks too. Later they are helpers.
    is_starting = not any(map(_has_process_group, joined))
    if is_fork:  # most forks are workers, so one of these must be seen to start a job
        is_starting = is_starting and any(map(_is_in_start_up, joined[:_STACKS_TRIED]))
    ranks = siblings if is_starting else joined
    if not ranks or not (joined or any(map(_is_in_start_up, ranks[:_STACKS_TRIED]))):
        return
    # Siblings whose sidecars know their numbers must agree on the first number and the size.
    known = {(one.numbers[0] - i, one.numbers[1]) for i, one in enumerate(ranks) if one.numbers}
    if not known and not _has_other_hosts(own):
        known = {(0, len(ranks))}
    unnumbered = [(index, one) for index, one in enumerate(ranks) if not one.numbers]
    if len(known) != 1:
        yield Unnumbered([one.pid for _, one in unnumbered], _HOW_TO_NUMBER)
        return
    first, size = known.pop()
    for index, one in unnumbered:
        if _is_one_of_several(first + index, size):
            yield one.as_rank(first + index, size, _BY_ORDER)


def _has_other_hosts(own: dict[int, set[sockets.Socket]]) -> bool:
    """Whether the job may have ranks elsewhere, which would make the order here meaningless.

    Rank 0 runs the job's store and connects to it like the others. If it is here, every other
    host would have called it, so a connection that goes out, as to a metrics service, is no sign.
    """
    every = {socket for found in own.values() for socket in found}
    remote = {socket.port for socket in every if not socket.is_local}
    has_store = any(socket.other_end in found for found in own.values() for socket in found)
    listening = {socket.port for socket in every if not socket.peer_port}
    return bool(remote & listening if has_store else remote)


def _has_process_group(one: Candidate) -> bool:
    with suppress(OSError):
        return not process.thread_names(one.pid).isdisjoint([GLOO_THREAD, NCCL_THREAD])
    return False


def _is_in_start_up(one: Candidate) -> bool:
    """Whether it is in `init_process_group`. No socket shows that until rank 0 opens its store."""
    from hvd_debug_daemon.probes import threads  # rarely needed

    with suppress(OSError, Unreadable):
        stacks = (thread.frames for thread in threads.from_python(one.pid))
        return any(frame.function == "init_process_group" for stack in stacks for frame in stack)
    return False
