"""The ring file, as the recorder and pmpi/ write it, and probes/ring_decoder.py reads it.

    header | calls | groups | counters | texts | notes

All but the notes is mapped, and made of native 8-byte words. A note is a line, a Python literal,
appended once and referred to by its offset; 0 refers to none. Times are CLOCK_MONOTONIC seconds.
A name that ends in _AT is an index of words. The strings are formats of the `struct` module.
"""

from __future__ import annotations

WORD = 8

# The header's words. UNCOUNTED is not 0 once messages have been counted there for lack of room, and
# MISCOUNTED once a call has made the counts wrong.
MAGIC_AT, STARTED_AT, OFF_AT, UNCOUNTED_AT, MISCOUNTED_AT, UNUSED_AT = range(6)
# When compiled code called MPI_Finalize or MPI_Abort, that call's note, and its exit status.
LEFT_AT, LEFT_FROM_AT, EXIT_CODE_AT = range(6, 9)
HEADER_WORDS = 9
MAGIC = int.from_bytes(b"hvdring4", "little")

# A call's words. BEGAN is written last, so a half-written call reads as an empty slot.
ENDED, POLLED, POLLED_FROM, STATE, TEXT_SIZE = range(5)
THREAD, PLACE, GROUP, SEQUENCE, PEER, TAG, DTYPE, BEGAN = range(5, 13)
# A collective keeps its root in PEER and its element count in TAG. A message keeps Call.omitted
# (see report.proto) in DTYPE.
CALL_WORDS = 13
CALL = "=dd10qd"
NEW_CALL = "=40x7qd"
CALLS = 512
CALLS_AT = HEADER_WORDS
NOTHING = -1  # as a peer, root, tag or count

# A call's STATE. An open call has no ENDED. ON_DEVICE ended when it was handed to a GPU.
WAITED_ON, POSTED, ONE_OF_SEVERAL, FAILED, FORGOTTEN, ON_DEVICE = range(6)

# As CallKind in report.proto.
COLLECTIVE, SEND, RECEIVE, STARTUP, LOCK = range(5)

# A group's words: the note of its members, the collectives begun in it, and its id.
GROUP_MEMBERS, GROUP_COLLECTIVES, GROUP_ID = range(3)
GROUP_WORDS = 3
GROUP_ENTRY = "=3q"
GROUPS = 2048
GROUPS_AT = CALLS_AT + CALLS * CALL_WORDS

# A message counter's words: the count, SEND or RECEIVE, the peer, and the group's id.
COUNTER_WORDS = 4
COUNTER_ENTRY = "=4q"
COUNTERS = 4096
COUNTERS_AT = GROUPS_AT + GROUPS * GROUP_WORDS
COUNTERS_END = COUNTERS_AT + COUNTERS * COUNTER_WORDS

# Each call has room for text that seldom repeats: its name, shape and error, a line each.
TEXT_BYTES = 320
TEXTS_START = COUNTERS_END * WORD

MAPPED_BYTES = TEXTS_START + CALLS * TEXT_BYTES
MAX_FILE_BYTES = 2 << 20


def text_start(slot: int) -> int:
    return TEXTS_START + (slot - CALLS_AT) // CALL_WORDS * TEXT_BYTES
