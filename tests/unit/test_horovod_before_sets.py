"""Horovod before 0.23, which no test environment has, as a made-up extension in our own memory."""

import ctypes
import os
import struct
import time

import pytest

from hvd_debug_daemon.probes import elf, horovod
from hvd_debug_daemon.probes.errors import Unreadable
from hvd_debug_daemon.probes.memory import Memory
from hvd_debug_proto.report_pb2 import Horovod

QUEUE, CONTROLLER, END = 1024, 4096, 2048
CACHE, INSPECTOR = QUEUE + 192, CONTROLLER + 136


def read(monkeypatch, *, cycle_ns, running, cache=CACHE):
    buffer = ctypes.create_string_buffer(8192)
    base = ctypes.addressof(buffer)
    for empty_map in (QUEUE, CACHE + 32, INSPECTOR + 24, INSPECTOR + 80, INSPECTOR + 144):
        struct.pack_into("<4Qf", buffer, empty_map, base, 1, 0, 0, 1.0)
    struct.pack_into("<q?7xQ", buffer, QUEUE - 32, cycle_ns, running, base + CONTROLLER)
    struct.pack_into("<Q16xi8xi", buffer, CONTROLLER, base, 2, 3)  # its vtable, rank and size
    struct.pack_into("<Q", buffer, INSPECTOR + 136, base + cache)
    monkeypatch.setattr(elf, "image", lambda *_: elf.Image(base, base, base, base + END, 0, ()))
    with Memory(os.getpid()) as memory:
        return horovod.read(memory, [base], requests=True)


def test_its_only_queue_is_the_set_of_all_ranks(monkeypatch):
    now_ns = time.monotonic_ns()
    state = read(monkeypatch, cycle_ns=now_ns, running=True)
    assert (state.phase, state.cycle_started) == (Horovod.RUNNING, now_ns / 1e9)
    assert [(n, one.rank, one.members) for n, one in state.sets.items()] == [(0, 2, (0, 1, 2))]


@pytest.mark.parametrize(("cycle_ns", "phase"), [(0, Horovod.STARTING), (5, Horovod.SHUT_DOWN)])
def test_its_phase(monkeypatch, cycle_ns, phase):
    assert read(monkeypatch, cycle_ns=cycle_ns, running=False).phase == phase


def test_a_controller_that_does_not_point_back_is_another_layout(monkeypatch):
    with pytest.raises(Unreadable, match="layout that we do not know"):
        read(monkeypatch, cycle_ns=5, running=True, cache=CACHE + 8)
