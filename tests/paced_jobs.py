"""Snapshots of jobs that make progress, with the histories and profiles of a model."""

import math
import random

from hvd_debug_proto import history
from hvd_debug_proto.parts import add_members
from hvd_debug_proto.report_pb2 import Profile, StackCall
from tests.builders import Job, own

LOAD, COMPUTE = own(41, "load_batch", "decode(images)"), own(50, "compute", "model(x)")
MEET = own(60, source="comm.allreduce(loss)")


def paced_job(size, work, *, seconds=60, seed=0, profiled=True, recorded=True):
    """`work(rank, random, step)` gives each (frame, seconds) of a rank's work in a step."""
    job, chance = Job(size).works(range(size)), random.Random(seed)
    steps, now = [], 0.0
    while now < seconds:
        tasks = [work(rank, chance, len(steps)) for rank in range(size)]
        busy = [sum(length for _, length in each) for each in tasks]
        steps.append((now, now + max(busy) + 0.001, busy, tasks))
        now = steps[-1][1]
    for rank, report in enumerate(job.reports):
        waits = [(start + busy[rank], end) for start, end, busy, _ in steps]
        intervals = [
            history.Interval(2, len(steps) / now, _share(waits, at, at + 2), 50, 1.5)
            for at in range(0, seconds, 2)
        ]
        report.history.CopyFrom(history.encode(intervals, 0.5))
        if profiled:
            report.profile.CopyFrom(_profile([tasks[rank] for *_, tasks in steps], now))
        if recorded:
            report.ClearField("horovod")
            report.recording.groups.add(id="1", members=add_members(job.parts, range(size)))
            for number, (start, end) in list(enumerate(waits, 1))[-32:]:
                call = report.recording.recent.add(library="mpi4py", name="allreduce", site=MEET)
                call.group, call.sequence = "1", number
                call.age_s, call.took_s = now - start, end - start
    return job


def one_slower(slow, by, step_s=0.1, jitter=0.1):
    def work(rank, chance, _):
        load_s = step_s * (0.4 + by * (rank in slow))
        return [(LOAD, load_s), (COMPUTE, step_s * (0.6 + chance.uniform(-jitter, jitter)))]

    return work


def _share(waits, first, last):
    return math.fsum(max(min(b, last) - max(a, first), 0) for a, b in waits) / (last - first)


def _profile(steps, total_s):
    profile, spent = Profile(samples=400), {}
    for frame, length in (task for tasks in steps for task in tasks):
        spent.setdefault(frame.line, [frame, 0])[1] += length
    for frame, length in spent.values():
        profile.places.add(frame=frame, samples=round(400 * length / total_s))
    waiting = max(400 - sum(place.samples for place in profile.places), 0)
    profile.places.add(frame=MEET, samples=waiting, call=StackCall(name="allreduce"))
    profile.waiting.extend([waiting / 400] * 4)
    return profile
