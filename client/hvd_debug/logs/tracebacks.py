"""Uncaught Python and C++ exceptions, with the innermost frame of the user's code."""

from __future__ import annotations

import re
import string
from dataclasses import dataclass, field
from typing import Any, Optional

from hvd_debug_proto.output_pb2 import Error, LoggedFailure

from ..diagnosis.error_kinds import PEER, TIME_OUT, classify, states_the_error
from .journal import MAX_QUOTE, FailureKey, Journal
from .lines import Line
from .progress import MAX_PROCESSES, SIGNS_NEEDED, remember

TRACEBACK_CUES = (
    "Traceback (",
    "Error: ",
    "Error (see",
    "Exception",
    "above exception",
    "what():",
    "Logging error",
    "Error in atexit",
)
# A traceback is given up after this many lines, anybody's, that hold no frame.
MAX_STRAY_LINES = 200
LINES_KEPT = 40
# An error's message is followed for this many lines, anybody's.
MESSAGE_LINES = 16

_NAME_END = r"(?=: |:?\s*$| \(see above)"
# Each branch begins with a plain character, which lets `re` skip ahead.
_LANDMARK = re.compile(
    r"Traceback \((?P<start>most recent call last)\)"
    r'|File "(?P<file>[^"]{1,500})", line (?P<line>\d{1,9}), in (?P<function>[\w<>.]{1,200})'
    r"|above exception(?P<chained>, another| was the direct)"
    r"|Exception ignored |Exception in thread|Logging error ---|Error in atexit"
    r"|what\(\):(?P<native> +)"
    rf"|Error{_NAME_END}|Exception{_NAME_END}|KeyboardInterrupt{_NAME_END}"
)
_NAME_CHARACTERS = string.ascii_letters + string.digits + "._"
# After these, an exception's name is source code or part of a sentence.
_NOT_RAISED_AFTER = ("raise ", "except ", '"', "'", "`", "(", "/")
_BARE_EXCEPTION = re.compile(
    r"(?:[a-z_]\w{0,40}\.){1,8}[A-Z][a-z]\w{1,40}(?:: .*)?|socket\.\w{1,20}: .*|StopIteration:? ?"
)
_ONLY_PREFIXES = re.compile(r"(?:\s|\d{1,7}: |\[[^\]]{1,80}\]:?|\([^)]{1,80}\)|E {2})*")
LIBRARY_FILE = re.compile(r"(?:site|dist)-packages|/lib(?:64)?/python\d|^<|hvd_debug|\.pyx$")
# In a log without line ends, this is what most often follows an exception's message.
_NEXT_LINE = re.compile(r" (?:-{20}|={20}|Traceback \(most|During handling|The above exception)")
_TENSORFLOW_WRAPPER = re.compile(r"(?:Graph execution error:|root error\(s\) found\.) *$")
_LOG_LEVEL = re.compile(r"\b(?:ERROR|WARN(?:ING)?|INFO)\b")
_ANNOUNCES = re.compile(r"(?i)(?:error|exception|reason|cause|detail).*:$")
# A message that only gives a code, or points elsewhere.
_VAGUE = re.compile(r"(?i)error code|inner error|for details")

_Printer = tuple[Optional[int], str]


@dataclass
class _Traceback:
    """What one process has printed of a traceback."""

    lines: list[str] = field(default_factory=list)
    is_ignored: bool = False  # Python only prints it
    handled: FailureKey | None = None  # the exception during which this one was raised
    is_logged: bool = False  # a logger printed it, so somebody has caught it
    has_frames: bool = False
    frame: tuple[str, int, str] = ("", 0, "")
    library_files: set[str] = field(default_factory=set)  # below that frame
    expires: int = 0  # the count of lines at which it is given up

    def add(self, text: str) -> None:
        self.lines = [*self.lines[1 - LINES_KEPT :], text if len(text) <= MAX_QUOTE else "…"]


@dataclass
class _Raised:
    """An error that has been recorded by its first line, and whose reason may yet follow."""

    key: FailureKey
    text: str
    line: Line
    trace: _Traceback
    last_line: str
    is_wrapper: bool  # TensorFlow quotes a whole stack between the type and the real message


class Tracebacks:
    """Follows each process's traceback to its last line."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._open: dict[_Printer, _Traceback] = {}
        self._raised: dict[_Printer, _Raised] = {}
        self._lines = self._frames_expire = self._reasons_expire = 0

    @property
    def listening(self) -> bool:
        return self._lines < max(self._reasons_expire, self._frames_expire if self._open else 0)

    def read(self, line: Line, cued: bool) -> bool:
        """Returns whether the line is a part of a traceback."""
        self._lines += line.weight
        printer = line.printer, line.source
        raised, trace = self._raised.get(printer), self._open.get(printer)
        if raised and self._lines <= raised.trace.expires and self._read_reason(line, raised):
            return True
        if trace and self._lines <= trace.expires:
            trace.add(line.body)
        else:
            self._open.pop(printer, None)
        end = 0
        for mark in _LANDMARK.finditer(line.text) if cued or printer in self._open else ():
            if mark.start() >= end:
                is_name = mark[0] in ("Error", "Exception", "KeyboardInterrupt") or mark["native"]
                read = self._read_exception if is_name else self._read_landmark
                end = read(mark, line, printer)
        has_frames = printer in self._open and self._open[printer].has_frames
        # Not every exception is named ...Error, but source lines are indented and it is not.
        if has_frames and not end and _BARE_EXCEPTION.fullmatch(line.body):
            self._raise(line.body, line, self._open.pop(printer))
        return has_frames

    def _read_landmark(self, mark: re.Match[str], line: Line, printer: _Printer) -> int:
        """Returns how far the line has been read."""
        trace = self._open.get(printer) or _Traceback()
        if mark["start"]:
            is_logged = bool(_LOG_LEVEL.search(line.text, 0, min(mark.start(), 200)))
            trace = _Traceback([], trace.is_ignored, trace.handled, is_logged)
        elif file := mark["file"]:
            trace.has_frames = True
            trace.is_ignored |= mark["function"] == "_run_finalizers"  # of multiprocessing
            if not LIBRARY_FILE.search(file):
                trace.frame = (file, int(mark["line"]), mark["function"])
                trace.library_files = set()
            elif len(trace.library_files) < MAX_STRAY_LINES:
                trace.library_files.add(file)
                self._journal.note_libraries(file)
        elif mark["chained"]:
            trace.handled = self._raised[printer].key if printer in self._raised else None
        else:
            trace.is_ignored = True
        if not trace.lines:
            trace.add(line.body)
        trace.expires = self._frames_expire = self._lines + MAX_STRAY_LINES
        remember(self._open, printer, trace, MAX_PROCESSES)
        return mark.end()

    def _read_exception(self, mark: re.Match[str], line: Line, printer: _Printer) -> int:
        start = mark.end() if mark["native"] else _start_of_name(mark)
        if start is None:
            return mark.end()
        text = _NEXT_LINE.split(line.text[start : start + 1000], maxsplit=1)[0]
        if mark["native"] or printer in self._open or _stands_alone(line, start, text):
            self._raise(text, line.at(start), self._open.pop(printer, _Traceback()))
            return max(start + len(text), mark.end())
        return mark.end()

    def _read_reason(self, line: Line, raised: _Raised) -> bool:
        """Record the error again if this line is its reason, as after NCCL's `Last error:`."""
        text, reason, trace = line.body, line.body.strip(), raised.trace
        if raised.is_wrapper and "Traceback (" not in text:
            trace.add(text)
            if text.startswith("  File "):
                self._await_reason(trace, MAX_STRAY_LINES)
            if states_the_error(text):
                self._journal.retract(raised.key)
                self._raise(f"{raised.text.partition(':')[0]}: {reason}", line, trace)
            return True
        if not reason or "most recent call" in reason:
            trace.expires = 0
            return False
        is_announced, raised.last_line = _ANNOUNCES.search(raised.last_line[-MAX_QUOTE:]), reason
        is_telling = _VAGUE.search(raised.text) and (TIME_OUT.search(text) or PEER.search(text))
        if not (is_announced or is_telling) or reason.endswith(":"):
            return False
        self._journal.retract(raised.key)
        # The first line is cut at a space, as half a secret would escape redaction.
        head = raised.text if len(raised.text) < 140 else raised.text[:140].rpartition(" ")[0]
        trace.add(text)
        trace.expires = 0
        raised.key = self._record(f"{head} … {reason}", raised.line, trace, raised.text)
        return True

    def _raise(self, text: str, line: Line, trace: _Traceback) -> None:
        self._raised.pop(printer := (line.printer, line.source), None)
        # nccl_watchdog.py reads the watchdog's errors, with the rank in them.
        if trace.is_ignored or "watchdog thread terminated" in text:
            return
        if trace.handled and trace.handled.kind == LoggedFailure.RAISED:
            self._journal.retract(trace.handled)
        is_wrapper = bool(_TENSORFLOW_WRAPPER.search(text)) and classify(text) == Error.WRAPPER
        key = self._record(text, line, trace)
        raised = _Raised(key, text, line, trace, text.rstrip(), is_wrapper)
        remember(self._raised, printer, raised, MAX_PROCESSES)
        self._await_reason(trace, MAX_STRAY_LINES if is_wrapper else MESSAGE_LINES)

    def _await_reason(self, trace: _Traceback, lines: int) -> None:
        trace.expires = self._lines + lines
        self._reasons_expire = max(self._reasons_expire, trace.expires)

    def _record(self, text: str, line: Line, trace: _Traceback, whole: str = "") -> FailureKey:
        """`whole` is the error's first line, if `text` shortens that."""
        details: dict[str, Any] = dict(zip(("file", "line_number", "function"), trace.frame))
        details["traceback"] = trace.lines if trace.has_frames else []
        # With neither a traceback nor a rank, it may be any text that the job has printed.
        is_bare = not trace.has_frames and line.printer is None and "what():" not in line.text
        details["steps_needed"] = 1 if trace.is_logged or is_bare else SIGNS_NEEDED
        if trace.handled and trace.handled.kind == LoggedFailure.NOTICED:  # a victim cleans up
            return self._journal.fail(LoggedFailure.NOTICED, line, text, **details)
        kind = classify(f"{whole}\n{text}".strip(), trace.library_files)
        return self._journal.error(line, text, kind, trace.is_logged, **details)


def _start_of_name(ending: re.Match[str]) -> int | None:
    """Where the exception's name begins, of which `ending` is the last word."""
    before = ending.string[max(ending.start() - 200, 0) : ending.start()]
    context = before.rstrip(_NAME_CHARACTERS)
    qualifier = before[len(context) :]
    if context.endswith(_NOT_RAISED_AFTER) or (ending[0] == "Error" and not qualifier):
        return None
    return ending.start() - len(qualifier)


def _stands_alone(line: Line, start: int, text: str) -> bool:
    """Whether a name with no traceback begins its line, and is no metric like `MeanError: 0.3`."""
    begins = start < 300 and _ONLY_PREFIXES.fullmatch(line.text, 0, start)
    return bool(begins) and bool(re.search(r": +(?![-+]?\d|nan|inf|tensor\()\S", text[:200]))
