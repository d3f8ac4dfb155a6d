"""The files in a bundle, and the limits within which one is read."""

from __future__ import annotations

FORMAT = 1

MANIFEST = "manifest.json"
SUMMARY = "summary.txt"
VERDICT = "verdict.json"
# The snapshot is split into lines so that it is read a small piece at a time.
SNAPSHOT = "snapshot.json"
RANKS = "ranks.jsonl"
PARTS = "parts.jsonl"

MIB = 1 << 20
MOST_FILES = 100
MOST_UNPACKED_BYTES = 512 * MIB
MOST_LINE_BYTES = 16 * MIB
# Reading costs time and memory by the value, and `{},` is only three bytes.
MOST_LINES = 200_000
MOST_OBJECTS = 3_000_000
MOST_VALUES = 30_000_000
MOST_NESTING = 32
# The diagnosis keeps a bit for each rank in each report and group.
MOST_RANK_BITS = 1 << 33
