"""The ring file, as the recorder writes it and probes/recording.py reads it.

    header | calls | groups | texts | notes

All but the notes is mapped, and made of native 8-byte words. Notes are lines of JSON, appended
once each and referred to by their offset; 0 refers to none. Times are CLOCK_MONOTONIC seconds.
"""

from __future__ import annotations

import struct

WORD = 8

# The header's words.
MAGIC_AT, STARTED_AT, OFF_AT = range(3)
HEADER_WORDS = 8
MAGIC = int.from_bytes(b"hvdring1", "little")

# A call's words. BEGAN is written last, so a half-written call reads as an empty slot.
ENDED, POLLED, STATE, TEXT_SIZE, PLACE, GROUP, SEQUENCE, PEER, TAG, DTYPE, BEGAN = range(11)
ROOT, COUNT = PEER, TAG  # a collective's use of those two
CALL_WORDS = 11
CALL = struct.Struct("=ddqqqqqqqqd")
NEW_CALL = struct.Struct("=32xqqqqqqd")
CALLS = 512
CALLS_AT = HEADER_WORDS
NOTHING = -1  # as a peer, root, tag or count

# A call's STATE. An open call has no ENDED. ON_DEVICE ended when it was handed to a GPU.
WAITED_ON, POSTED, ONE_OF_SEVERAL, FAILED, FORGOTTEN, ON_DEVICE = range(6)

# As CallKind in report.proto.
COLLECTIVE, SEND, RECEIVE, STARTUP = range(4)

# A group's words: the note of its members, the collectives begun in it, and its id.
GROUP_MEMBERS, GROUP_COLLECTIVES, GROUP_ID = range(3)
GROUP_WORDS = 3
GROUP_ENTRY = struct.Struct("=qqq")
GROUPS = 2048
GROUPS_AT = CALLS_AT + CALLS * CALL_WORDS
GROUPS_END = GROUPS_AT + GROUPS * GROUP_WORDS

# Each call has room for text that seldom repeats: its name, shape and error, a line each.
TEXT_BYTES = 320
TEXTS_START = GROUPS_END * WORD

MAPPED_BYTES = TEXTS_START + CALLS * TEXT_BYTES
MAX_FILE_BYTES = 8 << 20


def text_start(slot: int) -> int:
    return TEXTS_START + (slot - CALLS_AT) // CALL_WORDS * TEXT_BYTES
