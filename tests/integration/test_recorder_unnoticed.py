"""A real rank cannot tell that the recorder has wrapped its libraries."""

import textwrap

import pytest

from tests.harness import JOBS, ROOT, TORCH_ENV
from tests.recorded import JOB_BIN, PYTHON, last, run, run_both

pytestmark = pytest.mark.skipif(not JOB_BIN.is_dir(), reason="needs `make test`'s Horovod")

STRICT = ("-X", "dev", "-X", "warn_default_encoding", "-b")
WRAPPED = {
    "mpi4py": """
        import sys, threading
        from mpi4py import MPI
        owners = dict(sys=sys, threading=threading, Quitter=type(exit), MPI=MPI)
        owners.update({name: cls for name, cls in vars(MPI).items() if name in (
            "Comm", "Intracomm", "Topocomm", "Cartcomm", "Intercomm",
            "Request", "Prequest", "Message", "Win", "File",
        )}, world=MPI.COMM_WORLD)
    """,
    "torch": """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        DDP, c10d = torch.nn.parallel.DistributedDataParallel, dist.distributed_c10d
        DDP(torch.nn.Linear(1, 1))
        owners = dict(
            dist=dist, c10d=c10d, ProcessGroup=dist.ProcessGroup, world=dist.group.WORLD,
            Work=c10d.Work, Reducer=dist.Reducer, DDP=DDP, autograd=torch.autograd,
            graph=torch.autograd.graph, Engine=torch._C._ImperativeEngine,
        )
    """,
    "horovod": """
        import horovod.torch as hvd
        owners = dict(hvd=hvd)
    """,
    "jax": """
        import jax
        owners = dict(State=jax._src.distributed.State)
    """,
    "tensorflow": """
        from tensorflow.python.distribute import collective_all_reduce_strategy as module
        owners = dict(Extended=module.CollectiveAllReduceExtended)
    """,
}


@pytest.mark.parametrize(
    ("library", "env"),
    [
        ("mpi4py", "horovod"),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [
                *(("torch", "torch"), ("jax", "jax")),
                *(("torch", "horovod"), ("horovod", "horovod"), ("tensorflow", "horovod")),
            ]
        ),
    ],
)
def test_whatever_is_wrapped_looks_like_its_original(tmp_path, library, env):
    source = f"""{WRAPPED[library]}
        import runpy
        runpy.run_path({str(JOBS / "describe_callables.py")!r})["describe"](**owners)
        print("wrapped:", any(
            type(value).__module__.startswith("_hvd_debug")
            for owner in owners.values() for value in getattr(owner, "__dict__", {{}}).values()
        ))
    """
    command = (TORCH_ENV.parent / env / "bin" / "python", *STRICT)
    plain, job = (run(tmp_path, source, command, recorded=on) for on in (False, True))
    before, after = set(plain.stdout.splitlines()), set(job.stdout.splitlines())
    assert "wrapped: True" in after and "hvd" not in job.stderr.replace(str(ROOT), "")
    lost = {line for line in before - after if line.startswith("has") or line.endswith("True")}
    if library == "horovod":  # pickle finds these in the package, where they are replaced
        lost = {line for line in lost if " __module__: " not in line}
    assert not lost


# Further ways in which a rank could notice the recorder.
HABITS = {
    "communicates in __del__ at shutdown": """
        class Late:
            def __del__(self, world=world, write=os.write, Request=MPI.Request):
                world.Barrier(), Request.Waitall([]), write(1, b"%d" % world.allreduce(1))
        os.kept, sys.kept, kept = Late(), Late(), Late()
    """,
    "counts its descriptors": """
        world.Barrier()
        print(os.open("/dev/null", os.O_RDONLY), len(os.listdir("/proc/self/fd")))
    """,
    "mocks the standard library": """
        from unittest import mock
        names = "os.open os.write os.access os.getpid os.path.abspath json.dumps time.monotonic"
        mocks = [mock.patch(name).start() for name in names.split()]
        world.Dup().bcast(1)
        atexit.register(lambda: print([one.call_count for one in mocks]))
        sys.exit(1)
    """,
    "forbids writes with an audit hook": """
        def hook(event, arguments):
            if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
                raise PermissionError("a sandbox")
        sys.addaudithook(hook)
        world.Barrier()
        sys.exit(2)
    """,
    "runs out of stack": """
        def descend():
            world.Barrier(), descend()
        try:
            descend()
        except RecursionError:
            print(world.allreduce(1))
    """,
    "communicates in exit handlers": """
        for handler in (MPI.Finalize, world.Barrier, world.Iprobe, world.Dup().Free):
            atexit.register(handler)
    """,
    "expects its objects to be freed at once": """
        import gc, weakref
        gc.disable()
        class Mine(MPI.Intracomm):
            handle = property(print)
        for root in (0, 5):
            comm, data = Mine(world), numpy.ones(2, numpy.dtype("f", metadata={"of": Mine(world)}))
            code = compile("comm.Bcast(data, root)", "step.py", "exec")
            alive = [weakref.ref(one) for one in (comm, data, data.dtype.metadata["of"], code)]
            try:
                exec(code)
            except MPI.Exception:
                pass
            del comm, data, code
            print([one() for one in alive])
    """,
    "exits while it handles its own error": """
        class Mine(Exception):
            def __str__(self):
                return str(print("asked"))
        try:
            raise Mine
        except Mine:
            sys.exit(1)
    """,
    "is interrupted": "raise KeyboardInterrupt",
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_rank_fares_the_same_if_it(tmp_path, habit):
    start = "import atexit, os, sys, numpy\nfrom mpi4py import MPI\nworld = MPI.COMM_WORLD\n"
    job = run_both(tmp_path, start + textwrap.dedent(HABITS[habit]), (*PYTHON, *STRICT))
    assert list(job.folder.glob("ring-*"))
    assert job.stderr.count("Traceback") == (habit == "is interrupted")


@pytest.mark.parametrize("command", [PYTHON, (*PYTHON, "-m", "mpi4py")], ids=["plain", "-m"])
def test_mpi4py_looks_the_same(tmp_path, command):
    source = """
        import inspect, pickle, traceback
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        class Mine(MPI.Intracomm):
            def bcast(self, value):
                return super().bcast(value + 1)
        print(type(world) is MPI.Intracomm, type(world.Dup()), type(world.Create_cart([1])))
        print(type(world.isend(1, 0)) is MPI.Request, world.recv(), Mine(world).bcast(1))
        print(pickle.loads(pickle.dumps(world)) is world)
        print(type(MPI.__loader__), vars(MPI.__loader__))
        print(pickle.loads(pickle.dumps(MPI.Comm.Barrier)) is MPI.Comm.Barrier)
        for method in (world.Send, MPI.Comm.bcast, MPI.Request.Waitall, MPI.Finalize):
            print(inspect.signature(method), method.__name__, repr(method.__doc__))
        for mistake in (
            lambda: world.Bcast(), lambda: world.bcast(1, root="x"), lambda: world.send(1, [0]),
            lambda: MPI.Comm.Barrier(), lambda: MPI.Comm.Barrier(3), lambda: world.Split(None),
            lambda: MPI.Request.Waitall([1]), lambda: MPI.COMM_NULL.Barrier(),
            lambda: world.send(1, 0, tag=1 << 70), lambda: world.sendrecv(1, None),
        ):
            try:
                mistake()
            except Exception as error:
                places = traceback.extract_tb(error.__traceback__)
                print(type(error), [place.name for place in places], str(error)[:25])
        world.Barrier()
    """
    job = run_both(tmp_path, source, command)
    assert job.status == 0
    (recorded,) = job.recorded()
    assert not any(call.blocking for call in recorded.recording.open)
    # Dup, Create_cart, bcast and this: the refused calls have no number.
    assert last(recorded, "Barrier").sequence == 4


def test_what_a_signal_handler_raises_always_arrives(tmp_path):
    source = """
        import os, signal, numpy
        from mpi4py import MPI
        comm, data, fired = MPI.COMM_SELF, numpy.ones(4), []
        def handler(*_):
            fired.append(error)
            raise error("pre-empted")
        def step():
            comm.Allreduce(MPI.IN_PLACE, data)
            MPI.Request.Waitall([comm.Irecv(data), comm.Isend(data.copy(), 0)])
            comm.Iprobe(), comm.sendrecv(1, 0)
        signal.signal(signal.SIGALRM, handler)
        step()
        lost = 0
        for trial in range(100):  # each in a child, as the first one switches the recorder off
            error = (ValueError, TypeError, TimeoutError, KeyError, KeyboardInterrupt)[trial % 5]
            if not os.fork():
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.001 + trial * 7e-6)
                    while not fired:
                        step()
                except error:
                    os._exit(0)
                os._exit(1)
            lost += os.wait()[1] != 0
        print(lost)
    """
    assert run_both(tmp_path, source, PYTHON).stdout == "0\n"
