"""mpi4py 3 and 4: start-up, and which methods are recorded.

Positions of arguments count `self`, or a class method's class, as 0.
"""

from __future__ import annotations

from . import ending, native, session
from .layout import COLLECTIVE, RECEIVE, SEND, STARTUP
from .mpi4py_calls import Calls
from .mpi4py_groups import LIBRARY, Groups, is_running
from .mpi4py_requests import Requests
from .startup import record_startup
from .wrapping import Call, ignore, replace, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The position of `root`, and the buffer whose size all must agree on.
COLLECTIVES = {
    "Bcast": (2, "buf"),
    "Reduce": (4, "sendbuf"),
    "Gather": (3, "sendbuf"),
    "Gatherv Scatter Scatterv": (3, ""),
    "Allreduce Allgather Alltoall Scan Exscan Reduce_scatter Reduce_scatter_block": (0, "sendbuf"),
    "Barrier Allgatherv Alltoallv Alltoallw Neighbor_allgather Neighbor_allgatherv": (0, ""),
    "Neighbor_alltoall Neighbor_alltoallv Neighbor_alltoallw": (0, ""),
}
MESSAGES = {"Send": SEND, "Bsend": SEND, "Ssend": SEND, "Rsend": SEND, "Recv": RECEIVE}
WAITS_AND_TESTS = "Test Waitall Waitany Waitsome Testall Testany Testsome"
# Collective over the parent, and return a new communicator.
DERIVATIONS = (
    "Dup Dup_with_info Clone Idup Idup_with_info Split Split_type Create Sub Merge"
    " Create_cart Create_graph Create_dist_graph Create_dist_graph_adjacent"
)
FILE_COLLECTIVES = (
    "Read_all Write_all Read_at_all Write_at_all Read_ordered Write_ordered"
    " Set_view Set_size Preallocate Sync Set_atomicity Seek_shared"
)
COMMUNICATORS = "Comm Intracomm Topocomm Cartcomm Intercomm"


def record_import(load: Any) -> Any:
    """Importing mpi4py.MPI calls MPI_Init, which waits for every rank."""

    def before(call: Call) -> None:
        ring = session.ring()
        if ring is not None:
            call.open(ring, STARTUP)

    return wrap(load, before, Call.forget, LIBRARY, "MPI_Init")


def attach(mpi: Any) -> None:
    running = is_running(mpi)
    ring = session.ring(mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size) if running else session.ring()
    if ring is None:
        return
    ring.set_started(LIBRARY, running)
    for name in ("Init", "Init_thread"):
        replace(mpi, name, record_startup, LIBRARY, name)
    # Record Finalize as an ending and not as a wait: finished ranks may sit in it for long, while
    # another saves the results.
    replace(mpi, "Finalize", wrap, lambda _: ending.leaving(None), ending.staying)
    replace(mpi.Comm, "Abort", wrap, _note_abort, ending.staying)
    # One recorder must count all calls, as mpi4py on one rank may answer compiled code on another.
    if not native.is_mpi_recorded():
        groups = Groups(mpi, ring)
        requests = Requests(groups)
        _wrap_frequent_calls(mpi, Calls(groups, requests), requests)
        _wrap_other_calls(mpi, groups, requests)


def _note_abort(call: Call) -> None:
    code = call.argument(1, "errorcode", 0)
    ending.leaving(code if isinstance(code, int) and code else 1)


def _wrap_frequent_calls(mpi: Any, calls: Calls, requests: Requests) -> None:
    """A name in lower case is the form that pickles, and one with an I returns a request."""
    for cls in (mpi.Comm, mpi.Intracomm, mpi.Topocomm):
        for names, (root_at, buffer) in COLLECTIVES.items():
            for name in names.split():
                replace(cls, name, calls.collective, root_at, buffer)
                replace(cls, "I" + name.lower(), calls.collective, root_at, buffer, True)
                # This form has no receive buffer, so its root may come one place sooner.
                replace(cls, name.lower(), calls.collective, root_at and max(2, root_at - 1), "")
    for spell in (str.capitalize, str.lower):
        for name, kind in MESSAGES.items():
            replace(mpi.Comm, spell(name), calls.message, kind, 2)
            replace(mpi.Comm, spell("I" + name), calls.message, kind, 2, True)
        for name in ("Probe", "Mprobe"):
            replace(mpi.Comm, spell(name), calls.message, RECEIVE, 1)
            replace(mpi.Comm, spell("I" + name), calls.poll)
        replace(mpi.Comm, spell("Sendrecv"), calls.exchange, 5)
        replace(mpi.Request, spell("Wait"), requests.waiting)
        for name in WAITS_AND_TESTS.split():
            replace(mpi.Request, spell(name), requests.completing)
    replace(mpi.Comm, "Sendrecv_replace", calls.exchange, 4)


def _wrap_other_calls(mpi: Any, groups: Groups, requests: Requests) -> None:
    def derived(call: Call) -> None:
        groups.add_child(call)
        if isinstance(call.result, tuple):  # Idup
            requests.post(call.result[1], call.slots.pop(), COLLECTIVE, call.group)

    persistent = " ".join(f"{name}_init" for names in COLLECTIVES for name in names.split())
    # The classes, their methods, and the steps before and after such a call.
    rows: list[tuple[str, str, Any, Any]] = [
        (COMMUNICATORS, DERIVATIONS, groups.collective(), derived),
        (COMMUNICATORS, "Create_group", groups.create_group, groups.created_group),
        ("Intracomm", "Create_intercomm", groups.unknown_peers, groups.created_intercomm),
        ("Intracomm", "Spawn Spawn_multiple Accept Connect", groups.unknown_peers, ignore),
        ("Comm", "Free free Disconnect", groups.release, ignore),
        ("Comm", "Isendrecv Isendrecv_replace", groups.uncounted, ignore),
        ("Message", "Probe probe", groups.unknown_peers, ignore),
        ("Request", "Cancel cancel", requests.cancel, ignore),
        ("Request", "Free free", requests.free, ignore),
        (COMMUNICATORS, persistent, ignore, requests.persistent(COLLECTIVE)),
        ("Comm", "Send_init Bsend_init Ssend_init Rsend_init", ignore, requests.persistent(SEND)),
        ("Comm", "Recv_init", ignore, requests.persistent(RECEIVE)),
        ("Prequest", "Start Startall", ignore, requests.started),
        ("Win", "Create Allocate Allocate_shared", groups.collective(4), derived),
        ("Win", "Create_dynamic", groups.collective(2), derived),
        ("Win", "Fence", groups.collective(), ignore),
        ("Win", "Start Complete Wait", groups.unknown_peers, ignore),
        ("Win", "Lock Unlock Flush Lock_all Unlock_all Flush_all", groups.lock, groups.locked),
        ("File", "Open", groups.collective(1), derived),
        ("File", FILE_COLLECTIVES, groups.collective(), ignore),
        ("Win File", "Free Close", groups.close, ignore),
    ]
    for classes, names, before, after in rows:
        for cls in classes.split():
            prefix = "" if cls in COMMUNICATORS.split() else f"{cls}."
            for name in names.split():
                replace(getattr(mpi, cls), name, wrap, before, after, LIBRARY, prefix + name)
