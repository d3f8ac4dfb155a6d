"""Which thread stands for a rank, and what it is said to be doing."""

import pytest

from hvd_debug.diagnosis.evidence import Evidence
from hvd_debug.diagnosis.ranks.doing import doing
from hvd_debug.diagnosis.ranks.threads import explaining_thread, main_location
from hvd_debug_proto.parts import add_stack
from hvd_debug_proto.report_pb2 import RECEIVE, Frame, StackCall, Work
from tests.builders import SITE, SPINNING, Job, own

CHECKPOINT = Work(bytes_per_s=12e6, writing=True, target="/data/model.pt")
COMPILER = Work(child_pid=77, child_program="cc1plus", children_cpu_percent=98)


def told(job, rank=0):
    view = explaining_thread(Evidence(job.snapshot), rank)
    return view.activity, doing(view, view.activity)


@pytest.mark.parametrize(
    ("work", "text"),
    [
        (CHECKPOINT, "writing /data/model.pt at 12.0 MB/s"),
        (COMPILER, "working through its child 77 (cc1plus), which is busy, 98% CPU"),
    ],
)
def test_a_rank_that_works_on_one_line_is_not_spinning(work, text):
    job = Job(1).lags([0], burst=SPINNING)
    job.reports[0].work.CopyFrom(work)
    assert told(job) == ("moving", text)


def test_an_endless_loop_that_prints_is_still_spinning():
    job = Job(1).lags([0], burst=SPINNING).at([0], own(5, source="print('retrying')"))
    job.reports[0].work.CopyFrom(Work(bytes_per_s=5e6, writing=True))
    assert told(job)[0] == "spinning"


def test_a_dataloader_worker_that_spins_is_not_a_busy_child():
    waits = Frame(file=f"{SITE}/torch/utils/data/dataloader.py", function="_get_data")
    job = Job(1).lags([0]).at([0], own(5), waits)
    stack = add_stack(job.parts, [own(9, "__getitem__")])
    job.reports[0].children.add(pid=77).threads.add(stack=stack, burst=SPINNING)
    job.reports[0].work.CopyFrom(COMPILER)
    activity, text = told(job)
    assert activity == "spinning" and text.startswith("waiting for its child 77")


@pytest.mark.parametrize(
    ("file", "function", "text"),
    [
        ("IPython/terminal/interactiveshell.py", "interact", "at an IPython prompt"),
        ("IPython/terminal/embed.py", "mainloop", "at an IPython prompt"),
        ("IPython/core/debugger.py", "interaction", "at a pdb prompt"),
        ("debugpy/_vendored/pydevd/pydevd.py", "_do_wait_suspend", "at a debugger's breakpoint"),
    ],
)
def test_a_rank_in_a_shell_or_a_debugger_is_at_its_prompt(file, function, text):
    job = Job(1).lags([0]).at([0], own(5), Frame(file=f"{SITE}/{file}", function=function))
    assert told(job) == ("moving", text)


@pytest.mark.parametrize(
    ("source", "activity"),
    [("answer = input()", "moving"), ("next_input()", "blocked"), ("feed.input()", "blocked")],
)
def test_only_the_builtin_input_is_a_prompt(source, activity):
    job = Job(1).lags([0]).at([0], own(5, source=source))
    job.reports[0].process.threads[0].system_call.name = "select"
    assert told(job)[0] == activity


def test_a_rank_that_was_not_measured_has_no_activity():
    assert told(Job(1))[0] is None


@pytest.mark.parametrize(("main_waits_too", "line"), [(False, 15), (True, 10)])
def test_the_loop_is_the_thread_on_which_the_peers_wait(main_waits_too, line):
    job = Job(3)
    for report in job.reports:
        report.process.threads.add(tid=8, stack=add_stack(job.parts, [own(30, "monitor")]))
        report.process.threads.add(tid=9, stack=add_stack(job.parts, [own(15, "train")]))
    job.reports[1].stack_call.CopyFrom(StackCall(library="mpi4py", tid=9, background=True))
    if main_waits_too:
        job.reports[2].stack_call.library = "mpi4py"
    assert main_location(Evidence(job.snapshot), 0).line == line


@pytest.mark.parametrize(
    ("joins", "has_a_trainer", "line"), [(True, False, 30), (True, True, 10), (False, False, 10)]
)
def test_a_thread_that_receives_is_the_loop_only_if_it_is_alone_and_joined(
    joins, has_a_trainer, line
):
    join = Frame(file="/lib/python3.11/threading.py", function="join")
    job = Job(2).at([0, 1] if joins else [1], own(10), join)
    for report in job.reports:
        report.process.threads.add(tid=8, stack=add_stack(job.parts, [own(30, "serve")]))
    if has_a_trainer:
        job.reports[0].process.threads.add(tid=9, stack=add_stack(job.parts, [own(15, "train")]))
    job.reports[1].stack_call.CopyFrom(StackCall(library="mpi4py", kind=RECEIVE, tid=8))
    assert main_location(Evidence(job.snapshot), 0).line == line
