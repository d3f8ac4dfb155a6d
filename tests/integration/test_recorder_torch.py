"""The recorder in real torch.distributed and Horovod programs that run to their end."""

import signal
import subprocess

import pytest

from hvd_debug_proto.report_pb2 import RECEIVE, SEND, STARTUP
from tests.harness import JOBS, TORCH_ENV, free_port
from tests.recorded import JOB_BIN, PYTHON, last, run, run_both

pytestmark = pytest.mark.skipif(not JOB_BIN.is_dir(), reason="needs `make test`'s Horovod")


def torch_ranks(ranks, python):
    """Without torchrun, which would import torch once more."""
    variables = f"WORLD_SIZE={ranks} MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()}"
    script = f'RANK=$PMI_RANK {variables} exec "$@"'
    return (JOB_BIN / "mpiexec", "-n", str(ranks), "sh", "-c", script, "sh", python)


ON_EACH_TORCH = pytest.mark.parametrize(
    "python",
    [
        pytest.param(JOB_BIN / "python", id="2.1", marks=pytest.mark.slow),
        pytest.param(TORCH_ENV / "bin" / "python", id="newest"),
    ],
)


TORCH = """
    import inspect, os, pickle, traceback, warnings
    import torch
    import torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
"""
TORCH_END = f"""
    import runpy
    runpy.run_path({str(JOBS / "gloo_exit.py")!r})["wait_for_gloo"]()
"""


@pytest.mark.slow
@ON_EACH_TORCH
def test_torch_distributed_looks_the_same(tmp_path, python):
    source = """
    def show(*values):
        os.write(1, f"{rank} {values!r}\\n".encode())
    show(inspect.signature(dist.init_process_group), type(dist.barrier(async_op=True)))
    show(pickle.loads(pickle.dumps(dist.init_process_group)) is dist.init_process_group)
    for mistake in (lambda: dist.broadcast(torch.ones(1), 9), lambda: dist.init_process_group()):
        try:
            mistake()
        except Exception as error:
            show(str(error), [place.name for place in traceback.extract_tb(error.__traceback__)])
    def step(x):
        dist.all_reduce(x)
        dist.broadcast(x, 0)
        return x + 1
    graphs = []
    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph.code) or graph)
    show(compiled(torch.ones(2)), graphs)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    with model.join():
        for _ in range(2 + rank):
            model(torch.ones(1, 2) * rank).sum().backward()
    show(model.module.bias.grad)
    dist.barrier()
    """
    plain = run(tmp_path, TORCH + source + TORCH_END, torch_ranks(2, python), recorded=False)
    job = run(tmp_path, TORCH + source + TORCH_END, torch_ranks(2, python))
    assert job.seen == plain.seen
    assert job.status == 0
    ranks = [one for one in job.recorded() if one.recording.groups]
    assert len({last(one, "barrier").sequence for one in ranks}) == 1


@pytest.mark.slow
@ON_EACH_TORCH
def test_torch_modes_compilers_and_warnings_do_not_see_the_recorder(tmp_path, python):
    source = """
    import sys
    class Loud(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            print(function.__name__)
            return function(*args, **(kwargs or {}))
    with Loud():
        dist.broadcast(torch.ones(2), 0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    with warnings.catch_warnings(record=True) as caught:
        model(torch.ones(1)).sum().backward(create_graph=True)
    if hasattr(torch.autograd, "_engine_run_backward"):
        print([one.filename for one in caught])
    def step(x):
        dist.all_reduce(x + 1)
        if x.sum() > 0:
            sys.exit(3)
    def start():
        dist.init_process_group()
    compiled = torch.compile(step, backend=lambda graph, _: print(graph.code) or graph)
    for attempt in (compiled, lambda _: torch.jit.script(step), lambda _: torch.jit.script(start)):
        try:
            attempt(torch.ones(2))
        except BaseException as error:
            print(type(error), str(error)[:60])
    """
    job = run_both(tmp_path, TORCH + source + TORCH_END, torch_ranks(1, python))
    assert job.status == 0 and "SystemExit'> 3" in job.stdout


@ON_EACH_TORCH
def test_torch_calls_are_named_as_the_user_wrote_them(tmp_path, python):
    source = """
    dist.new_group([0])
    pair = dist.new_group([1, 2])
    if rank:
        dist.broadcast(torch.ones(2, 3), src=2, group=pair)
        (dist.send if rank == 1 else dist.recv)(torch.ones(1), 3 - rank, pair, tag=4)
    dist.all_gather_object([None] * 3, rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    with model.no_sync():
        model(torch.ones(1, 2)).sum().backward()
    model(torch.ones(1, 2)).sum().backward()
    """
    job = run(tmp_path, TORCH + source + TORCH_END, torch_ranks(3, python))
    _, one, two = (found for found in job.recorded() if found.recording.groups)
    assert one.recording.started == ["torch.distributed"]
    assert last(one, "init_process_group").kind == STARTUP
    broadcast = last(one, "broadcast")
    assert broadcast.group == last(two, "broadcast").group
    assert job.members(one, broadcast) == [1, 2]
    assert (broadcast.arguments.shape, broadcast.arguments.root) == ("[2, 3]", 2)
    sent, received = last(one, "send"), last(two, "recv")
    assert (sent.kind, sent.peer, received.kind, received.peer) == (SEND, 2, RECEIVE, 1)
    assert job.members(one, last(one, "all_gather_object")) == [0, 1, 2]
    backward = [call for call in one.recording.recent if call.name == "DDP backward"]
    assert [call.site.line for call in backward] == [17]


@pytest.mark.slow
def test_a_late_gloo_thread_does_not_abort_the_rank_at_its_exit(tmp_path):
    slow = tmp_path / "slow.so"
    subprocess.run(["cc", "-shared", "-fPIC", JOBS / "slow_gloo_thread.c", "-o", slow], check=True)
    source = """
        import atexit, ctypes
        atexit.register(ctypes.PyDLL(None).usleep, 1_000_000)  # keeps the GIL until the shutdown
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1), async_op=True).wait()
    """
    command = ("/usr/bin/env", f"LD_PRELOAD={slow}", *PYTHON)
    plain, job = (run(tmp_path, source, command, recorded=on) for on in (False, True))
    # A plain run survives if its main thread is held up for as long as Gloo's is.
    assert plain.status in (-signal.SIGABRT, 0)
    assert (job.status, job.stderr) == (0, "")


def test_horovod_has_the_site_of_each_unfinished_async_call(tmp_path):
    source = """
        import os, pickle, torch
        import horovod.torch as hvd
        hvd.init()
        hvd.synchronize(hvd.allreduce_async(torch.ones(1), name="done"))
        hvd.broadcast_async_(torch.ones(1), 0, "weights")
        handle = pickle.loads(pickle.dumps(hvd.allgather_async))(torch.ones(1))
        print(handle, flush=True)
        os._exit(0)
    """
    job = run(tmp_path, source, PYTHON)
    (recorded,) = (found for found in job.recorded() if found.recording.open)
    assert [(call.name, call.site.line) for call in recorded.recording.open] == [
        ("broadcast.weights", 5),
        (f"allgather.noname.{job.stdout.strip()}", 6),
    ]
