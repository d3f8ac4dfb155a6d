"""Reads files, folders, archives and standard input, each as a log or as a dump."""

from __future__ import annotations

import codecs
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from io import BufferedReader
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, cast

from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..bundle.layout import MANIFEST, VERDICT
from ..errors import HvdDebugError
from . import archives
from .dumps.reports import MAX_DUMP_BYTES, Dumps, is_dump
from .dumps.stacks import read_stacks
from .lines import as_rank
from .reader import MAX_LINE, LogReader

STANDARD_INPUT = Path("-")
MAX_FILES = 100_000
MAX_UNPACKED_BYTES = 8 << 30  # written to a temporary folder, for all archives together
MAX_NESTING = 3
MAX_STACKS_BYTES = 4 << 20  # only this much of a file's end is searched for stacks

_AGAIN = "Copy it again."
_READ_IN_PART = "It was read up to there."
_CHECK_THE_NAME = "Check its name and its permissions."
_NUMBER = re.compile(r"\d+")

# As in `rank.3/stderr` from `--output-filename`, or `train_rank3.log`.
_RANK_IN_NAME = re.compile(r"(?<![a-z])(?<!local[_-])(?<!node[_-])rank[._-]?(\d+)", re.IGNORECASE)
# logrotate's `job.log.2.gz` and `job.log-20310506`, and the kubelet's `0.log.20310506-070008`.
_ROTATED = re.compile(
    r"(.+?)[.-](?:(\d{1,4})|(20\d\d-?\d\d-?\d\d[\d_-]{0,9}))(?:\.[gbx]z2?|\.zst)?"
)
_CONTROL = re.compile(rb"[\x01-\x06\x0e-\x1a\x1c-\x1f]|(?<!\x00{16})\x00(?!\x00{16})")


class _File(NamedTuple):
    name: Path  # a member's begins with its archive's
    path: Path
    nesting: int = 0


def log_files(paths: Iterable[Path]) -> list[Path]:
    """The files that were named, and those in the folders."""
    files = []
    for path in paths:
        if path == STANDARD_INPUT or not path.is_dir():
            files.append(path)
            continue
        inside = list(islice((file for file in path.rglob("*") if file.is_file()), MAX_FILES + 1))
        if not inside or len(inside) > MAX_FILES:
            amount = f"more than {MAX_FILES:,}" if inside else "no"
            raise HvdDebugError(f"{path} holds {amount} files.", "Name the job's log files.")
        files += sorted(inside, key=_in_order)
    return list(dict.fromkeys(files))


def read_logs(files: list[Path], on_read: Callable[[int], None]) -> Snapshot:
    """Read the files as one job, and skip bad ones. `on_read` gets each chunk's size on disk."""
    with TemporaryDirectory(prefix="hvd-debug-") as folder:
        reading = _Reading(Path(folder), on_read)
        reading.read_files([_File(path, path) for path in files])
    if reading.problems and not reading.has_read:
        raise reading.problems[0]
    gaps = list(map(str, reading.problems))
    if len(gaps) > 10:
        gaps[10:] = [f"{len(gaps) - 10} more files could not be read."]
    snapshot = reading.dumps.snapshot()
    snapshot.output.MergeFrom(reading.reader.evidence())
    snapshot.output.gaps.extend(gaps)
    return snapshot


class _Reading:
    def __init__(self, folder: Path, on_read: Callable[[int], None]) -> None:
        self.reader = LogReader()
        self.dumps = Dumps(self.reader.journal)
        self.problems: list[HvdDebugError] = []
        self.has_read = False
        self._folder, self._on_read = folder, on_read
        self._unpacked_files = self._unpacked_bytes = 0
        self._sizes: dict[str, int] = {}  # one more than the highest rank among alike names

    def read_files(self, files: list[_File], is_one_of_many: bool = False) -> None:
        for file in files:
            alike = _NUMBER.sub("0", file.name.name)
            self._sizes[alike] = max(self._sizes.get(alike, 0), (_rank_of_dump(file.name) or 0) + 1)
        logs = _rotations(files)
        for parts in logs:
            try:
                self._read(parts, is_one_of_many or len(logs) > 1)
            except HvdDebugError as problem:
                self.problems.append(problem)

    def _read(self, parts: list[_File], is_one_of_many: bool) -> None:
        name, chunks = parts[-1].name, self._chunks(parts)
        first = next(chunks, b"")
        chunks = chain([first], chunks)
        if archives.is_archive(first):
            self.read_files(self._unpacked(parts[-1], chunks), is_one_of_many)
            return
        rank = _rank_of(name) if is_one_of_many else None
        self.reader.begin_file(rank, str(name) if is_one_of_many else "")
        if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            chunks = map(str.encode, codecs.iterdecode(chunks, "utf-16", "replace"))
            first = first.decode("utf-16", "replace").encode()
        if is_dump(first):
            self._read_dump(name, chunks)
        elif len(_CONTROL.findall(first[:4096])) > 16 + len(first[:4096]) // 32:
            raise HvdDebugError(f"{_name(name)} is not text.", "Give the job's output, or a dump.")
        else:
            self._read_log(chunks, rank)
        self.has_read |= bool(first)

    def _read_log(self, chunks: Iterator[bytes], rank: int | None) -> None:
        tail: deque[bytes] = deque(maxlen=MAX_STACKS_BYTES // MAX_LINE)
        for chunk in chunks:
            self.reader.feed(chunk)
            tail.append(chunk)
        # A saved file far more often lacks its last line end than ends within a number.
        if tail and not tail[-1].endswith(b"\n"):
            self.reader.feed(b"\n")
        self.dumps.add_stacks(read_stacks(b"".join(tail), rank))

    def _unpacked(self, archive: _File, chunks: Iterator[bytes]) -> list[_File]:
        """Members are written under names of ours, so that they can be read in any order."""
        name, files = _name(archive.name), []
        if archive.nesting >= MAX_NESTING:
            raise HvdDebugError(f"{name} is within too many archives.", "Unpack it.")
        try:
            with self._spool(chunks).open("rb") as whole:
                for member, content in archives.members(whole):
                    path = self._spool(iter(partial(content.read, MAX_LINE), b""))
                    files.append(_File(Path(f"{archive.name}/{member}"), path, archive.nesting + 1))
        except archives.DAMAGE_IN_ARCHIVE as error:
            self.problems.append(HvdDebugError(f"Cannot unpack all of {name}: {error}.", _AGAIN))
        if not files:
            raise HvdDebugError(f"{name} holds no files.", "Name the job's log files.")
        if {MANIFEST, VERDICT} <= {file.name.name for file in files}:
            raise HvdDebugError(f"{name} is a bundle.", "Use `hvd-debug show`.")
        return sorted(files, key=lambda file: _in_order(file.name))

    def _spool(self, chunks: Iterator[bytes]) -> Path:
        self._unpacked_files += 1
        if self._unpacked_files > MAX_FILES:
            raise ValueError(f"the archives hold more than {MAX_FILES:,} files")
        with (path := self._folder / str(self._unpacked_files)).open("wb") as file:
            for chunk in chunks:
                self._unpacked_bytes += file.write(chunk)
                if self._unpacked_bytes > MAX_UNPACKED_BYTES:
                    raise ValueError(f"that takes more than {MAX_UNPACKED_BYTES >> 30} GiB")
        return path

    def _read_dump(self, path: Path, chunks: Iterator[bytes]) -> None:
        data = b"".join(islice(chunks, MAX_DUMP_BYTES // MAX_LINE))
        try:
            if any(chunks):
                raise ValueError(f"it is larger than {MAX_DUMP_BYTES >> 20} MiB")
            self.dumps.add_file(data, _rank_of_dump(path), self._sizes[_NUMBER.sub("0", path.name)])
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            why = error if type(error) is ValueError else "it is damaged, or of an unknown layout"
            remedy = "Give the files as PyTorch or NCCL wrote them."
            raise HvdDebugError(f"Cannot read {_name(path)} as a dump: {why}.", remedy) from None

    def _chunks(self, parts: list[_File]) -> Iterator[bytes]:
        """A log's rotated parts as one. Only the last chunk is short, even from a pipe."""
        chunk = b""
        for data in chain.from_iterable(map(self._contents, parts)):
            if len(chunk := chunk + data) >= MAX_LINE:
                yield chunk[:MAX_LINE]
                chunk = chunk[MAX_LINE:]
        yield from filter(None, [chunk])

    def _contents(self, part: _File) -> Iterator[bytes]:
        """As much as can be read. A bad part does not cost the rest of its log."""
        name, done = _name(part.name), 0
        try:
            stdin = nullcontext(cast(BufferedReader, sys.stdin.buffer))
            with stdin if part.path == STANDARD_INPUT else part.path.open("rb") as file:
                # read1 hands over what a cut-off file still holds, where read would drop it.
                for data in iter(partial(archives.decompressed(file).read1, MAX_LINE), b""):
                    yield data
                    position = file.tell() if file.seekable() else done + len(data)
                    self._on_read(0 if part.nesting else position - done)
                    done = position
        except archives.DAMAGE as error:
            what, remedy = f"{name} is damaged or cut off.", _READ_IN_PART if done else _AGAIN
            if isinstance(error, OSError) and error.strerror:
                what, remedy = f"Cannot read {name}: {error.strerror}.", _CHECK_THE_NAME
            self.problems.append(HvdDebugError(what, remedy))


def _rotations(files: list[_File]) -> list[list[_File]]:
    """Each log's parts, oldest first. Numbers that begin at 0 are ranks, and not rotations."""
    names = {str(file.name) for file in files}
    logs: dict[str, list[tuple[int, str, _File]]] = {}
    for file in files:
        found = _ROTATED.fullmatch(str(file.name))
        if found and found[1] in names and f"{found[1]}.0" not in names:
            logs.setdefault(found[1], []).append((-int(found[2] or 1), found[3] or "", file))
        else:
            logs.setdefault(str(file.name), []).append((0, "", file))
    return [[file for *_, file in sorted(parts)] for parts in logs.values()]


def _name(path: Path) -> str:
    return "Standard input" if path == STANDARD_INPUT else str(path)


def _rank_of_dump(path: Path) -> int | None:
    """PyTorch appends the rank to a prefix of the user's choice. A renamed file may say `rank3`."""
    found = _RANK_IN_NAME.search(path.name) or re.search(r"(\d+)(?:\.[A-Za-z]+)*$", path.name)
    return as_rank(found[1]) if found else _rank_of(path)


def _rank_of(path: Path) -> int | None:
    found = _RANK_IN_NAME.search(path.name) or _RANK_IN_NAME.fullmatch(path.parent.name)
    return as_rank(found[1]) if found else None


def _in_order(name: Path) -> str:
    """Sorts rank 2 before rank 10."""
    return _NUMBER.sub(lambda number: number[0].zfill(20), str(name))
