"""Feeds files, folders and standard input to a reader."""

from __future__ import annotations

import gzip
import re
import sys
import zlib
from collections.abc import Callable, Iterable
from io import BufferedReader
from itertools import islice
from pathlib import Path
from typing import cast

from hvd_debug_proto.output_pb2 import OutputEvidence

from ..errors import HvdDebugError
from .lines import as_rank
from .reader import MAX_LINE, LogReader

STANDARD_INPUT = Path("-")
MAX_FILES = 100_000

# As in `rank.3/stderr` from `--output-filename`, or `train_rank3.log`.
_RANK_IN_NAME = re.compile(r"(?<![a-z])(?<!local[_-])(?<!node[_-])rank[._-]?(\d+)", re.IGNORECASE)
_NOT_A_LOG = {
    (b"PK\x03\x04",): ("is a zip file", "Unpack it, or use `hvd-debug show` if it is a bundle."),
    (b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): (
        "is compressed, and not with gzip",
        "Unpack it into `hvd-debug logs -`.",
    ),
    (b"\xff\xfe", b"\xfe\xff"): ("is in UTF-16", "Convert it with `iconv -f UTF-16 -t UTF-8`."),
}


def log_files(paths: Iterable[Path]) -> list[Path]:
    """The files that were named, and those in the folders, with rank 2 before rank 10."""
    files = []
    for path in paths:
        if path == STANDARD_INPUT or not path.is_dir():
            files.append(path)
            continue
        inside = list(islice((file for file in path.rglob("*") if file.is_file()), MAX_FILES + 1))
        if not inside or len(inside) > MAX_FILES:
            amount = f"more than {MAX_FILES:,}" if inside else "no"
            raise HvdDebugError(f"{path} holds {amount} files.", "Name the job's log files.")
        files += sorted(inside, key=lambda file: re.sub(r"\d+", _padded, str(file)))
    return list(dict.fromkeys(files))


def read_logs(files: list[Path], on_read: Callable[[int], None]) -> OutputEvidence:
    """`on_read` is told of each chunk's size on disk. One bad file does not cost the others."""
    reader = LogReader()
    problems = []
    for path in files:
        reader.begin_file(_rank_of(path) if len(files) > 1 else None)
        try:
            _read_file(path, reader, on_read)
        except HvdDebugError as problem:
            problems.append(problem)
    if len(problems) == len(files):
        raise problems[0]
    for skipped in problems[:10]:
        reader.note_gap(str(skipped))
    if len(problems) > 10:
        reader.note_gap(f"{len(problems) - 10} more files could not be read.")
    return reader.evidence()


def _read_file(path: Path, reader: LogReader, on_read: Callable[[int], None]) -> None:
    try:
        if path == STANDARD_INPUT:
            _read_stream(cast(BufferedReader, sys.stdin.buffer), "Standard input", reader, on_read)
        else:
            with path.open("rb") as file:
                _read_stream(file, str(path), reader, on_read)
    except OSError as error:
        raise HvdDebugError(
            f"Cannot read {path}: {error.strerror}.", "Check its name and its permissions."
        ) from None


def _read_stream(
    file: BufferedReader, name: str, reader: LogReader, on_read: Callable[[int], None]
) -> None:
    start = file.peek(8)
    for signatures, (problem, remedy) in _NOT_A_LOG.items():
        if start.startswith(signatures):
            raise HvdDebugError(f"{name} {problem}.", remedy)
    source = gzip.GzipFile(fileobj=file) if start.startswith(b"\x1f\x8b") else file
    done = 0
    try:
        # read1 hands over what a cut-off gzip file still holds, where read would drop it.
        while chunk := source.read1(MAX_LINE):
            reader.feed(chunk)
            position = file.tell() if file.seekable() else done + len(chunk)
            on_read(position - done)
            done = position
    except (EOFError, zlib.error, gzip.BadGzipFile):
        problem = f"{name} is a damaged or cut-off gzip file."
        if not done:
            raise HvdDebugError(problem, "Copy it again.") from None
        reader.note_gap(f"{problem} It was read up to the damage.")


def _rank_of(path: Path) -> int | None:
    found = _RANK_IN_NAME.search(path.name) or _RANK_IN_NAME.fullmatch(path.parent.name)
    return as_rank(found[1]) if found else None


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(20)
