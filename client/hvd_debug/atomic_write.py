"""Writes a file atomically, so that a reader never sees half of it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from .errors import HvdDebugError


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file of mode 0600. It is renamed to `path` on success, or removed."""
    try:
        if path.exists() and not path.is_file():
            # A rename would replace a pipe, or /dev/null itself.
            with path.open("wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        descriptor, draft = tempfile.mkstemp(".part", ".hvd-debug-", target.parent)
        try:
            with open(descriptor, "wb") as file:
                yield file
                file.flush()
                os.fsync(descriptor)  # NFS reports a full disk only now
            os.replace(draft, target)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise HvdDebugError(
            f"Cannot write {path}: {error.strerror or error}.",
            "Choose a file in a folder that you can write to and that has free space.",
        ) from error
