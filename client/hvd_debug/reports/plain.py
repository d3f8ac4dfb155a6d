"""Makes any text safe to print: free of control characters, and within the stream's encoding."""

from __future__ import annotations

import codecs
import io
import os
from contextlib import suppress
from typing import IO, NamedTuple

_NARROWEST = 40
_ERRORS = "hvd_debug.ascii"
_IN_ASCII = {"…": "...", "→": "->", "├": "|", "└": "`", "│": "|", "─": "-", "·": "-"}


class Terminal(NamedTuple):
    width: int | None = None  # None for a file or a pipe, where whole lines are easier to search
    has_colour: bool = False
    encoding: str = "utf-8"


def terminal_of(file: IO[str]) -> Terminal:
    width = 0
    with suppress(OSError, ValueError):
        width = int(os.environ.get("COLUMNS") or os.get_terminal_size(file.fileno()).columns)
    return Terminal(
        max(width, _NARROWEST) if width > 0 else None,
        file.isatty() and not os.environ.get("NO_COLOR"),
        getattr(file, "encoding", None) or "utf-8",
    )


def printable(text: str) -> str:
    """The text on one line, with control characters written as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def encodable(text: str, encoding: str) -> str:
    """The text as a stream of this encoding writes it after `accept_any_text`."""
    return text.encode(encoding, _ERRORS).decode(encoding)


def accept_any_text(*streams: IO[str] | None) -> None:
    """Make the streams write what their encoding lacks in ASCII, as under a Latin-1 locale."""
    for stream in streams:
        if isinstance(stream, io.TextIOWrapper) and stream.errors != _ERRORS:
            stream.reconfigure(errors=_ERRORS)


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    lacking = error.object[error.start : error.end]
    return "".join(_IN_ASCII.get(c) or ascii(c)[1:-1] for c in lacking), error.end


codecs.register_error(_ERRORS, _in_ascii)
