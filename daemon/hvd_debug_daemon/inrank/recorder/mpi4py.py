"""mpi4py 3 and 4: start-up, the communicators, and which methods are recorded."""

from __future__ import annotations

from collections import Counter
from operator import attrgetter

from . import ending, layout, session
from .hide_frames import conceal, set_method
from .mpi4py_calls import LIBRARY, Calls
from .mpi4py_requests import Requests
from .wrapping import Call, record_startup, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .ring import Group, Ring

# A collective's buffer form, the position of `root`, and the buffer whose size all must agree on.
# Positions here count the communicator as 0.
COLLECTIVES: dict[str, tuple[int | None, str | None]] = {
    "Barrier": (None, None),
    "Bcast": (2, "buf"),
    "Reduce": (4, "sendbuf"),
    "Allreduce": (None, "sendbuf"),
    "Scan": (None, "sendbuf"),
    "Exscan": (None, "sendbuf"),
    "Reduce_scatter": (None, "sendbuf"),
    "Reduce_scatter_block": (None, "sendbuf"),
    "Gather": (3, "sendbuf"),
    "Allgather": (None, "sendbuf"),
    "Alltoall": (None, "sendbuf"),
    "Gatherv": (3, None),
    "Scatter": (3, None),
    "Scatterv": (3, None),
    "Allgatherv": (None, None),
    "Alltoallv": (None, None),
    "Alltoallw": (None, None),
    "Neighbor_allgather": (None, None),
    "Neighbor_allgatherv": (None, None),
    "Neighbor_alltoall": (None, None),
    "Neighbor_alltoallv": (None, None),
    "Neighbor_alltoallw": (None, None),
}
SENDS = ("Send", "Bsend", "Ssend", "Rsend")
# The positions of dest, sendtag, source and recvtag.
EXCHANGES = {"Sendrecv": (2, 3, 5, 6), "sendrecv": (2, 3, 5, 6), "Sendrecv_replace": (2, 3, 4, 5)}
# Collective over the parent, and return a new communicator.
COPIES = ("Dup", "Dup_with_info", "Clone", "Idup", "Idup_with_info")
DERIVATIONS = (
    *("Split", "Split_type", "Create", "Sub"),
    *("Create_cart", "Create_graph", "Create_dist_graph", "Create_dist_graph_adjacent"),
)
# These can block on ranks that we cannot name. Recorded, a rank in one does not look idle.
UNATTRIBUTED = {
    "Intracomm": ("Create_intercomm", "Spawn", "Spawn_multiple", "Accept", "Connect"),
    "Intercomm": ("Merge",),
    "Message": ("Probe", "probe"),
    "Win": ("Create", "Allocate", "Allocate_shared", "Fence", "Start", "Complete", "Wait", "Free"),
    "File": ("Open", "Close", "Read_all", "Write_all", "Read_at_all", "Write_at_all"),
}


def recorded_import(load: Callable[[Any], Any]) -> Any:
    def before(call: Call) -> None:
        ring = session.ring()
        if ring is not None:
            call.open(ring, LIBRARY, "MPI_Init", layout.STARTUP)

    return wrap(load, before, Call.forget)


def attach(mpi: Any) -> None:
    running = mpi.Is_initialized() and not mpi.Is_finalized()
    if running and mpi.COMM_WORLD.size > 1:
        ring = session.ring(mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size)
    else:
        ring = session.ring()
    if ring is None:
        return
    communicators = Communicators(mpi, ring)
    if running:
        ring.set_started(LIBRARY)
    for name in ("Init", "Init_thread"):
        setattr(mpi, name, record_startup(getattr(mpi, name), LIBRARY, name))
    # Not a wait: ranks that have finished may sit in MPI_Finalize while one saves the results.
    mpi.Finalize = wrap(mpi.Finalize, lambda _: ending.leaving(None), lambda _: ending.staying())
    _replace(mpi.Comm, "Abort", wrap, _note_abort, lambda _: ending.staying())
    _record_communication(mpi, Calls(mpi, ring, communicators, communicators.handle_of))
    _follow_communicators(mpi, communicators)


def _note_abort(call: Call) -> None:
    code = call.argument(1, "errorcode", 0)
    ending.leaving(code if isinstance(code, int) and code else 1)


def _record_communication(mpi: Any, calls: Calls) -> None:
    requests = Requests(mpi, calls)
    for cls in (mpi.Comm, mpi.Intracomm, mpi.Topocomm):
        for name, (root_at, buffer) in COLLECTIVES.items():
            pickled_root_at = root_at and max(2, root_at - 1)  # it has no receive buffer
            _replace(cls, name, calls.collective, root_at, buffer)
            _replace(cls, name.lower(), calls.collective, pickled_root_at, None)
            _replace(cls, "I" + name.lower(), calls.collective, root_at, buffer, True)
            _replace(cls, name + "_init", requests.persistent, layout.COLLECTIVE)
    for names, kind in ((SENDS, layout.SEND), (("Recv",), layout.RECEIVE)):
        for name in names:
            for form in (name, name.lower()):
                _replace(mpi.Comm, form, calls.message, kind, 2)
            for form in ("I" + name.lower(), "i" + name.lower()):
                _replace(mpi.Comm, form, calls.message, kind, 2, True)
            _replace(mpi.Comm, name + "_init", requests.persistent, kind)
    for name in ("Probe", "probe", "Mprobe", "mprobe"):
        _replace(mpi.Comm, name, calls.message, layout.RECEIVE, 1)
    for name, positions in EXCHANGES.items():
        _replace(mpi.Comm, name, calls.exchange, positions)
    for cls, name, make in requests.methods():
        _replace(cls, name, make)
    for owner, methods in UNATTRIBUTED.items():
        for name in methods:
            _replace(getattr(mpi, owner), name, calls.unattributed, f"{owner}.{name}")


def _follow_communicators(mpi: Any, communicators: Communicators) -> None:
    for cls in (mpi.Comm, mpi.Intracomm, mpi.Cartcomm):
        for name in (*COPIES, *DERIVATIONS):
            _replace(cls, name, communicators.derivation)
        _replace(cls, "Create_group", communicators.creation_by_group)
    for name in ("Free", "free", "Disconnect"):
        _replace(mpi.Comm, name, wrap, communicators.release)


def _replace(cls: type, name: str, make: Callable[..., Any], *details: Any) -> None:
    """Replace a method, if this version of mpi4py has it, by `make(method, *details)`."""
    method = vars(cls).get(name)
    if method is None:
        return
    if isinstance(method, classmethod):
        set_method(cls, name, classmethod(make(method.__func__, *details)))
    elif type(method).__name__ == "classmethod_descriptor":  # mpi4py 3; takes the class first
        set_method(cls, name, classmethod(make(method, *details)))
    else:
        set_method(cls, name, make(method, *details))


class Communicators(dict):  # type: ignore[type-arg]
    """Groups by MPI handle.

    A new communicator is named after its parent, the number of the collective that made it, and
    its members. All its members know these, so they agree on the name without talking.
    """

    def __init__(self, mpi: Any, ring: Ring) -> None:
        self.mpi = mpi
        self.ring = ring
        self.handle_of = attrgetter("handle") if hasattr(mpi.Comm, "handle") else mpi._handleof
        self._made_by_group: Counter[object] = Counter()

    def __missing__(self, handle: int) -> Group:
        mpi = self.mpi
        predefined = {self.handle_of(comm): comm for comm in (mpi.COMM_WORLD, mpi.COMM_SELF)}
        if handle not in predefined or not mpi.Is_initialized() or mpi.Is_finalized():
            return self.ring.unknown_group  # an intercommunicator, or one made by native code
        self.ring.set_started(LIBRARY)
        world = mpi.COMM_WORLD
        if predefined[handle] is world:
            return self._add(handle, "world", range(world.size))
        return self._add(handle, "self", [world.rank])

    def _add(self, handle: int, origin: object, members: Any) -> Group:
        self._drop(handle)
        group = self.ring.add_group((LIBRARY, origin), members, self.mpi.COMM_WORLD.rank)
        self[handle] = group
        return group

    def _drop(self, handle: int) -> None:
        if handle in self:
            self.ring.drop_group(self.pop(handle))

    def _group_called(self, call: Call) -> Group:
        if call.args and isinstance(call.args[0], self.mpi.Comm):
            return self[self.handle_of(call.args[0])]  # type: ignore[no-any-return]
        return self.ring.unknown_group

    def _world_ranks(self, group: Any) -> list[int]:
        world = self.mpi.Comm.Get_group(self.mpi.COMM_WORLD)
        ranks: list[int] = self.mpi.Group.Translate_ranks(group, list(range(group.size)), world)
        world.Free()
        return ranks

    def derivation(self, original: Any) -> Any:
        name = original.__name__

        def before(call: Call) -> None:
            call.open_collective(self.ring, LIBRARY, name, self._group_called(call))

        def after(call: Call) -> None:
            comm, request = call.result if isinstance(call.result, tuple) else (call.result, None)
            parent = call.group
            if comm and parent is not None and parent.id:
                origin = parent.id, parent.collectives
                members = parent.members if name in COPIES else self._members(comm)
                self._add(self.handle_of(comm), origin, members)
            if request is not None:
                call.post(self.handle_of(request))
            call.end()

        return wrap(original, before, after)

    def _members(self, comm: Any) -> list[int]:
        group = self.mpi.Comm.Get_group(comm)
        members = self._world_ranks(group)
        group.Free()
        return members

    def creation_by_group(self, original: Any) -> Any:
        """Only the new members call Create_group, so it is the new group's first collective."""

        def before(call: Call) -> None:
            parent, chosen = self._group_called(call), call.argument(1, "group")
            group = self.ring.unknown_group
            if parent.id and isinstance(chosen, self.mpi.Group) and chosen and chosen.rank >= 0:
                members = self._world_ranks(chosen)
                key = parent.id, hash(tuple(members))
                self._made_by_group[key] += 1
                origin = LIBRARY, parent.id, "group", self._made_by_group[key]
                group = self.ring.add_group(origin, members, self.mpi.COMM_WORLD.rank)
            call.open_collective(self.ring, LIBRARY, "Create_group", group)

        def after(call: Call) -> None:
            if call.result and call.group is not None:
                self._drop(self.handle_of(call.result))
                self[self.handle_of(call.result)] = call.group
            call.end()

        return wrap(original, before, after)

    def release(self, call: Call) -> None:
        mpi = self.mpi
        if self._group_called(call).id and call.args[0] not in (mpi.COMM_WORLD, mpi.COMM_SELF):
            self._drop(self.handle_of(call.args[0]))


conceal(globals())
