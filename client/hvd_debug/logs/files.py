"""Reads files, folders and standard input, each as a log or as a dump."""

from __future__ import annotations

import gzip
import json
import logging
import re
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from io import BufferedReader
from itertools import chain, islice
from pathlib import Path
from typing import cast

from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..errors import HvdDebugError
from .dumps import plain_pickle
from .dumps.reports import Dumps
from .dumps.stacks import read_stacks
from .lines import as_rank
from .reader import MAX_LINE, LogReader

STANDARD_INPUT = Path("-")
MAX_FILES = 100_000
MAX_DUMP_BYTES = 16 << 20
MAX_STACKS_BYTES = 4 << 20  # only this much of a file's end is searched for stacks

_log = logging.getLogger(__name__)
_FENCE = re.compile(rb"(?:\xef\xbb\xbf)?\s*```\w{0,9}(.*)```\s*", re.DOTALL)  # Markdown's
# A pickled dictionary, or JSON that begins as Flight Recorder's or NCCL's RAS report does.
_DUMP = re.compile(
    rb"\x80[\x02-\x05](?:\x95.{8})?\}|(?:\xef\xbb\xbf)?\s*(?:```\w*\s*)?\{\s*"
    rb'(?:"(?:version|comm_lib_version)": ?"[^"]*",\s*){0,2}'
    rb'"(?:entries|pg_config|pg_status|nccl_comm_state|nccl_version)"',
    re.DOTALL,
)
_NUMBER = re.compile(r"\d+")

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
        files += sorted(inside, key=lambda file: _NUMBER.sub(_padded, str(file)))
    return list(dict.fromkeys(files))


def read_logs(files: list[Path], on_read: Callable[[int], None]) -> Snapshot:
    """Read the files as one job, and skip bad ones. `on_read` gets each chunk's size on disk."""
    reading = _Reading(files, on_read)
    problems = []
    for path in files:
        try:
            reading.read_file(path)
        except HvdDebugError as problem:
            _log.info("skipped: %s", problem)
            problems.append(problem)
    if len(problems) == len(files):
        raise problems[0]
    for skipped in problems[:10]:
        reading.reader.note_gap(str(skipped))
    if len(problems) > 10:
        reading.reader.note_gap(f"{len(problems) - 10} more files could not be read.")
    snapshot = reading.dumps.snapshot()
    snapshot.output.MergeFrom(reading.reader.evidence())
    return snapshot


class _Reading:
    def __init__(self, files: list[Path], on_read: Callable[[int], None]) -> None:
        self.reader, self.dumps = LogReader(), Dumps()
        self._files, self._on_read = files, on_read

    def read_file(self, path: Path) -> None:
        try:
            if path == STANDARD_INPUT:
                self._read(path, self._chunks(cast(BufferedReader, sys.stdin.buffer), path))
            else:
                with path.open("rb") as file:
                    self._read(path, self._chunks(file, path))
        except OSError as error:
            raise HvdDebugError(
                f"Cannot read {path}: {error.strerror}.", "Check its name and its permissions."
            ) from None

    def _read(self, path: Path, chunks: Iterator[bytes]) -> None:
        is_one_of_many = len(self._files) > 1
        rank = _rank_of(path) if is_one_of_many else None
        self.reader.begin_file(rank, str(path) if is_one_of_many else "")
        first = next(chunks, b"")
        if _DUMP.match(first):
            self._read_dump(path, chain([first], chunks))
            return
        tail: deque[bytes] = deque()
        size = 0
        for chunk in chain([first], chunks):
            self.reader.feed(chunk)
            tail.append(chunk)
            size += len(chunk)
            while size > MAX_STACKS_BYTES:
                size -= len(tail.popleft())
        self.dumps.add_stacks(read_stacks(b"".join(tail), rank))

    def _read_dump(self, path: Path, chunks: Iterator[bytes]) -> None:
        data = bytearray()
        try:
            for chunk in chunks:
                data += chunk
                if len(data) > MAX_DUMP_BYTES:
                    raise ValueError(f"it is larger than {MAX_DUMP_BYTES >> 20} MiB")
            if fenced := _FENCE.fullmatch(data):
                data = bytearray(fenced[1])
            dump = plain_pickle.load(bytes(data)) if data[0] == 0x80 else json.loads(data)
            if "communicators" in dump:
                self.reader.read_ras_report(dump)
            elif not {"entries", "pg_config"} & dump.keys():
                raise ValueError("it is not from Flight Recorder")
            elif (rank := _rank_of_dump(path)) is None:
                raise ValueError("its name does not end in its rank, as `trace_3` does")
            else:
                self.dumps.add_flight_recorder(dump, rank, self._size_by_names(path))
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            why = error if type(error) is ValueError else "it is damaged, or of an unknown layout"
            raise HvdDebugError(
                f"Cannot read {_name(path)} as a dump: {why}.",
                "Give the files as PyTorch or NCCL wrote them.",
            ) from None

    def _size_by_names(self, path: Path) -> int:
        """One more than the highest rank among the files that are named like this one."""
        return self._sizes[_NUMBER.sub("0", path.name)]

    @cached_property
    def _sizes(self) -> dict[str, int]:
        ranks = sorted((_rank_of_dump(path) or 0, path.name) for path in self._files)
        return {_NUMBER.sub("0", name): rank + 1 for rank, name in ranks}

    def _chunks(self, file: BufferedReader, path: Path) -> Iterator[bytes]:
        start = file.peek(8)
        for signatures, (problem, remedy) in _NOT_A_LOG.items():
            if start.startswith(signatures):
                raise HvdDebugError(f"{_name(path)} {problem}.", remedy)
        source = gzip.GzipFile(fileobj=file) if start.startswith(b"\x1f\x8b") else file
        done = 0
        try:
            # read1 hands over what a cut-off gzip file still holds, where read would drop it.
            while chunk := source.read1(MAX_LINE):
                yield chunk
                position = file.tell() if file.seekable() else done + len(chunk)
                self._on_read(position - done)
                done = position
        except (EOFError, zlib.error, gzip.BadGzipFile):
            problem = f"{_name(path)} is a damaged or cut-off gzip file."
            if not done:
                raise HvdDebugError(problem, "Copy it again.") from None
            self.reader.note_gap(f"{problem} It was read up to the damage.")


def _name(path: Path) -> str:
    return "Standard input" if path == STANDARD_INPUT else str(path)


def _rank_of_dump(path: Path) -> int | None:
    """PyTorch appends the rank to a prefix of the user's choice. A renamed file may say `rank3`."""
    found = _RANK_IN_NAME.search(path.name) or re.search(r"(\d+)(?:\.[A-Za-z]+)*$", path.name)
    return as_rank(found[1]) if found else _rank_of(path)


def _rank_of(path: Path) -> int | None:
    found = _RANK_IN_NAME.search(path.name) or _RANK_IN_NAME.fullmatch(path.parent.name)
    return as_rank(found[1]) if found else None


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(20)
