"""What a sidecar makes of a GPU's operations, and of samples between recorded calls."""

import ctypes
import os
import random
import struct

import pytest

from hvd_debug_daemon.collect import waiting
from hvd_debug_daemon.collect.profile import _irregular
from hvd_debug_daemon.probes.call_times import TimedCall
from hvd_debug_daemon.probes.flight_recorder import LAYOUTS
from hvd_debug_daemon.probes.flight_search import RING, Recorder
from hvd_debug_daemon.probes.launches import Launch, Launches
from hvd_debug_daemon.probes.memory import Invalid, Memory


@pytest.fixture
def shares_of(monkeypatch):
    """From the operations that complete in each interval of 2 s to the share of waiting in it."""

    def shares(intervals):
        batches, meter = iter(intervals), waiting.WaitingMeter(os.getpid(), None)
        monkeypatch.setattr(waiting.Launches, "completed", lambda *_: next(batches))
        return [
            meter.read(0, 2, [Recorder("nccl", 0, 0)]) or meter.take(2).share for _ in intervals
        ]

    return shares


def steps_with_a_growing_lead(in_backward):
    """Four steps an interval, of ten collectives each, in which the rank waits 5 ms, 10 ms, …"""
    return [
        [
            Launch("0@0", n + 1, 0, 0, 0.005 * (n % 10 + 1), bytes([n % 10 == 0]), in_backward)
            for n in range(40 * interval, 40 * interval + 40)
        ]
        for interval in range(4)
    ]


def test_blocking_collectives_all_count_and_overlapped_ones_once_a_step(shares_of):
    assert shares_of(steps_with_a_growing_lead(False))[-1] == pytest.approx(4 * 0.275 / 2)
    assert shares_of(steps_with_a_growing_lead(True))[-1] == pytest.approx(4 * 0.05 / 2)


def test_a_wait_that_is_longer_than_an_interval_is_not_cut_off(shares_of):
    assert shares_of([[Launch("0@0", 1, 0, 5, 5.0, b"", False)], [], [], []]) == [1, 1, 0.5, 0]


@pytest.mark.parametrize("seed", range(5))
def test_the_line_that_lengthens_some_steps_is_told_from_a_longer_steady_one(seed):
    chance, now, calls, samples = random.Random(seed), 0.0, [], []
    for step in range(60):
        for place, ticks in ((b"collect", 20 * (step % 6 == 0)), (b"compute", 10)):
            samples += [(now + (tick + 0.5) / 100, place) for tick in range(ticks)]
            now += ticks / 100
        calls.append(TimedCall(now, now + 0.001, 0, 0, 1, 1, step + 1, -1))
        now += 0.001
    extra = _irregular(chance.sample(samples, 400), calls)
    assert extra[b"collect"] == pytest.approx(0.23, abs=0.05)
    assert extra[b"compute"] == pytest.approx(0, abs=0.05)


class Ring:
    """A Flight Recorder of 64 entries, in this process's memory."""

    def __init__(self):
        self.layout, self.size, self.count = LAYOUTS[0], LAYOUTS[0].slot.size, 0
        self.entries = ctypes.create_string_buffer(64 * self.size)
        self.nothing = ctypes.create_string_buffer(8)
        self.header = ctypes.create_string_buffer(RING.size)
        self.reader = Launches(Recorder("nccl", ctypes.addressof(self.header), 0))
        self.reader._groups = {0: "0@0"}

    def set(self, number, field, form, *values):
        at = number % 64 * self.size + self.layout.at[field]
        struct.pack_into(form, self.entries, at, *values)

    def add(self, count, *, retired=True):
        for number in range(self.count, self.count + count):
            self.set(number, "id", "Q", number)
            self.set(number, "numbers", "Q", number + 1)
            for field in ("group_description", "group_name", "name"):
                self.set(number, field, "Q", ctypes.addressof(self.nothing))
            for field in ("input_dims", "output_dims", "sizes"):
                self.set(number, field, "QII", ctypes.addressof(self.nothing), 0, 4)
            self.set(number, "is_p2p", "?3xf?", False, 5.0, True)
            self.set(number, "retired", "?", retired)
        self.count, first = self.count + count, ctypes.addressof(self.entries)
        last = first + min(self.count, 64) * self.size
        RING.pack_into(self.header, 0, first, last, last, 64, max(self.count, 64) % 64)

    def read(self):
        with Memory(os.getpid()) as memory:
            return [launch.number for launch in self.reader.completed(memory)]


def test_each_operation_is_read_once_whatever_the_ring_does_meanwhile():
    ring = Ring()
    ring.add(1)
    seen = ring.read()
    ring.add(40)
    ring.add(1, retired=False)
    ring.add(8)
    seen += ring.read()
    for torn in (0, 1 << 40):  # as when the ring is moved to grow
        ring.set(49, "id", "Q", torn)
        with pytest.raises(Invalid):
            ring.read()
        ring.set(49, "id", "Q", 49)
        seen += ring.read()
    ring.set(41, "retired", "?", True)
    ring.add(30)
    assert sorted(seen + ring.read()) == list(range(1, 81))
