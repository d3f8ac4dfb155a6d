"""Turns the state of a program into the reports that the probes would give."""

from hvd_debug.diagnosis.analysis import Analysis
from hvd_debug.diagnosis.live import conclude
from hvd_debug.diagnosis.suspects import ranks_to_unwind
from hvd_debug_proto.parts import add_members, add_stack
from hvd_debug_proto.report_pb2 import COLLECTIVE, RECEIVE, SEND, Frame, StackCall, SystemCall
from tests.builders import ASLEEP, MOVING, SITE, SPINNING, Job, own

SOURCES = ("Flight Recorder", "our recorder", "stacks alone")
_HISTORY = 16
_LOCK = Frame(file="/env/lib/python3.11/threading.py", line=327, function="wait")
_BACKWARD = Frame(file=f"{SITE}/torch/autograd/graph.py", line=824, function="_engine_run_backward")
_ITEM = own(40, source="total += loss.item()")
_FUTEX, _SLEEP = SystemCall(name="futex"), SystemCall(name="clock_nanosleep")
_FILE = SystemCall(name="read", target="/data/shard-17")
_SYNC = "cudaStreamSynchronize"

# Each thread's frames, activity and system call, and the native function that it is in.
_THREADS = {
    "item": [([_ITEM], SPINNING, None, _SYNC)],
    "hidden": [([own(41, source="kept = scores[mask]")], SPINNING, None, _SYNC)],
    "launch": [([own(42, source="y = model(x)")], SPINNING, None, "cudaLaunchKernel")],
    "polls": [([own(43, source="time.sleep(0.01)")], ASLEEP, _SLEEP, "clock_nanosleep")],
    "logger": [
        ([own(44, source="losses.put(loss)"), _LOCK], ASLEEP, _FUTEX, "sem_wait"),
        ([_ITEM], SPINNING, None, _SYNC),
    ],
    "file": [([own(17, source="open(shard).read()")], ASLEEP, _FILE, "read")],
    "sleep": [([own(17, source="time.sleep(1000)")], ASLEEP, _SLEEP, "clock_nanosleep")],
    "lock": [([own(17, source="ready.wait()"), _LOCK], ASLEEP, _FUTEX, "sem_wait")],
    "loop": [([own(17, source="pattern.match(text)")], SPINNING, None, "sre_match")],
    "evaluation": [([own(17, source="hits += right.item()")], MOVING, None, _SYNC)],
    "hook": [
        ([own(30, source="loss.backward()"), _BACKWARD], ASLEEP, _FUTEX, "pthread_cond_wait"),
        ([own(17, "hook", "writer.flush()")], ASLEEP, _FILE, "write"),
    ],
}


class GpuJob(Job):
    """The snapshot of a program. A healthy one has just completed an operation on every rank."""

    def __init__(self, program, source, *, has_nvml=True, has_timing=False):
        super().__init__(len(program.ranks), age_s=60 if program.fault else 0.3)
        self._program, self._has_timing = program, has_timing
        self._native = {}
        for number, (report, rank) in enumerate(zip(self.reports, program.ranks)):
            report.ClearField("horovod")
            step = rank.steps[min(rank.at, len(rank.steps) - 1)]
            self._add_threads(number, step.how or "launch")
            if has_nvml:
                is_busy = rank.unfinished or step.how == "evaluation"
                report.surroundings.gpus.add(uuid=f"GPU-{number}", busy_percent=100 * bool(is_busy))
            elif step.how == "item":  # the sidecar knows of the GPU from the rank's mapped files
                call = StackCall(library="cuda", name=".item()", age_s=self.age_s, frozen=True)
                call.step = StackCall.DEVICE_SYNC
                report.stack_call.CopyFrom(call)
            if source != "stacks alone":
                self._add_calls(number, in_flight_recorder=source == "Flight Recorder")

    def verdict(self, *, may_pause=True):
        """Look again with native stacks where the diagnosis asks, as the controller does."""
        analysis = Analysis(self.snapshot)
        verdict = conclude(analysis)
        wanted = ranks_to_unwind(analysis, verdict) if may_pause else []
        for rank in wanted:
            for tid, function in self._native[rank]:
                stack = add_stack(self.parts, [Frame(function="main"), Frame(function=function)])
                self.reports[rank].native_threads.add(tid=tid, stack=stack)
        return conclude(Analysis(self.snapshot)) if wanted else verdict

    def _add_threads(self, rank, how):
        process = self.reports[rank].process
        del process.threads[:]
        for index, (frames, burst, call, function) in enumerate(_THREADS[how]):
            tid = process.pid + 1000 * index
            stack, state = add_stack(self.parts, frames), "S" if call else "R"
            process.threads.add(tid=tid, stack=stack, state=state, burst=burst, system_call=call)
            self._native.setdefault(rank, []).append((tid, function))

    def _add_calls(self, rank, *, in_flight_recorder):
        report, steps = self.reports[rank], self._program.ranks[rank].enqueued
        recording = report.flight_recorder if in_flight_recorder else report.recording
        for name, members in self._program.groups.items():
            made = [step for step in steps if step.stream == (name, None)]
            if rank in members:
                key = add_members(self.parts, members)
                group = recording.groups.add(id=name, members=key, collectives=len(made))
                if in_flight_recorder:
                    group.backend, group.completed = "nccl", sum(step.done for step in made)
                else:
                    recording.counts_messages = True
                    for step in (s for s in steps if s.group == name and s.peer is not None):
                        (group.sent if step.name == "send" else group.received)[step.peer] += 1
        for index, step in enumerate(steps):
            is_open = in_flight_recorder and not step.done
            if not is_open and index < len(steps) - _HISTORY:
                continue
            name = "i" * (step.is_async and step.peer is not None) + step.name
            call = (recording.open if is_open else recording.recent).add(
                library="torch.distributed",
                name=step.name,
                kind={"send": SEND, "recv": RECEIVE}.get(step.name, COLLECTIVE),
                group=step.group,
                # Flight Recorder counts all of a rank's messages together.
                sequence=index + 1 if in_flight_recorder and step.peer is not None else step.number,
                peer=step.peer,
                age_s=self.age_s + (len(steps) - index) / 1000,
                site=own(step.line, source=f"dist.{name}(x)"),
                started=in_flight_recorder and self._has_timing and step.started,
            )
            call.arguments.device = "cuda"
            if step.peer is None:
                call.arguments.shape = f"[{step.shape}]"
