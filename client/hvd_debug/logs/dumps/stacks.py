"""Parses pasted stacks: from py-spy, faulthandler, and gdb or pstack."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from hvd_debug_proto.report_pb2 import Frame

from ..lines import Line, as_rank, split_line
from ..progress import SIGNS_NEEDED, step_in
from ..tracebacks import LIBRARY_FILE

MAX_FRAMES = 1000
MAX_THREADS = 1000

_CUES = (b" (active", b" (idle)", b"(most recent call first)", b"#0  ")
_HEADING = re.compile(r"\W{0,40}(?:on |global )?rank[ :=_#]{0,3}(\d{1,15})\b.{0,60}", re.I)
_PROCESS = re.compile(r"Process (\d{1,9}): |Timeout \([\d:.]{7,20}\)!|(Fatal Python error)")
_THREAD = re.compile(
    r'Thread \w{1,20} \((?:active|idle)[+\w]{0,9}\)(?:: "(?P<name>[^"]{0,200})")?'
    r"|(?:(?:Current t|T)hread 0x\w{1,16} (?:\[[^\]]{0,80}\] )?|Stack )\(most recent call first\)"
    r"|Thread (?P<gdb>\d{1,6}) \((?:Thread|LWP|process) "
)
_PYTHON_FRAMES = (
    re.compile(r"(?P<function>\S{1,300}) \((?P<file>[^()]{1,500}(?:\.py|>)):(?P<line>\d{1,9})\)"),
    re.compile(r'File "(?P<file>[^"]{1,500})", line (?P<line>\d{1,9}) in (?P<function>\S{1,300})'),
)
_PY_SPY_NATIVE = re.compile(r"(\S.{0,500}) \(([^() ]{1,300}?\.(?:so[.\d]*|[ch]\w*))(?::\d+)?\)")
_GDB_FRAME = re.compile(r"#(\d{1,4}) +(?:0x\w{1,16} in |(?=\S+ \())([^ (]{1,500})")
_GDB_PLACE = re.compile(r" (?:at (\S{1,500}):(\d{1,9})|from (\S{1,500}))$")
_SYSTEM_SOURCE = re.compile(r"^/usr/|\b(?:sysdeps|csu|nptl|Python|Objects|Modules|Include)/")
# py-spy cuts a path down to its package. The rules know libraries by their whole paths.
_PACKAGE = re.compile(
    r"(?:torch|horovod|mpi4py|tensorflow|keras|jax|numpy|deepspeed|accelerate|transformers"
    r"|(?:pytorch_)?lightning|ray|tqdm)/"
)
_STANDARD = re.compile(
    r"(?:threading|queue|selectors|subprocess|socket|ssl|runpy|contextlib)\.py"
    r"|(?:multiprocessing|concurrent|asyncio|http)/"
)
_MAIN_FUNCTIONS = ("<module>", "_run_module_as_main", "main", "MAIN__", "_start")


@dataclass
class DumpedThread:
    name: str = ""
    python: list[Frame] = field(default_factory=list)  # innermost first, as all these tools print
    native: list[Frame] = field(default_factory=list)

    @property
    def is_main(self) -> bool:
        outermost = (self.python or self.native)[-1:]
        return self.name == "MainThread" or any(f.function in _MAIN_FUNCTIONS for f in outermost)


@dataclass
class DumpedProcess:
    rank: int | None
    pid: int = 0
    crashed: bool = False  # faulthandler printed it as the process died
    threads: list[DumpedThread] = field(default_factory=list)


def read_stacks(data: bytes, file_rank: int | None) -> list[DumpedProcess]:
    """The processes whose stacks are in this text, unless training went on after them."""
    cues = [at for at in map(data.find, _CUES) if at >= 0]
    if not cues:
        return []
    parser = _Parser()
    # A process's heading and command line come before its first thread.
    for raw in data[max(min(cues) - 16_384, 0) :].splitlines():
        for line in split_line(raw[:4096], 0, file_rank):
            parser.read(line)
    for process in parser.processes:
        process.threads = [thread for thread in process.threads if thread.python or thread.native]
        process.threads.sort(key=lambda thread: not thread.is_main)
    return [process for process in parser.processes if process.threads and not process.crashed]


class _Parser:
    def __init__(self) -> None:
        self.processes: list[DumpedProcess] = []
        self._open: dict[tuple[int | None, str], DumpedProcess] = {}
        self._heading: int | None = None
        self._steps: set[tuple[str, ...]] = set()

    def read(self, line: Line) -> None:
        text = line.body.strip()
        process = self._open.get((line.printer, line.source))
        last = process.threads[-1] if process and process.threads else None
        if start := _PROCESS.match(text):
            process = self._begin(line)
            process.pid, process.crashed = int(start[1] or 0), bool(start[2])
        elif thread := _THREAD.match(text):
            # faulthandler and gdb print the main thread last, and py-spy names each process.
            is_over = process and last and last.is_main and not process.pid
            if not process or is_over or self._heading is not None:
                process = self._begin(line)
            name = "MainThread" if thread["gdb"] == "1" else thread["name"] or ""
            process.threads[MAX_THREADS:] = [DumpedThread(name)]
        elif frame := _GDB_FRAME.match(text):
            if frame[1] == "0" and (not last or last.native):
                self._begin(line).threads.append(last := DumpedThread("MainThread"))
            if last:
                last.native[MAX_FRAMES:] = [_gdb_frame(frame[2], text)]
        elif not (last and _add_frame(last, text)):
            self._read_other(text)

    def _begin(self, line: Line) -> DumpedProcess:
        process = DumpedProcess(line.printer if self._heading is None else self._heading)
        self._open[line.printer, line.source] = process
        self.processes.append(process)
        self._heading = None
        self._steps.clear()
        return process

    def _read_other(self, text: str) -> None:
        if step := step_in(text.lower()):
            self._steps.add(step)
            if len(self._steps) >= SIGNS_NEEDED:
                self.processes.clear()
                self._open.clear()
                self._steps.clear()
        elif heading := _HEADING.fullmatch(text):
            self._heading = as_rank(heading[1])


def python_frame(file: str, line: int, function: str) -> Frame:
    """Tells the user's frames from a library's, where only the file's name is known."""
    if _PACKAGE.match(file):
        file = f"…/site-packages/{file}"
    elif _STANDARD.match(file):
        file = f"…/lib/python3/{file}"
    return Frame(file=file, line=line, function=function, own=not LIBRARY_FILE.search(file))


def _add_frame(thread: DumpedThread, text: str) -> bool:
    for pattern in _PYTHON_FRAMES:
        if found := pattern.fullmatch(text):
            frame = python_frame(found["file"], int(found["line"]), found["function"])
            thread.python[MAX_FRAMES:] = [frame]
            return True
    if found := _PY_SPY_NATIVE.fullmatch(text):
        thread.native[MAX_FRAMES:] = [Frame(function=found[1], file=found[2])]
    return bool(found)


def _gdb_frame(function: str, text: str) -> Frame:
    place = _GDB_PLACE.search(text)
    source, number, library = place.groups() if place else (None, None, None)
    own = bool(source and not _SYSTEM_SOURCE.search(source))
    return Frame(function=function, file=source or library or "", line=int(number or 0), own=own)
