"""Keeps text from a job, a log or a bundle inert on a terminal."""

from __future__ import annotations


def printable(text: str) -> str:
    """The text on one line, with control characters written as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
