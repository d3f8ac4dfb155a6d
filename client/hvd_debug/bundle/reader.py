"""Reads an untrusted bundle: nothing is unpacked to disk, and every step is bounded."""

from __future__ import annotations

import io
import json
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeVar

from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import Message

from hvd_debug_proto.report_pb2 import Parts, RankReport
from hvd_debug_proto.snapshot_pb2 import Incident, Snapshot

from ..errors import HvdDebugError
from . import layout
from .checks import InvalidData, check
from .json_form import from_json
from .upgrade import upgrade

_M = TypeVar("_M", bound=Message)
_DATA = (layout.SNAPSHOT, layout.RANKS, layout.PARTS)
# What zipfile raises for damage. RuntimeError includes encryption and unknown zip features.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)


def read_bundle(path: Path) -> Snapshot:
    with _opened(path) as archive:
        _check_size(archive, layout.share_of_limits(path.stat().st_size))
        snapshot = _snapshot(archive)
        check(snapshot)
        upgrade(snapshot)
    return snapshot


def read_incident(path: Path) -> Incident | None:
    """Reads only the manifest, however large the bundle is."""
    with _opened(path) as archive:
        fields = _manifest(archive).get(layout.INCIDENT)
        return _parse(json.dumps(fields).encode(), layout.MANIFEST, Incident) if fields else None


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    """Turns damage that is met, also within the `with` block, into an error for the user."""
    try:
        if path.exists() and not path.is_file():
            raise HvdDebugError(f"{path} is not a file.", "Give the path of a bundle's .zip file.")
        file = _SmallReads(io.FileIO(path))
    except OSError as error:
        raise HvdDebugError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            _check_listing(archive)
            _check_format(archive, path)
            yield archive
    except InvalidData as error:
        raise HvdDebugError(
            f"{path} is not a usable bundle: {error}.",
            "Ask for the file just as `hvd-debug bundle` or `hvd-debug run` wrote it.",
        ) from error
    except _DAMAGE as error:
        raise HvdDebugError(
            f"{path} is cut off, damaged or not a zip file.",
            "Copy or download it again; for a job's log, use `hvd-debug logs`.",
        ) from error


class _SmallReads(io.BufferedReader):
    """Refuses a huge read: zipfile loads the whole list of files before we can count them."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > 2 * layout.MIB:
            raise InvalidData(f"it lists more than {layout.MAX_FILES} files")
        return super().read(size)


def _check_listing(archive: zipfile.ZipFile) -> None:
    entries = archive.infolist()
    if len(entries) > layout.MAX_FILES:
        raise InvalidData(f"it lists more than {layout.MAX_FILES} files")
    for entry in entries:
        if re.search(r"^[/\\]|^\w:|(^|[/\\])\.\.($|[/\\])", entry.filename):
            raise InvalidData(f"the name {entry.filename[:80]!r} leads out of its folder")
        # zipfile puts no bound on what the other methods unpack in one step.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InvalidData("it is not compressed with Deflate")
    if len(set(archive.namelist())) < len(entries):
        raise InvalidData("it holds two files of the same name")


def _manifest(archive: zipfile.ZipFile) -> dict[str, Any]:
    return _object(_whole(archive, layout.MANIFEST), layout.MANIFEST)


def _check_format(archive: zipfile.ZipFile, path: Path) -> None:
    version = _manifest(archive).get("format")
    if type(version) is not int or not 0 < version < 1 << 31:
        raise InvalidData(f"{layout.MANIFEST} names no format")
    if version > layout.FORMAT:
        raise HvdDebugError(
            f"{path} is in bundle format {version}, which is newer than this hvd-debug reads.",
            f"Upgrade hvd-debug, or read {layout.SUMMARY} inside the zip.",
        )


def _check_size(archive: zipfile.ZipFile, share: float) -> None:
    """Refuses an oversized bundle by counting its punctuation: parsing it could take minutes."""
    for_its_size = ", the limit for a file of its size" if share < 1 else ""
    # zipfile never yields more than the size that is listed.
    max_bytes = int(layout.MAX_UNPACKED_BYTES * share)
    if sum(entry.file_size for entry in archive.infolist()) > max_bytes:
        raise InvalidData(f"it unpacks to more than {max_bytes // layout.MIB} MiB{for_its_size}")
    limits = [
        ("lines", b"\n", 1, int(layout.MAX_LINES * share), for_its_size),
        ("objects", b"{", 1, int(layout.MAX_OBJECTS * share), for_its_size),
        ("strings", b'"', 2, int(layout.MAX_STRINGS * share), for_its_size),
        ("values", b",[", 1, layout.MAX_VALUES, ""),
    ]
    counts: Counter[str] = Counter()
    readers = [partial(_open(archive, name).read, layout.MIB) for name in _DATA]
    for chunk in chain.from_iterable(iter(read, b"") for read in readers):
        for what, marks, marks_each, limit, note in limits:
            counts[what] += sum(map(chunk.count, marks))
            if counts[what] > limit * marks_each:
                raise InvalidData(f"it holds more than {limit:,} {what}{note}")


def _snapshot(archive: zipfile.ZipFile) -> Snapshot:
    snapshot = _parse(_whole(archive, layout.SNAPSHOT), layout.SNAPSHOT, Snapshot)
    for line in _lines(archive, layout.RANKS):
        snapshot.reports.add().CopyFrom(_parse(line, layout.RANKS, RankReport))
    for line in _lines(archive, layout.PARTS):
        snapshot.parts.MergeFrom(_parse(line, layout.PARTS, Parts))
    return snapshot


def _open(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    if name not in archive.namelist():
        raise InvalidData(f"it has no {name}")
    member: Any = archive.open(name)
    return io.BufferedReader(member)  # its own `readline` is slow


def _whole(archive: zipfile.ZipFile, name: str) -> bytes:
    return _bounded(_open(archive, name).read, name)


def _lines(archive: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    return iter(partial(_bounded, _open(archive, name).readline, f"a line of {name}"), b"")


def _bounded(read: Callable[[int], bytes], what: str) -> bytes:
    if len(data := read(layout.MAX_LINE_BYTES + 1)) > layout.MAX_LINE_BYTES:
        raise InvalidData(f"{what} is longer than {layout.MAX_LINE_BYTES // layout.MIB} MiB")
    return data


def _object(text: bytes, name: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except RecursionError:
        raise InvalidData(f"{name} is nested too deeply") from None
    except ValueError:
        raise InvalidData(f"{name} is not valid JSON") from None
    if not isinstance(value, dict):
        raise InvalidData(f"{name} does not hold a JSON object")
    return value


def _parse(text: bytes, name: str, kind: type[_M]) -> _M:
    with suppress(Exception):  # the library's parser then does better, or says what is wrong
        return from_json(text, kind)
    fields = _object(text, name)
    try:
        return ParseDict(
            fields, kind(), ignore_unknown_fields=True, max_recursion_depth=layout.MAX_NESTING
        )
    # Which of these a wrong type raises depends on the version of protobuf.
    except (ParseError, TypeError, ValueError, OverflowError, SystemError) as error:
        raise InvalidData(
            f"{name} does not fit the format ({str(error)[:120].rstrip('.')})"
        ) from None
