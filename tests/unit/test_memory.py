"""The memory reader, on seeded corruption of structures laid out in this process."""

import contextlib
import ctypes
import os
import random
import struct

import pytest

from hvd_debug_daemon.probes.memory import Invalid, Memory

NAMES = ["allreduce.a", "allreduce.layer.weight", "join.noname"]
NODE = 128


def string_map():
    """A libstdc++ unordered_map with NAMES as its keys, and its address."""
    buffer = ctypes.create_string_buffer(NODE * (len(NAMES) + 1))
    base = ctypes.addressof(buffer)
    struct.pack_into("<4Qf", buffer, 0, base, 13, base + NODE, len(NAMES), 1.0)
    for index, name in enumerate(NAMES, 1):
        following = base + NODE * (index + 1) if index < len(NAMES) else 0
        text = base + NODE * index + 64
        struct.pack_into(
            "<3Q40x32s", buffer, NODE * index, following, text, len(name), name.encode()
        )
    return buffer, base


def keys(address):
    with Memory(os.getpid()) as memory:
        return [memory.string(key) for key in memory.nodes(address)]


def test_a_whole_map_is_read():
    _buffer, base = string_map()
    assert keys(base) == NAMES


def test_a_loop_of_nodes_ends_at_once():
    buffer, base = string_map()
    struct.pack_into("<3Q", buffer, 8, 1 << 20, base + NODE, 1 << 20)
    struct.pack_into("<Q", buffer, NODE * 2, base + NODE)
    with pytest.raises(Invalid):
        keys(base)


def test_corruption_gives_a_bounded_result_or_invalid_and_nothing_else():
    rng, refused = random.Random(1), 0
    for _ in range(3000):
        buffer, base = string_map()
        for _ in range(rng.randint(1, 4)):
            junk = [0, 1, 2**64 - 1, 2**63, rng.getrandbits(64), base + rng.randrange(len(buffer))]
            at = NODE * rng.randrange(len(NAMES) + 1) + 8 * rng.randrange(5)
            struct.pack_into("<Q", buffer, at, rng.choice(junk))
        try:
            assert len(keys(base)) <= len(NAMES)
        except Invalid:
            refused += 1
        with Memory(os.getpid()) as memory, contextlib.suppress(Invalid):
            assert len(memory.numbers(base + NODE, "i")) <= 1 << 20
    assert 1000 < refused < 3000
