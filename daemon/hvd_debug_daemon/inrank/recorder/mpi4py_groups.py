"""Identifies mpi4py's communicators, windows and files, and follows their making and freeing.

A new one is named after its parent, the number of the collective that made it, and its members.
All its members know these, so they agree on the name without communicating.
"""

from __future__ import annotations

from .layout import COLLECTIVE, LOCK, MISCOUNTED_AT, NOTHING, TAG

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from .groups import Group
    from .ring import Ring
    from .wrapping import Call

LIBRARY = "mpi4py"


def is_running(mpi: Any) -> bool:
    """Whether COMM_WORLD may be used. A job that uses MPI's sessions never has one."""
    return bool(mpi.Is_initialized() and not mpi.Is_finalized())


class Groups(dict):  # type: ignore[type-arg]
    """The groups by MPI handle. The methods that take a `Call` are steps for `wrap`."""

    def __init__(self, mpi: Any, ring: Ring) -> None:
        self.mpi, self.ring, self.handle_of = mpi, ring, mpi._handleof
        self.unknown = ring.groups.unknown
        self._world = mpi.COMM_WORLD  # a job may assign another to that name
        self._predefined = self.handle_of(mpi.COMM_WORLD), self.handle_of(mpi.COMM_SELF)
        # A spawned world needs an id of its own. Ask now, as the job may disconnect later.
        self._is_spawned = is_running(mpi) and bool(mpi.Comm.Get_parent())
        self._made: dict[object, int] = {}  # counts, for those not made by a collective

    def __missing__(self, handle: int) -> Group:
        if handle not in self._predefined or not is_running(self.mpi):
            return self.unknown  # made by native code, or with another job's processes
        self.ring.set_started(LIBRARY)
        is_world = handle == self._predefined[0]
        members = range(self._world.size) if is_world else [self._world.rank]
        group = self[handle] = self._new((is_world, self._is_spawned), members)
        return group

    def of(self, subject: object) -> Group:
        has_one = isinstance(subject, (self.mpi.Comm, self.mpi.Win, self.mpi.File))
        return self[self.handle_of(subject)] if has_one else self.unknown

    def _new(self, origin: object, *members: Sequence[int]) -> Group:
        return self.ring.groups.add((LIBRARY, origin), members[0], self._world.rank, *members[1:])

    def _assign(self, subject: Any, group: Group) -> None:
        handle = self.handle_of(subject)
        if handle not in self._predefined:
            self.ring.groups.drop(self.pop(handle, self.unknown))
            if group.id:
                self[handle] = group

    def _world_ranks(self, group: Any) -> list[int]:
        world = self.mpi.Comm.Get_group(self._world)
        ranks: list[int] = self.mpi.Group.Translate_ranks(group, list(range(group.size)), world)
        world.Free()
        return ranks

    def _members(self, comm: Any) -> list[list[int]]:
        """The world ranks of its local group and, for an intercommunicator, of its remote one."""
        groups = [self.mpi.Comm.Get_group(comm)]
        if self.mpi.Comm.Is_inter(comm):
            groups.append(self.mpi.Intercomm(comm).Get_remote_group())
        members = [self._world_ranks(group) for group in groups]
        for group in groups:
            group.Free()
        return members

    def _next(self, origin: object, *members: Sequence[int]) -> Group:
        """A group that no collective of a parent makes is numbered among those that are alike."""
        key = origin, hash(frozenset(map(tuple, members)))
        self._made[key] = self._made.get(key, 0) + 1
        return self._new((origin, "alike", self._made[key]), *members)

    def collective(self, comm_at: int = 0) -> Callable[[Call], object]:
        """The step that records a collective on `self`, or on the argument `comm`."""
        name, default = ("comm", self.mpi.COMM_SELF) if comm_at else ("self", None)
        return lambda call: call.open_collective(self.of(call.argument(comm_at, name, default)))

    def add_child(self, call: Call) -> None:
        """Takes in the communicator, window or file that a collective has made."""
        parent, made = call.group, call.result
        child = made[0] if isinstance(made, tuple) else made
        if child and parent.id:
            # Only a communicator can have other members. That of Idup may not be used yet.
            members = self._members(made) if isinstance(made, self.mpi.Comm) else parent.members
            self._assign(child, self._new((parent.id, parent.collectives), *members))
        elif child:
            self._assign(child, self.unknown)

    def create_group(self, call: Call) -> None:
        """Only the new members call Create_group, so it is the new group's first collective."""
        parent, chosen = self.of(call.argument(0, "self")), call.argument(1, "group")
        group = self.unknown
        if parent.id and isinstance(chosen, self.mpi.Group) and chosen and chosen.rank >= 0:
            group = self._next(parent.id, self._world_ranks(chosen))
        call.open_collective(group)

    def created_group(self, call: Call) -> None:
        if call.result:
            self._assign(call.result, call.group)

    def created_intercomm(self, call: Call) -> None:
        """Its remote members are known only once it has been made."""
        if is_running(self.mpi):
            local, remote = self._members(call.result)
            if min(local + remote) >= 0:  # else MPI_UNDEFINED: a process of another job
                self._assign(call.result, self._next("inter", local, remote))

    def unknown_peers(self, call: Call) -> None:
        """A call that waits for ranks that we cannot name. A rank in it must not look idle."""
        call.open(self.ring, COLLECTIVE)

    def uncounted(self, _: Call) -> None:
        """A call whose messages we do not follow. The counts then prove nothing."""
        self.ring.words[MISCOUNTED_AT] = 1

    def release(self, call: Call) -> None:
        if self.of(call.argument(0, "self")).id:
            self._assign(call.argument(0, "self"), self.unknown)

    def close(self, call: Call) -> None:
        self.collective()(call)
        self.release(call)

    def _lock_key(self, call: Call) -> tuple[int, int, int]:
        target = NOTHING if call.name.endswith("_all") else call.argument(1, "rank")
        target = int(target) if hasattr(target, "__index__") else NOTHING
        return LOCK, self.of(call.argument(0, "self")).id, target

    def lock(self, call: Call) -> None:
        """A lock that is held stays posted. MPI may put off taking it until a flush or unlock."""
        key, exclusive = self._lock_key(call), self.mpi.LOCK_EXCLUSIVE
        held = self.ring.posted.get(key)
        is_exclusive = self.ring.words[held + TAG] if held else False
        if call.name == "Win.Lock":
            is_exclusive = call.argument(2, "lock_type", exclusive) == exclusive
        call.open(self.ring, LOCK, key[1], 0, key[2], int(is_exclusive))

    def locked(self, call: Call) -> None:
        if call.name.startswith("Win.Lock"):
            self.ring.post(self._lock_key(call), call.slots.pop())
        elif call.name.startswith("Win.Unlock"):
            self.ring.withdraw(self._lock_key(call))
