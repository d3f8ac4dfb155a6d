"""Which call a rank is in, and whether it progresses, from successive stacks."""

import os
from dataclasses import replace

import pytest

from hvd_debug_daemon.collect.stack_history import StackHistory
from hvd_debug_daemon.frameworks import mpi4py, torch_distributed
from hvd_debug_daemon.probes.process import Usage
from hvd_debug_daemon.probes.python_code import RawFrame
from hvd_debug_daemon.probes.source import own_flags
from hvd_debug_daemon.probes.threads import Sample
from hvd_debug_proto.report_pb2 import Frame, RankReport, StackCall, SystemCall
from tests.builders import SITE, own

PYTHON = "/usr/lib/python3.11"
GPU = ["/dev/nvidia0"]


def thread(source, *below, tid=1, asleep_in="", inner="", wakeups=0):
    """`below` are the `file:function` of library frames. Without `source` none is the user's."""
    library = [Frame(file=f.partition(":")[0], function=f.partition(":")[2]) for f in below]
    return Sample(
        tid,
        Usage("S" if asleep_in else "R", 0, wakeups),
        SystemCall(name=asleep_in) if asleep_in else None,
        frames=[own(len(source), source=source)] * bool(source) + library,
        inner_source=inner,
    )


def watch(*looks, framework=mpi4py, files=()):
    """The report after these looks, one a second, and whether any showed progress."""
    history, report = StackHistory(os.getpid()), RankReport()
    done = [history.update(look, [framework], files, at, at) for at, look in enumerate(looks)]
    history.add_to(report, len(looks))
    return report, any(done)


SLEEPING = thread("time.sleep(1000)", asleep_in="clock_nanosleep")
JOINING = thread("worker.join()", f"{PYTHON}/threading.py:join", asleep_in="futex")
LISTENER = thread("comm.recv(source=1)", tid=2)
REDUCING = thread("beats.allreduce(1)", tid=3)


@pytest.mark.parametrize(
    ("threads", "name", "background"),
    [
        ([SLEEPING, LISTENER], "", False),
        ([JOINING, LISTENER], "recv", False),
        ([JOINING, LISTENER, REDUCING], "allreduce", False),
        ([thread("comm.Barrier()"), REDUCING], "Barrier", False),
        ([SLEEPING, REDUCING], "allreduce", True),
        ([thread("evaluate()"), REDUCING], "", False),
        ([thread("", f"{SITE}/ray/worker.py:main_loop"), REDUCING], "allreduce", False),
    ],
)
def test_a_second_threads_call_counts_by_what_the_main_thread_does(threads, name, background):
    call = watch(threads)[0].stack_call
    assert (call.name, call.background) == (name, background)


def test_a_heartbeat_is_no_progress_and_the_main_threads_call_is():
    resting = thread("time.sleep(1)", tid=3, asleep_in="clock_nanosleep")
    assert not watch([SLEEPING, REDUCING], [SLEEPING, resting])[1]
    assert watch([thread("comm.Barrier()")], [SLEEPING])[1]


@pytest.mark.parametrize(("wakeups", "moves"), [(20, True), (0, False)])
def test_a_main_thread_that_keeps_taking_from_a_queue_moves(wakeups, moves):
    looks = [
        [thread("q.get()", f"{PYTHON}/queue.py:get", asleep_in="futex", wakeups=count), LISTENER]
        for count in (0, wakeups)
    ]
    assert watch(*looks)[0].progress.HasField("moved_s") == moves


@pytest.mark.parametrize(
    ("files", "asleep_in", "name"), [(GPU, "", ".item()"), ([], "", ""), (GPU, "read", "")]
)
def test_a_line_is_a_device_sync_only_on_a_gpu(files, asleep_in, name):
    look = [thread("loss.item()", asleep_in=asleep_in)]
    call = watch(look, framework=torch_distributed, files=files)[0].stack_call
    assert (call.name, call.step == StackCall.DEVICE_SYNC) == (name, bool(name))


def test_a_rank_that_passes_its_syncs_moves_and_completes_nothing():
    looks = [thread("loss.item()")], [thread("score = metric.cpu()")]
    report, progressed = watch(*looks, framework=torch_distributed, files=GPU)
    assert report.progress.HasField("moved_s") and not progressed


@pytest.mark.parametrize(
    ("below", "inner", "name"),
    [
        (
            "torch/_ops.py:__call__",
            "torch.ops._c10d_functional.wait_tensor.default(b)",
            "wait_tensor",
        ),
        ("torch/_ops.py:__call__", "torch.ops.aten.mm.default(a, b)", ""),
        ("torch/distributed/pipelining/schedules.py:_wait_batch_p2p", "w.wait()", "wait"),
    ],
)
def test_pytorchs_native_waits(below, inner, name):
    look = [thread("model(x)", f"{SITE}/{below}", asleep_in="futex", inner=inner)]
    assert watch(look, framework=torch_distributed)[0].stack_call.name == name


def test_code_that_torch_compile_wrote_is_not_the_users():
    files = ["/job/train.py", f"/tmp/torchinductor_me/xy/c{'xy2' * 17}.py"]
    assert own_flags([RawFrame(file, 1, "call") for file in files]) == [True, False]


POLLING = thread("while not request.Test():")
POLLING.frames[0].polls = "request.Test()"


@pytest.mark.parametrize(
    ("threads", "digest", "has_worked"),
    [
        ([thread("solve()")], 1, False),
        ([thread("solve()")], 2, True),
        ([thread("solve()", wakeups=50)], 1, True),  # a sleep in each step
        ([thread("solve()", wakeups=5000)], 1, False),  # MPI's own naps
        ([thread("solve()"), replace(thread("bar.update()", tid=2), asleep_since=10)], 2, False),
        ([POLLING], 2, False),
    ],
)
def test_work_is_told_from_a_wait_in_mpi_without_a_native_stack(threads, digest, has_worked):
    history = StackHistory(os.getpid())
    history.update([thread("solve()")], [mpi4py], (), 1, 0)
    assert history.has_worked(threads, digest, 10) is has_worked
