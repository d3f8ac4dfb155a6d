"""The memory reader, on corrupted structures that are laid out in this process."""

import contextlib
import ctypes
import os
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvd_debug_daemon.probes.errors import Unreadable
from hvd_debug_daemon.probes.horovod_queues import Tables
from hvd_debug_daemon.probes.memory import MAX_ITEMS, Invalid, Memory

NAMES = ["allreduce.a", "allreduce.layer.weight", "join.noname"]
NODE = 128


def string_map(names=NAMES):
    """A libstdc++ unordered_map from `names` to their positions, and its address."""
    buffer = ctypes.create_string_buffer(NODE * (len(names) + 1))
    base = ctypes.addressof(buffer)
    struct.pack_into("<4Qf", buffer, 0, base, len(names) + 10, base + NODE, len(names), 1.0)
    for index, name in enumerate(names, 1):
        following = base + NODE * (index + 1) if index < len(names) else 0
        text = base + NODE * index + 64
        fields = following, text, len(name), index, name.encode()
        struct.pack_into("<3Q16xQ16x32s", buffer, NODE * index, *fields)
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


def test_a_large_table_is_read_once_and_then_only_sampled():
    buffer, base = string_map([f"tensor.{n}" for n in range(3000)])
    tables, reads = Tables(), []
    with Memory(os.getpid()) as memory:

        def value(item):
            reads.append(item)
            return memory.word(item.value)

        assert tables.read(memory, base, value)["tensor.2999"] == 3000
        reads.clear()
        assert len(tables.read(memory, base, value)) == 3000 and len(reads) <= 256
        for index in range(1, 3001):  # the same names again, at the same addresses
            struct.pack_into("<Q", buffer, NODE * index + 40, 7)
        assert set(tables.read(memory, base, value).values()) == {7}


def test_one_vector_that_grows_in_a_large_table_is_noticed():
    buffer, base = string_map([f"tensor.{n}" for n in range(3000)])
    tables = Tables()
    with Memory(os.getpid()) as memory:
        for end in (104, 208):
            struct.pack_into("<Q", buffer, NODE * 2 + 48, end)
            ends = tables.read(memory, base, lambda item: memory.word(item.value + 8), vectors=True)
            assert ends["tensor.1"] == end


def test_a_map_left_in_mid_change_is_neither_progress_nor_an_unknown_layout():
    buffer, base = string_map()
    tables = Tables()
    with Memory(os.getpid()) as memory:
        struct.pack_into("<Q", buffer, 24, len(NAMES) - 1)  # a node is linked, and not yet counted
        with pytest.raises(Unreadable, match="paused while changing"):
            tables.read(memory, base, lambda item: item.name)
        struct.pack_into("<Q", buffer, 24, len(NAMES))
        assert list(tables.read(memory, base, lambda item: item.name)) == NAMES


def test_a_table_that_is_no_map_is_invalid():
    _buffer, base = string_map()
    with Memory(os.getpid()) as memory, pytest.raises(Invalid):
        Tables().read(memory, base + 8, lambda item: item.name)


# A word to overwrite, by node and position, with a number or with an address in the buffer.
DAMAGE = st.tuples(
    st.integers(0, len(NAMES)), st.integers(0, 5), st.integers(0, 2**64 - 1), st.booleans()
)


@given(st.lists(DAMAGE, min_size=1, max_size=4))
def test_corruption_gives_a_bounded_result_or_invalid_and_nothing_else(damage):
    buffer, base = string_map()
    for node, position, junk, is_address in damage:
        word = base + junk % len(buffer) if is_address else junk
        struct.pack_into("<Q", buffer, NODE * node + 8 * position, word)
    with contextlib.suppress(Invalid):
        assert len(keys(base)) <= len(NAMES)
    with Memory(os.getpid()) as memory:
        for read in (lambda: memory.numbers(base + NODE, "i"), lambda: memory.tree(base)):
            with contextlib.suppress(Invalid):
                assert len(read()) <= MAX_ITEMS


def test_a_c_string_is_read_across_pages_and_up_to_a_limit():
    text = ctypes.create_string_buffer(b"x" * 20_000)
    with Memory(os.getpid()) as memory:
        assert memory.c_string(ctypes.addressof(text), 1 << 20) == "x" * 20_000
        assert 4096 <= len(memory.c_string(ctypes.addressof(text), 4096)) < 8192
