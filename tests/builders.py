"""Synthetic snapshots of any size, for the pure diagnosis and the reports."""

from hvd_debug_proto.parts import add_members, add_names, add_stack, add_variables
from hvd_debug_proto.report_pb2 import Burst, Frame, Horovod, SystemCall
from hvd_debug_proto.snapshot_pb2 import Absence, Snapshot

SITE = "/env/lib/python3.11/site-packages"
SYNCHRONIZE = Frame(file=f"{SITE}/horovod/torch/mpi_ops.py", line=1203, function="synchronize")
ASLEEP = Burst(seconds=1, own_places=[50], stacks=1)
SPINNING = Burst(seconds=1, cpu_percent=100, runnable=1, own_places=[50], stacks=1)
MOVING = Burst(seconds=1, cpu_percent=100, runnable=1, own_places=[30, 15, 5], stacks=3)


def own(line, function="<module>", source="pass"):
    return Frame(
        file="/job/train.py",
        line=line,
        function=function,
        own=True,
        context=[source],
        context_start=line,
    )


class Job:
    """A Horovod job whose ranks have all been idle for `age_s`. Each method returns the job."""

    def __init__(self, size, *, sets=(), age_s=60, stall_after_s=5, ranks_per_host=4):
        self.snapshot = Snapshot(stall_after_s=stall_after_s, taken_at="2025-01-01T00:00:00+00:00")
        self.snapshot.job.world_size = size
        self.snapshot.job.id = "0badc0de"
        self.snapshot.job.command.extend(["horovodrun", "-np", str(size), "python", "train.py"])
        self.parts, self.age_s = self.snapshot.parts, age_s
        groups = [range(size), *sets]
        keys = [add_members(self.parts, members) for members in groups]
        nothing = add_names(self.parts, [])
        environment = add_variables(self.parts, {"PATH": "/env/bin", "OMP_NUM_THREADS": "1"})
        versions = add_variables(self.parts, {"python": "3.11", "horovod": "0.28.1"})
        stack = add_stack(self.parts, [own(10)])
        for rank in range(size):
            report = self.snapshot.reports.add(environment=environment, versions=versions)
            report.identity.rank, report.identity.world_size = rank, size
            report.identity.host = f"node{rank // ranks_per_host + 1}"
            report.process.pid, report.process.state = 4000 + rank, "S"
            report.process.threads.add(name="MainThread", stack=stack, state="S")
            report.progress.idle_s = age_s
            report.horovod.phase = Horovod.RUNNING
            for number, members in enumerate(groups):
                if rank in members:
                    report.horovod.process_sets.add(
                        id=number, members=keys[number], pending=nothing
                    )
        self.reports = list(self.snapshot.reports)

    def at(self, ranks, *frames):
        stack = add_stack(self.parts, frames)
        for rank in ranks:
            self.reports[rank].process.threads[0].stack = stack
        return self

    def submits(self, ranks, *names, process_set=0, age_s=None):
        """Pending operations that the ranks do not wait on."""
        pending = add_names(self.parts, sorted(names))
        ages = [self.age_s if age_s is None else age_s] * len(names)
        for rank in ranks:
            found = next(s for s in self.reports[rank].horovod.process_sets if s.id == process_set)
            found.pending, found.pending_s[:] = pending, ages
        return self

    def waits(self, ranks, *names, line=28, **options):
        self.submits(ranks, *names, **options)
        for rank in ranks:
            self.reports[rank].stack_call.library = "horovod"
            self.reports[rank].stack_call.name = "synchronize"
        return self.at(ranks, own(line, source="optimizer.step()"), SYNCHRONIZE)

    def lags(self, ranks, *, line=17, burst=ASLEEP, target="/data/shard-17"):
        for rank in ranks:
            thread = self.reports[rank].process.threads[0]
            thread.burst.CopyFrom(burst)
            if not burst.runnable:
                thread.system_call.CopyFrom(SystemCall(name="openat", target=target))
        return self.at(ranks, own(27), own(line, "next_batch", "open(shard).read()"))

    def syncs(self, ranks):
        """They spin in a wait for their GPUs, which are busy."""
        for rank in ranks:
            thread = self.reports[rank].process.threads[0]
            thread.state = "R"
            thread.burst.CopyFrom(SPINNING)
            self.reports[rank].surroundings.gpus.add(uuid=f"GPU-{rank}", busy_percent=100)
        return self.at(ranks, own(40, source="total += loss.item()"))

    def in_native_code(self, ranks, *functions, tid=None):
        """The native stack of their main thread, or of thread `tid`, outermost first."""
        stack = add_stack(self.parts, [Frame(function=name) for name in functions])
        for rank in ranks:
            report = self.reports[rank]
            report.native_threads.add(tid=tid or report.process.pid, stack=stack)
        return self

    def works(self, ranks):
        for rank in ranks:
            self.reports[rank].progress.seen, self.reports[rank].progress.idle_s = True, 0.1
        return self

    def stops(self, ranks):
        for rank in ranks:
            self.reports[rank].process.stopped_by = "a signal"
            self.reports[rank].process.state = "T"
        return self

    def has_environment(self, ranks, **variables):
        for rank in ranks:
            usual = self.parts.variables[self.reports[rank].environment].values
            self.reports[rank].environment = add_variables(self.parts, {**usual, **variables})
        return self

    def loses(self, ranks, cause=Absence.SILENT):
        """Their reports never arrive. Call this last."""
        for rank in sorted(ranks, reverse=True):
            host = self.reports[rank].identity.host
            absence = self.snapshot.absences.add(rank=rank, host=host, cause=cause)
            absence.gap.what, absence.gap.why = "report", "it did not answer in time"
            del self.snapshot.reports[rank]
        return self


def lagging_job(size=4, culprit=2, tensors=4):
    """The snapshot of a job in which one rank, with another KMP_AFFINITY, is blocked on a file."""
    others = [rank for rank in range(size) if rank != culprit]
    names = [f"allreduce.{n // 2}.{'bias' if n % 2 else 'weight'}" for n in range(tensors)]
    job = Job(size).waits(others, *names).lags([culprit])
    return job.has_environment([culprit], KMP_AFFINITY="scatter").snapshot
