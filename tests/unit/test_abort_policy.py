"""Which hangs may be aborted, and when."""

import pytest

from hvd_debug.diagnosis.analysis import Analysis
from hvd_debug.diagnosis.kinds import Outlook
from hvd_debug.diagnosis.live import conclude
from hvd_debug.diagnosis.outlook import outlook
from hvd_debug.run.watchdog import NEVER, abort_limit_s
from hvd_debug_daemon.probes.process import describe
from hvd_debug_proto.parts import add_stack
from hvd_debug_proto.report_pb2 import Frame, Work
from tests.builders import MOVING, SPINNING, SYNCHRONIZE, Job, own
from tests.plain_process import read_process

PDB = Frame(file="/usr/lib/python3.11/pdb.py", function="interaction")
CATCHES = own(40, source="    dist.recv(x)")
CATCHES.context.append("except RuntimeError:")
POLLS = own(40, source="while not request.Test():")
POLLS.polls = "Test"


@pytest.mark.parametrize(
    ("found", "limits_s"),
    [
        (Outlook.CANNOT_END, [60, 60, 120, 3600]),
        (Outlook.MAY_END, [600, 60, 120, 3600]),
        (Outlook.WORKING, [600, 600, 600, 3600]),
        (Outlook.ADVANCING, [NEVER] * 4),
        (Outlook.IN_DEBUGGER, [NEVER] * 4),
        (Outlook.SERVING, [NEVER] * 4),
        (Outlook.NO_CULPRIT, [NEVER] * 4),
    ],
)
def test_the_limit_for_each_outlook_and_abort_after(found, limits_s):
    assert [abort_limit_s(found, 60, given) for given in (None, 5, 120, 3600)] == limits_s


def late():
    return Job(4).waits([0, 1, 3], "allreduce.grad")


def diverged():
    """Ranks 4 and 5 have no part in the cycle."""
    job = Job(6, sets=[range(4), [4, 5]])
    job.waits([0, 1, 3], "allreduce.grad", process_set=1)
    return job.waits([2], "allreduce.loss", process_set=1, line=40)


def with_a_second_thread(job, rank, *frames):
    job.reports[rank].process.threads.add(tid=99, stack=add_stack(job.parts, frames), state="S")
    return job


def in_gdb(job, rank):
    process = job.reports[rank].process
    process.stopped_by, process.state = "a debugger (pid 7)", "t"
    return job


def dead(job, rank):
    job.reports[rank].ending.exception, job.reports[rank].ending.age_s = "ValueError", 60
    return job


def at_work(job, rank, **work):
    job.reports[rank].work.CopyFrom(Work(**work))
    return job


def counting(job, rank, line="eval 3/10"):
    job.snapshot.output.counters.add(line=line, age_s=1)
    job.reports[rank].writers.append(job.reports[rank].process.threads[0].tid)
    return job


def with_an_alarm(job, rank):
    job.reports[rank].process.catches_timer = True
    return job


HANGS = {
    "counting": (counting(late().lags([2]), 2), Outlook.ADVANCING),
    "moving data": (at_work(late().lags([2]), 2, bytes_per_s=1e6), Outlook.ADVANCING),
    "in one large write": (at_work(late().lags([2]), 2, call_bytes=1 << 30), Outlook.ADVANCING),
    "a busy child": (at_work(late().lags([2]), 2, child_pid=7), Outlook.WORKING),
    "a busy child that counts": (
        counting(at_work(late().lags([2]), 2, child_pid=7), 2),
        Outlook.ADVANCING,
    ),
    "a cycle and an alarm": (with_an_alarm(diverged(), 2), Outlook.MAY_END),
    "a cycle and a bystander's alarm": (with_an_alarm(diverged(), 4), Outlook.CANNOT_END),
    "a cycle with a rank that polls": (diverged().at([2], POLLS, SYNCHRONIZE), Outlook.MAY_END),
    "blocked": (late().lags([2]), Outlook.MAY_END),
    "stopped by a signal": (late().stops([2]), Outlook.MAY_END),
    "not answering": (late().loses([2]), Outlook.MAY_END),
    "moving": (late().lags([2], burst=MOVING), Outlook.WORKING),
    "one blocked, perhaps on another that works": (
        Job(4).waits([0, 3], "allreduce.grad").lags([1]).lags([2], line=50, burst=MOVING),
        Outlook.WORKING,
    ),
    "perhaps waiting too": (late().lags([2], burst=SPINNING), Outlook.NO_CULPRIT),
    "in gdb": (in_gdb(late(), 2), Outlook.IN_DEBUGGER),
    "in pdb": (late().lags([2]).at([2], own(17), PDB), Outlook.IN_DEBUGGER),
    "dead": (dead(late(), 2), Outlook.CANNOT_END),
    "dead, with a peer in gdb": (in_gdb(dead(late(), 2), 0), Outlook.IN_DEBUGGER),
    "a cycle": (diverged(), Outlook.CANNOT_END),
    "a cycle and a library's thread": (
        with_a_second_thread(diverged(), 0, Frame(file="/site-packages/tqdm/_monitor.py")),
        Outlook.CANNOT_END,
    ),
    "a cycle that a thread of the user's may release": (
        with_a_second_thread(diverged(), 0, own(80, "sender")),
        Outlook.MAY_END,
    ),
    "a cycle and a timer": (
        with_a_second_thread(diverged(), 0, Frame(file="/usr/lib/python3.11/threading.py")),
        Outlook.MAY_END,
    ),
    "a cycle whose time-out is caught": (diverged().at([2], CATCHES, SYNCHRONIZE), Outlook.MAY_END),
    "a cycle and a blocked rank": (
        diverged().waits([5], "allreduce.x", process_set=2).lags([4]),
        Outlook.CANNOT_END,
    ),
    "a cycle and a working rank": (
        diverged().waits([5], "allreduce.x", process_set=2).lags([4], burst=MOVING),
        Outlook.WORKING,
    ),
    "a cycle and a bystander in pdb": (diverged().at([4], own(17), PDB), Outlook.IN_DEBUGGER),
}


@pytest.mark.parametrize("case", HANGS)
def test_the_outlook_of_a_hang(case):
    job, expected = HANGS[case]
    analysis = Analysis(job.snapshot)
    verdict = conclude(analysis)
    assert (verdict.status, outlook(analysis, verdict)) == ("hung", expected)


def test_a_counter_is_quoted_and_not_taken_for_proof_of_health():
    job = counting(late().lags([2]), 2, "retry attempt 3 failed")
    (finding,) = conclude(Analysis(job.snapshot)).findings
    assert finding.doing == 'printing a number that rises: "retry attempt 3 failed"'
    assert "retries" in finding.advice[0]
    assert "not stuck" not in finding.advice[0]


@pytest.mark.parametrize("name", ["SIGALRM", "SIGPROF", "SIGTERM"])
def test_the_kernel_shows_a_handler_for_a_timer(tmp_path, name):
    code = f"import signal; signal.signal(signal.{name}, print); ready(); time.sleep(999)"
    with read_process(tmp_path, code) as reader:
        assert describe(reader.pid).catches_timer == (name != "SIGTERM")
