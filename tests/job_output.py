"""Writes output as Horovod and the launchers do, and reads it as `logs` does."""

from hvd_debug.diagnosis import diagnose
from hvd_debug.logs import LogReader
from hvd_debug_proto.snapshot_pb2 import Snapshot

HEADER = (
    "One or more tensors were submitted to be reduced, gathered or broadcasted by subset of ranks "
    "and are waiting for remainder of ranks for more than 60 seconds. This may indicate that "
    "different ranks are trying to submit different tensors or that only subset of ranks is "
    "submitting tensors, which will cause deadlock. "
)
SHUT_DOWN = "RuntimeError: Horovod has been shut down. This was caused by an exception."
GRADIENTS = ", ".join(f"allreduce.layer{number}.weight" for number in range(6)) + " ..."


def record(minute=0):
    return f"[2031-05-06 07:{minute:02}:08.123456: W horovod/common/stall_inspector.cc:107] "


def warning(rows, minute=0, heading="Missing ranks:"):
    listing = "".join(f"{rank}: [{names}]\n" for rank, names in rows.items())
    return f"{record(minute)}{HEADER}\n{heading}\n{listing}"


def tagged(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def ompi(rank, text):
    return tagged(f"[1,{rank}]<stderr>:", text)


def traceback(error, function="step"):
    return (
        "Traceback (most recent call last):\n"
        f'  File "/job/train.py", line 41, in {function}\n'
        "    loss = model(batch)\n"
        '  File "/env/lib/python3.11/site-packages/torch/nn/module.py", line 7, in forward\n'
        "    raise ValueError\n"
        f"{error}\n"
    )


def steps(first, last):
    return "".join(f"step {step} loss 0.{step}\n" for step in range(first, last))


def first_process(rank, status=1):
    return (
        "mpirun detected that one or more processes exited with non-zero status, thus causing\n"
        "the job to be terminated. The first process to do so was:\n\n"
        f"  Process name: [[4100,1],{rank}]\n  Exit code:    {status}\n"
    )


def watchdog(rank, operation="ALLREDUCE", sequence=12, elements=4, group_rank=None):
    return (
        f"[rank{rank}]:[E506 07:00:08.1 ProcessGroupNCCL.cpp:600] "
        f"[Rank {rank if group_rank is None else group_rank}] Watchdog caught collective operation "
        f"timeout: WorkNCCL(SeqNum={sequence}, OpType={operation}, NumelIn={elements}, "
        "NumelOut=4, Timeout(ms)=600000) ran for 600012 milliseconds before timing out.\n"
    )


def work_counts(rank, enqueued, completed, group="0", group_rank=None, timed_out=True):
    """What follows a time-out on the rank that saw it, or on a rank that was only told."""
    number = rank if group_rank is None else group_rank
    prefix = f"[rank{rank}]:[E506 ProcessGroupNCCL.cpp:9] [PG ID 1 PG GUID {group} Rank {number}] "
    if timed_out:
        return (
            f"{prefix} failure detected by watchdog at work sequence id: {completed + 1} "
            f"PG status: last enqueued work: {enqueued}, last completed work: {completed}\n"
        )
    return (
        f"{prefix}Received a dump signal due to a collective timeout from rank 1. "
        f"Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.This is\n"
    )


def evidence_of(output):
    reader = LogReader()
    reader.feed(output.encode() if isinstance(output, str) else output)
    return reader.evidence()


def diagnose_output(evidence):
    return diagnose(Snapshot(output=evidence))


def verdict_of(output):
    return diagnose_output(evidence_of(output))


def answer(output):
    """The status, and the first finding's kind and ranks."""
    verdict = verdict_of(output)
    if not verdict.findings:
        return (verdict.status,)
    return verdict.status, verdict.findings[0].kind, verdict.findings[0].ranks
