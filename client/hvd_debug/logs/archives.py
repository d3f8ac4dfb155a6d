"""Opens compressed files and archives, by their first bytes and whatever their names."""

from __future__ import annotations

import bz2
import gzip
import lzma
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from io import BufferedReader
from typing import IO, Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# What the libraries raise for a damaged file. zipfile raises RuntimeError for a password.
DAMAGE = (EOFError, OSError, RuntimeError, ValueError, zlib.error, lzma.LZMAError, zstd.ZstdError)
DAMAGE_IN_ARCHIVE = (*DAMAGE, tarfile.TarError, zipfile.BadZipFile)
_FORMATS = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma, b"\x28\xb5\x2f\xfd": zstd}


def decompressed(file: BufferedReader) -> Any:
    start = file.peek(8)
    return next(
        (one.open(file) for magic, one in _FORMATS.items() if start.startswith(magic)), file
    )


def is_archive(start: bytes) -> bool:
    return start.startswith(b"PK\x03\x04") or start[257:262] == b"ustar"


def members(file: BufferedReader) -> Iterator[tuple[str, IO[bytes]]]:
    """The plain files in a zip or tar file. Links are not followed."""
    if file.peek(2).startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                if not entry.is_dir():
                    yield entry.filename, archive.open(entry)
    else:
        with tarfile.open(fileobj=file, mode="r|") as tar:
            for member in tar:
                if member.isfile() and (content := tar.extractfile(member)):
                    yield member.name, content
