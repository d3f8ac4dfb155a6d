"""The mapped file that layout.py describes, and the notes that are appended to it."""

from __future__ import annotations

import json
import mmap
import os

from . import layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class RingFile:
    def __init__(self, path: str) -> None:
        self._path: str | None = path
        self._notes: dict[str, int] = {}
        self._use(_create(path))

    def _use(self, memory: Any) -> None:
        self.memory = memory
        self.words = memoryview(memory).cast("q")
        self.times = memoryview(memory).cast("d")

    def note(self, value: object) -> int:
        """The offset of a note with this value."""
        line = json.dumps(value) + "\n"
        if line not in self._notes and self._path is not None:
            self._notes[line] = _append(self._path, line.encode())
        return self._notes.get(line, 0)

    def give_up(self, why: object) -> None:
        """Mark the recording as not to be trusted, and stop writing to it."""
        try:
            self.words[layout.OFF_AT] = layout.NOTHING
            self.words[layout.OFF_AT] = self.note((why if type(why) is str else repr(why))[:200])
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Send further writes to private memory. Wrappers that hold this ring stay installed."""
        self._path = None
        self._use(bytearray(layout.MAPPED_BYTES))


def _create(path: str) -> Any:
    """The file appears whole, and replaces the one from before an `exec`."""
    draft = path + ".new"
    descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
    try:
        # Touching a page that a full file system cannot supply would raise SIGBUS.
        os.posix_fallocate(descriptor, 0, layout.MAPPED_BYTES)
        memory = mmap.mmap(descriptor, layout.MAPPED_BYTES)
        memoryview(memory).cast("q")[layout.MAGIC_AT] = layout.MAGIC
        os.rename(draft, path)
    finally:
        os.close(descriptor)
        if os.access(draft, os.F_OK):
            os.unlink(draft)
    return memory


def _append(path: str, line: bytes) -> int:
    # Opened anew each time: a job may close descriptors that it does not know, and reuse them.
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
    try:
        written = os.write(descriptor, line)
        end = os.lseek(descriptor, 0, os.SEEK_CUR)
    finally:
        os.close(descriptor)
    if written < len(line) or end > layout.MAX_FILE_BYTES:
        raise OSError("no room for more call sites and groups")
    return end - written
