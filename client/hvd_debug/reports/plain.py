"""Makes any text safe to print: free of control characters, and within the stream's encoding."""

from __future__ import annotations

import codecs
import io
from typing import IO

_ERRORS = "hvd_debug.ascii"
_IN_ASCII = {"…": "...", "→": "->", "├": "|", "└": "`", "│": "|", "─": "-", "·": "-"}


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
