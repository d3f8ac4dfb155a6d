"""Samples where a rank's training thread spends its time, and how much of it in communication."""

from __future__ import annotations

import re
from bisect import bisect
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from hvd_debug_proto.frames import below_own_code, file_and_function, innermost_own
from hvd_debug_proto.report_pb2 import Frame, Place, RankReport, StackCall, SystemCall
from hvd_debug_proto.threads import depends_on, hands_over

from .. import frameworks
from ..clock import Clock
from ..probes import process, sampler, source, threads
from ..probes.call_times import TimedCall
from ..probes.errors import Unreadable
from ..probes.sampler import Look
from ..probes.scheduling import CoreWaits
from ..probes.threads import Sample

_MAX_RUNS = 60
_MAX_PLACES = 24
_MAX_CHILDREN = 4
_PAUSE_S = 30.0  # a longer pause between two runs begins a new profile
_KEPT_S = 600.0
_CALLS_KEPT_S = 3.0  # later, the calls that were made during the samples may have been forgotten
# Python's own ways to wait for another thread or process.
_AWAITS_A_HELPER = re.compile(r"/(queue|threading)\.py:|/multiprocessing/|/concurrent/futures/")
# These only label a place, by a library's `file:function` or the name of the user's function.
_PHASES = {
    Place.CHECKPOINT: re.compile(
        r"/torch/(serialization\.py|distributed/checkpoint/)|/(safetensors|orbax)/"
        r"|:_?(save|\w*(save|write)_\w*(checkpoint|ckpt|model|state))\w*$"
    ),
    Place.INPUT: re.compile(
        r"/torch/utils/data/|/tensorflow/python/data/|/(datasets|webdataset|dali)/"
        r"|:_?(\w*(load|read|fetch|next|get)_(batch|data|sample|shard)\w*|__getitem__)$"
    ),
}

_Stacks = list[tuple[Sample, list[float]]]  # a thread's distinct stacks, and when each was seen


class _Run(NamedTuple):
    samples: list[tuple[float, bytes]]  # each one's time, and its serialised `Place`
    waiting: float
    starved: float


class ProfileHistory:
    def __init__(self, pid: int, clock: Clock) -> None:
        self._pid, self._clock = pid, clock
        self._runs: deque[_Run] = deque(maxlen=_MAX_RUNS)
        self._helpers: Counter[tuple[int, bytes]] = Counter()  # by phase and serialised `Frame`
        self._awaiting: dict[bytes, list[Frame]] = {}  # the places at which it waits for helpers
        self._irregular: dict[bytes, float] = {}
        self._sampled_at = 0.0

    def sample(self, loaded: list[ModuleType], children: list[int], *, on_gpu: bool) -> None:
        """Adds a run of one second."""
        if self._clock.monotonic() - self._sampled_at > _PAUSE_S:
            for kept in (self._runs, self._helpers, self._awaiting):
                kept.clear()
        cores = CoreWaits(self._pid)
        cores.take(self._pid, 0.0)
        looks = sampler.sample(self._pid, children[:_MAX_CHILDREN] if self._awaiting else [])
        stacks = {thread: self._stacks(thread[0], each) for thread, each in looks.items() if each}
        trainer = stacks.pop(self._training_thread(stacks))
        threads.add_lines(self._pid, [sample for sample, _ in trainer])
        places = [(self._place(sample, loaded, on_gpu), times) for sample, times in trainer]
        samples = [(at, place.SerializeToString()) for place, times in places for at in times]
        waiting = sum(len(times) for p, times in places if p.HasField("call")) / len(samples)
        self._runs.append(_Run(samples, waiting, cores.take(self._pid, 1 - waiting)))
        for (pid, _), helper in stacks.items() if self._awaiting else ():
            self._note_helper(helper, is_child=pid != self._pid)
        self._sampled_at = self._clock.monotonic()

    def add_to(self, report: RankReport, calls: Sequence[TimedCall]) -> None:
        """`calls` are the last recorded ones of the training thread."""
        age_s = self._clock.monotonic() - self._sampled_at
        if not self._runs or age_s > _KEPT_S:
            return
        samples = [sample for run in self._runs for sample in run.samples]
        profile = report.profile
        profile.samples, profile.age_s = len(samples), round(age_s, 1)
        profile.starved = _mean([run.starved for run in self._runs])
        profile.waiting.extend(run.waiting for run in self._runs)
        if age_s < _CALLS_KEPT_S:
            self._irregular = _irregular(samples, calls)
        for key, count in Counter(key for _, key in samples).most_common(_MAX_PLACES):
            place = profile.places.add(samples=count, irregular=self._irregular.get(key, 0.0))
            place.MergeFromString(key)
            if key in self._awaiting and self._helpers:
                place.helper.MergeFromString(self._helper_for(place.phase))

    def _note_helper(self, stacks: _Stacks, *, is_child: bool) -> None:
        """Counts the lines of a child, or of a thread that serves the training thread."""
        for frames, times in ((sample.frames, times) for sample, times in stacks):
            if (frame := innermost_own(frames)) and not _awaits_a_helper(frames):
                threads.add_source(self._pid, frames)
                if is_child or any(depends_on(own, frames) for own in self._awaiting.values()):
                    self._helpers[_phase(frames), frame.SerializeToString()] += len(times)

    def _helper_for(self, phase: int) -> bytes:
        """The busiest line of those in this phase, so a loader's worker before another child."""
        return max(self._helpers, key=lambda one: (one[0] == phase, self._helpers[one]))[1]

    def _stacks(self, pid: int, looks: list[Look]) -> _Stacks:
        """The commonest first."""
        alike = defaultdict(list)
        for look in looks:
            alike[look.stack, look.is_running].append(look.at)
        folder, stacks = process.link(self._pid, "cwd"), []
        for (stack, is_running), times in sorted(alike.items(), key=lambda one: -len(one[1])):
            is_main = bool(stack) and not stack[0].file.endswith("/threading.py")
            frames = source.frames(threads.since_fork(stack), folder, is_main=is_main)
            # Take any sleep for a futex, so that a call that may wait counts.
            call = None if is_running else SystemCall(name="futex")
            stacks.append((Sample(pid if is_main else 0, None, call, frames=frames), times))
        return stacks

    def _training_thread(self, stacks: dict[tuple[int, int], _Stacks]) -> tuple[int, int]:
        """The main thread or, if it only waits, the one with the most distinct stacks."""
        fitness = {}
        for thread in (one for one in stacks if one[0] == self._pid):
            usual, _ = stacks[thread][0]
            threads.add_source(self._pid, usual.frames)
            if not hands_over(usual.frames):
                fitness[thread] = usual.tid == self._pid, len(stacks[thread])
        if not fitness:
            raise Unreadable("no thread was in the job's own code", "Sample it again later.")
        return max(fitness, key=fitness.__getitem__)

    def _place(self, sample: Sample, loaded: list[ModuleType], on_gpu: bool) -> Place:
        place = Place(frame=innermost_own(sample.frames) or Frame(), phase=_phase(sample.frames))
        call = frameworks.recognise(sample, loaded, on_gpu=on_gpu)
        if call is not None and call.step in (StackCall.NO_STEP, StackCall.DEVICE_SYNC):
            place.call.CopyFrom(call)
        elif _awaits_a_helper(sample.frames):
            self._awaiting[place.SerializeToString()] = sample.frames
        return place


def _awaits_a_helper(frames: Sequence[Frame]) -> bool:
    return any(_AWAITS_A_HELPER.search(file_and_function(one)) for one in below_own_code(frames))


def _phase(frames: Sequence[Frame]) -> Place.Phase.ValueType:
    places = [file_and_function(frame) for frame in frames]
    found = (phase for phase, words in _PHASES.items() if any(map(words.search, places)))
    return next(found, Place.COMPUTE)


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)  # `statistics` would add a megabyte to every sidecar


def _irregular(
    samples: list[tuple[float, bytes]], calls: Sequence[TimedCall]
) -> dict[bytes, float]:
    """The share of the time by which each place makes long stretches of work exceed short ones.

    A stretch lies between two recorded calls, and is compared with those that lead to the same
    call. Their lengths are exact, and the samples say how each kind divides its time.
    """
    lengths = [max(after.began - before.ended, 0.0) for before, after in zip(calls, calls[1:])]
    ends = [call.ended for call in calls]
    seen: dict[int, list[bytes]] = defaultdict(list)
    for at, key in samples:
        if 0 < (index := bisect(ends, at)) < len(calls) and at < calls[index].began:
            seen[index - 1].append(key)
    alike: dict[int, list[int]] = defaultdict(list)
    for index, call in enumerate(calls[1:]):
        alike[call.place].append(index)
    extra: dict[bytes, float] = defaultdict(float)
    for indexes in alike.values():
        mean_s = _mean([lengths[index] for index in indexes])
        long = [index for index in indexes if lengths[index] > mean_s]
        kinds = (long, [index for index in indexes if lengths[index] <= mean_s])
        counts = [Counter(key for index in kind for key in seen[index]) for kind in kinds]
        for kind, count, sign in zip(kinds, counts, (1, -1)) if all(counts) else ():
            share = len(long) * _mean([lengths[index] for index in kind]) / (ends[-1] - ends[0])
            for key, number in count.items():
                extra[key] += sign * share * number / sum(count.values())
    return extra
