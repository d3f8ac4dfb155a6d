"""Finds the first line that looks like an error, to quote when no rule has read anything."""

from __future__ import annotations

import re

from .word_search import WordSearch
from .wrappers import unwrap

# A log may print a word such as `error:` on every line, as a metric. Then the search is given up.
MAX_CANDIDATES = 2000

_LONG_PREFIX = 200
_WORDS = ["ERROR", "FATAL", "CRITICAL", "rror: ", "rror in ", "atal ", "failed with"]
_SEARCH = WordSearch([*_WORDS, "Assertion", "Aborted", "panic"])
_ERROR = re.compile(
    r"(?<![\w=./-])(?:ERROR|FATAL|CRITICAL)(?![\w=])"
    r"|\b(?:[Ee]rror: +(?![-+]?\d|nan|inf|tensor\()\S|Error in |[Ff]atal (?:error|signal))"
    r"|\bfailed with |Assertion .{1,300} failed|\bAborted\b|\bpanic(?::|ked)"
)
_HARMLESS = re.compile(r"(?<!NCCL )\bWARN(?:ING)?\b|\bINFO\b|\bDEBUG\b|Warning: |[Rr]etrying")


class FirstErrorLine:
    def __init__(self) -> None:
        self.text = ""
        self._candidates = 0

    def read(self, lines: bytes) -> None:
        if self.text or self._candidates >= MAX_CANDIDATES:
            return
        end = 0
        for at in _SEARCH.offsets(lines):
            if at < end:
                continue
            if self._candidates >= MAX_CANDIDATES:
                return
            self._candidates += 1
            end = lines.find(b"\n", at) + 1 or len(lines)
            line = unwrap(lines[lines.rfind(b"\n", 0, at) + 1 : end])
            text = f"{line.text} {line.level}"
            found = _ERROR.search(text)
            if found and not _HARMLESS.search(text):
                # Drop only a long prefix: it may hold the name by which a secret is redacted.
                is_far = _LONG_PREFIX < found.start() < len(line.text)
                self.text = line.text[found.start() if is_far else 0 :]
                return
