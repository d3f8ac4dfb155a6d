"""torch.distributed: the rendezvous, groups, collectives and messages.

Functions such as `dist.all_reduce` stay as they are, because torch.compile and `P2POp` know them
by identity. We wrap what they all end in: the methods of `ProcessGroup`, and `Work.wait`.
"""

from __future__ import annotations

import weakref
from collections import Counter
from functools import partial
from time import monotonic

from .. import rendezvous
from . import layout, session
from .hide_frames import FILE, conceal
from .layout import NOTHING, RECEIVE, SEND
from .wrapping import Call, record_startup, wrap, wrap_method

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .ring import Group, Ring

LIBRARY = "torch.distributed"

# ProcessGroup's collectives, and the position of the tensors on whose shape all must agree.
COLLECTIVES = {
    "allreduce": 1,
    "broadcast": 1,
    "reduce": 1,
    "gather": 2,
    "scatter": 1,
    "_allgather_base": 2,
    "_reduce_scatter_base": 2,
    "all_gather_single": 2,
    "reduce_scatter_single": 2,
    "allgather": None,
    "reduce_scatter": None,
    "alltoall": None,
    "alltoall_base": None,
    "all_to_all_single": None,
    "allreduce_coalesced": None,
    "allgather_coalesced": None,
    "all_gather_single_coalesced": None,
    "reduce_scatter_single_coalesced": None,
    "barrier": None,
    "monitored_barrier": None,
}
ROOTED = ("broadcast", "reduce", "gather", "scatter")


def attach(c10d: Any) -> None:
    recorder = Recorder(c10d)
    initialize = record_startup(c10d.init_process_group, LIBRARY, "init_process_group", _numbers)
    c10d.init_process_group = wrap(initialize, _nothing, recorder.initialized)


def _numbers(call: Call) -> tuple[object, object]:
    rendezvous.note(call.argument(1, "init_method"))
    return call.argument(4, "rank"), call.argument(3, "world_size")


def _nothing(call: Call) -> None:
    pass


class Recorder:
    def __init__(self, c10d: Any) -> None:
        self.c10d = c10d
        self._wrapped = False
        self._groups: dict[str, Group] = {}  # by torch's own name for the group
        self._worlds: Counter[int] = Counter()  # how many of each size there have been
        self._works: dict[int, weakref.ref[Any]] = {}
        self._ring: Ring | None = None

    def initialized(self, call: Call) -> None:
        size = self.c10d.get_world_size()
        ring = session.ring(self.c10d.get_rank(), size) if size > 1 else session.ring()
        if ring is None:
            return
        ring.set_started(LIBRARY)
        # torch numbers its groups from 0 again in each world.
        for group in self._groups.values() if ring is self._ring else ():
            ring.drop_group(group)
        self._ring, self._groups = ring, {}
        self._worlds[size] += 1
        self.group_of(ring, self.c10d._get_default_group())
        if not self._wrapped:
            self._wrapped = True
            self._wrap_all()

    def ring(self) -> Ring | None:
        """None in a forked child, and while a new world is starting."""
        return (
            self._ring if self._ring is session.current() and self.c10d.is_initialized() else None
        )

    def _wrap_all(self) -> None:
        from . import torch_ddp

        c10d, group = self.c10d, self.c10d.ProcessGroup
        for name, tensors_at in COLLECTIVES.items():
            if name in vars(group):
                before = partial(self._collective, name, tensors_at)
                setattr(group, name, wrap_method(getattr(group, name), before, self._submitted))
        for name, kind in (("send", SEND), ("recv", RECEIVE), ("recv_anysource", RECEIVE)):
            before = partial(self._message, name, kind)
            setattr(group, name, wrap_method(getattr(group, name), before, self._submitted))
        c10d.Work.wait = wrap_method(c10d.Work.wait, self._wait)
        c10d.Work.is_completed = wrap_method(c10d.Work.is_completed, _nothing, self._polled)
        c10d._new_process_group_helper = wrap(c10d._new_process_group_helper, self._new_group)
        c10d._store_based_barrier = wrap(c10d._store_based_barrier, self._store_barrier)
        torch_ddp.attach(self)

    def group_of(self, ring: Ring, process_group: Any) -> Group:
        name = self.c10d._pg_names.get(process_group)
        if name in self._groups:
            return self._groups[name]
        numbering = self.c10d._pg_group_ranks.get(process_group)
        if name is None or not numbering:
            return ring.unknown_group
        return self._add_group(ring, name, sorted(numbering, key=numbering.get))

    def _add_group(self, ring: Ring, name: str, members: list[int]) -> Group:
        origin = LIBRARY, self._worlds[self.c10d.get_world_size()], str(name)
        group = self._groups[name] = ring.add_group(origin, members, self.c10d.get_rank())
        return group

    def _new_group(self, call: Call) -> None:
        """With Gloo the members connect to each other here: the group's first collective."""
        ring, members = self.ring(), call.argument(2, "global_ranks_in_group")
        if ring is not None and members and self.c10d.get_rank() in members:
            name = call.kwargs.get("group_name", call.argument(5, "group_name"))
            group = self._add_group(ring, name, [int(member) for member in members])
            call.open_collective(ring, LIBRARY, "new_group", group)

    def _store_barrier(self, call: Call) -> None:
        ring = self.ring()
        if ring is not None and call.caller.f_code.co_name != "init_process_group":
            count = call.argument(3, "rendezvous_count")
            whole = not isinstance(count, int) or count == self.c10d.get_world_size()
            group = self.group_of(ring, self.c10d._get_default_group() if whole else None)
            call.open_collective(ring, LIBRARY, "store_based_barrier", group)

    def _collective(self, method: str, tensors_at: int | None, call: Call) -> None:
        ring = self.ring()
        if ring is None:
            return
        name = self._public_name(call, method)
        if name is None:
            return
        root = getattr(call.args[-1], "rootRank", NOTHING) if method in ROOTED else NOTHING
        tensor = first_tensor(self.c10d.torch, call.args[tensors_at or 1 :])
        dtype = 0
        if tensor is not None:
            agreed = str(tensor.dtype)[len("torch.") :] if tensors_at else ""
            dtype = ring.dtype(agreed, tensor.device.type)
        group = self.group_of(ring, call.args[0])
        slot = call.open_collective(ring, LIBRARY, name, group, root, NOTHING, dtype)
        if tensor is not None and tensors_at:
            ring.label(slot, shape=str(list(tensor.shape)))

    def _message(self, method: str, kind: int, call: Call) -> None:
        ring = self.ring()
        if ring is None:
            return
        *_, peer, tag = (NOTHING, NOTHING, *call.args[2:4])
        if method != "recv_anysource" and len(call.args) < 4:
            peer = tag = NOTHING  # given by keyword, which torch itself never does
        if isinstance(peer, int):
            group = self.group_of(ring, call.args[0])
            counts = group.sent if kind == SEND else group.received
            counts[peer] += 1
            name = self._public_name(call, method) or method
            call.open(ring, LIBRARY, name, kind, group.id, counts[peer], peer, tag)

    def _public_name(self, call: Call, method: str) -> str | None:
        """The function of torch.distributed that the caller used, such as `all_gather_object`.

        None for the collectives with which a rank in `Join` answers the others' backward pass.
        """
        frame: Any = call.caller
        name, ours = method, vars(self.c10d)
        while frame is not None:
            function = frame.f_code.co_name
            if frame.f_globals is ours:
                name = name if function.startswith("_") else function
            elif function != "wrapper" and frame.f_code.co_filename != FILE:
                return None if function == "_match_unused_params_allreduce" else name
            frame = frame.f_back
        return name

    def _submitted(self, call: Call) -> None:
        work = call.result
        if call.slots and isinstance(work, self.c10d.Work):
            key = id(work)
            self._works[key] = weakref.ref(work, partial(self._dropped, key))
            call.post((LIBRARY, key))
        call.end()

    def _dropped(self, key: int, _: object) -> None:
        self._works.pop(key, None)
        ring = self._ring
        slot = ring and ring.posted.pop((LIBRARY, key), 0)
        if ring and slot:
            ring.forget(slot)

    def _wait(self, call: Call) -> None:
        ring = self.ring()
        if ring is None:
            return
        slot = ring.posted.pop((LIBRARY, id(call.args[0])), 0)
        if slot:
            ring.wait_on(slot)
            call.slots.append((ring, slot))
        elif id(call.args[0]) not in self._works:  # begun by native code
            call.open(ring, LIBRARY, "wait", layout.COLLECTIVE)

    def _polled(self, call: Call) -> None:
        ring, key = self.ring(), (LIBRARY, id(call.args[0]))
        if ring is not None and key in ring.posted:
            if call.result:
                ring.end(ring.posted.pop(key))
            else:
                ring.times[ring.posted[key] + layout.POLLED] = monotonic()


def first_tensor(torch: Any, arguments: tuple[Any, ...]) -> Any:
    """Plain tensors only: reading a subclass's attributes would run the job's own code."""
    value: Any = arguments
    while type(value) in (list, tuple) and value:
        value = value[0]
    plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_nested
    return value if plain else None


conceal(globals())
