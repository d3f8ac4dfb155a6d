"""torch.distributed: the rendezvous, groups, collectives and messages.

Functions such as `dist.all_reduce` stay as they are, because torch.compile and `P2POp` know them
by identity. We wrap what they all end in: the methods of `ProcessGroup`, and `Work.wait`.
"""

from __future__ import annotations

import atexit
import sys
from _weakref import ref

from .. import flight_switch, rendezvous
from ..isolation import HIDDEN_FILE
from . import session
from .layout import COLLECTIVE, NOTHING, RECEIVE, SEND
from .startup import record_startup
from .torch_ddp import Ddp
from .torch_groups import LIBRARY, ProcessGroups
from .torch_threads import GroupThreads
from .wrapping import Call, ignore, replace, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# ProcessGroup's collectives, by the position of the tensors on whose shape all must agree, or 0.
COLLECTIVES = {
    1: "allreduce broadcast reduce scatter",
    2: "gather _allgather_base _reduce_scatter_base all_gather_single reduce_scatter_single",
    0: "allgather reduce_scatter alltoall alltoall_base all_to_all_single barrier monitored_barrier"
    " allreduce_coalesced allgather_coalesced all_gather_single_coalesced"
    " reduce_scatter_single_coalesced",
}
_TENSORS_AT = {name: at for at, names in COLLECTIVES.items() for name in names.split()}
ROOTED = ("broadcast", "reduce", "gather", "scatter")


def attach(c10d: Any) -> None:
    recorder, name = Recorder(c10d), "init_process_group"
    replace(c10d, name, record_startup, LIBRARY, name, _numbers)
    replace(c10d, name, wrap, recorder.threads.before_group, recorder.initialized)
    atexit.register(session.guarded, recorder.threads.wait_until_idle)


def _numbers(call: Call) -> tuple[object, object]:
    rendezvous.note(call.argument(1, "init_method"))
    flight_switch.switch_on(sys.modules["torch"].__version__)
    return call.argument(4, "rank"), call.argument(3, "world_size")


class _WorkReference(ref):  # type: ignore[type-arg]
    __slots__ = ("key",)
    key: int


class Recorder(ProcessGroups):
    def __init__(self, c10d: Any) -> None:
        super().__init__(c10d)
        self.threads = GroupThreads()
        self._works: dict[int, ref[Any]] = {}  # by id
        # A weak reference's callback swallows what a signal handler raises while it runs, so
        # ours is this list's `append`, which runs no Python code.
        self._dropped: list[_WorkReference] = []

    def initialized(self, call: Call) -> None:
        ring = session.ring(self.c10d.get_rank(), self.c10d.get_world_size())
        if ring is None:
            return
        self.threads.after_group(call)
        ring.set_started(LIBRARY)
        is_first = not self._worlds
        self.begin_world(ring)
        if is_first:
            self._wrap_all()

    def _wrap_all(self) -> None:
        c10d = self.c10d
        for name in _TENSORS_AT:
            self.hook(c10d.ProcessGroup, name, self._collective, self._submitted)
        for name in ("send", "recv", "recv_anysource"):
            self.hook(c10d.ProcessGroup, name, self._message, self._submitted)
        self.hook(c10d.Work, "wait", self._wait)
        self.hook(c10d.Work, "is_completed", ignore, self._polled)
        made = self.threads.after_group
        self.hook(c10d, "_new_process_group_helper", self._new_group, made, "new_group")
        self.hook(c10d, "_store_based_barrier", self._store_barrier, as_="store_based_barrier")
        Ddp(self).attach()

    def _new_group(self, call: Call) -> None:
        """With Gloo the members connect to each other here: the group's first collective."""
        self.threads.before_group(call)
        members = call.argument(2, "global_ranks_in_group")
        if members and self.c10d.get_rank() in members:
            name = call.kwargs.get("group_name", call.argument(5, "group_name"))
            call.open_collective(self.add(name, members))

    def _store_barrier(self, call: Call) -> None:
        if call.caller.f_code.co_name != "init_process_group":
            count = call.argument(3, "rendezvous_count")
            whole = not isinstance(count, int) or count == self.c10d.get_world_size()
            call.open_collective(self.group_of(self.c10d._get_default_group() if whole else None))

    def _collective(self, call: Call) -> None:
        tensors_at = _TENSORS_AT[call.name]
        root = getattr(call.args[-1], "rootRank", NOTHING) if call.name in ROOTED else NOTHING
        call.name = self._public_name(call)
        if not call.name:
            return
        dtype, device, shape = self.describe_first_tensor(call.args[tensors_at or 1 :])
        note = self.ring.dtype(dtype if tensors_at else "", device) if device else 0
        slot = call.open_collective(self.group_of(call.args[0]), root, NOTHING, note)
        if shape and tensors_at:
            self.ring.label(slot, shape=shape)

    def _message(self, call: Call) -> None:
        *_, peer, tag = (NOTHING, NOTHING, *call.args[2:4])
        if call.name != "recv_anysource" and len(call.args) < 4:
            peer = tag = NOTHING  # given by keyword, which torch itself never does
        if isinstance(peer, int):
            group = self.group_of(call.args[0])
            kind, counts = (SEND, group.sent) if call.name == "send" else (RECEIVE, group.received)
            call.name = self._public_name(call)
            call.open(self.ring, kind, group.id, counts.add(peer), peer, tag)

    def _public_name(self, call: Call) -> str:
        """The function of torch.distributed that the caller used, such as `all_gather_object`.

        Empty for the collectives with which a rank in `Join` answers the others' backward pass.
        """
        frame: Any = call.caller
        name, ours = call.name, vars(self.c10d)
        while frame is not None:
            function = frame.f_code.co_name
            if frame.f_globals is ours:
                name = name if function.startswith("_") else function
            elif function != "wrapper" and frame.f_code.co_filename != HIDDEN_FILE:
                return "" if function == "_match_unused_params_allreduce" else name
            frame = frame.f_back
        return name

    def _submitted(self, call: Call) -> None:
        work = call.result
        if call.slots and isinstance(work, self.c10d.Work):
            self._forget_dropped()
            reference = self._works[id(work)] = _WorkReference(work, self._dropped.append)
            reference.key = id(work)
            self.ring.post((LIBRARY, id(work)), call.slots.pop())

    def _forget_dropped(self) -> None:
        """Stop following the works that the job has let go of, before their ids are reused."""
        while self._dropped:
            key = self._dropped.pop().key
            self._works.pop(key, None)
            self.ring.withdraw((LIBRARY, key))

    def _wait(self, call: Call) -> None:
        self._forget_dropped()
        slot = self.ring.posted.pop((LIBRARY, id(call.args[0])), 0)
        if slot:
            self.ring.wait_on(slot)
            call.ring, call.slots = self.ring, [slot]
        elif id(call.args[0]) not in self._works:  # begun by native code
            call.open(self.ring, COLLECTIVE)

    def _polled(self, call: Call) -> None:
        ring, key = self.ring, (LIBRARY, id(call.args[0]))
        if key in ring.posted:
            if call.result:
                ring.end(ring.posted.pop(key))
            else:
                ring.polled(ring.posted[key], call.caller)
