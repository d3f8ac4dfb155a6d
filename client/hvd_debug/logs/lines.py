"""Takes what collectors and launchers have added off a line, and tells which rank printed it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

from ..ranks import MAX_RANKS

# A longer line is most likely a log that has lost its line ends.
PASTED_LENGTH = 2000

_EPOCH = datetime(1970, 1, 1)
_STAMP = re.compile(r"20\d\d-\d\d-\d\d[ T]\d\d:\d\d:\d\d", re.ASCII)
_INVISIBLE = re.compile(r"\x1b\[[0-?]{0,40}[ -/]?[@-~]|\ufeff|\x00|\x08")
# From CI services and container runtimes.
_COLLECTOR_STAMP = re.compile(
    r"\[?\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{1,9})?(?:Z|[+-]\d\d:\d\d)\]? "
    r"(?:std(?:out|err) [FP] )?"
)
_LEADING_STAMP = re.compile(r"\[?(?:\d{4}-\d\d-\d\d[ T])?\d\d:\d\d:\d\d[\d.,:+-]{0,16}(?<!:)\]? ")
_POD = re.compile(r"\[pod/([\w.-]{1,253})/[\w.-]{1,63}\] ")  # `kubectl logs --prefix`
_PROCESS = re.compile(r"\(([\w .-]{1,80}(?:rank=\d{1,7} )?pid=\d{1,9})[^)]{0,80}\) ")  # Ray, vLLM
_VLLM_RECORD = re.compile(r"(ERROR|WARNING) \d\d-\d\d [\d:]{8} \[?[\w/.]{1,80}:\d{1,7}\] ")
_DETERMINED = re.compile(r"(?:[0-9a-f]{8} +)?\[rank=(\d{1,15})\] (?:\|\| )?")
# As in Docker's and Fluentd's records, Cloud Logging, journald and CloudWatch.
_MESSAGE_FIELDS = ("log", "message", "msg", "textPayload", "MESSAGE", "@message")
_RANK_FIELDS = ("global_rank", "rank", "rank_id")
_TIME_FIELDS = ("time", "timestamp", "@timestamp", "asctime")
_LEAD = 80  # the characters in which a line's time stamp is looked for

_DATE_BEFORE_TAG = re.compile(r"[A-Z][a-z]{2} [A-Z][a-z]{2} [ \d]?\d \d\d:\d\d:\d\d \d{4}$")
# Open MPI's `[1,0]<stderr>:`, since version 5 perhaps with `[host:pid]`; SageMaker's
# `[1,mpirank:0,algo-1]<stderr>:`; and horovodrun's `[0]<stderr>:`, which may follow the date.
_STREAM_TAG = re.compile(
    r"\[(?:[\w@.-]{1,80},)?(?:mpirank:)?(\d{1,15})(?:,[a-z][\w.-]{0,80})?\]"
    r"(?:\[[\w.-]{1,80}:\w{1,9}\])?<std(?:out|err|diag)>:"
)
# Open MPI 5 puts a space after its tag. Python indents by an even number.
_ODD_INDENT = re.compile(r" (?:  ){0,40}(?! )")
# `mpiexec -l`. NCCL writes a GPU's number the same way, and PyTorch a list of one rank.
_HYDRA_TAG = re.compile(r"\[(\d{1,15})\] (?!NCCL |finished |joined but|started )")
# What a Markdown quote, Docker Compose or `gh run view --log` puts before that tag.
_MARGIN = r"[ >]{1,16}|[\w.-]{1,80} {1,40}\| |(?:[^\t]{1,120}\t){2}"
_FIRST_HYDRA_TAG = re.compile(f"(?:{_MARGIN})?{_HYDRA_TAG.pattern}")
# PyTorch's own tag holds the global rank. That of `torchrun --tee` or of a TensorFlow worker
# holds a number within the host or the role.
_PYTHON_TAG = re.compile(r"\[(?:rank(\d{1,15})|(?:default|worker-|chief-|ps-)\d{1,7})\]: ?")
# Cray's PALS puts the host before it.
_SRUN_LABEL = re.compile(r"(?:[a-z][\w-]{0,63}(?:\.[\w-]{1,63}){2,8} | {0,6})(\d{1,7}): ")
# A progress bar's carriage return, or a line end that JSON or repr() has escaped.
_INNER_BREAK = re.compile(r"\r|\\n")
# A carriage return ends a line if a pod, a process, a JSON record, a time or a tag follows it.
_CR_LINE_END = re.compile(
    rb'\r(?=\[pod/|\([^)]{0,99}pid=|\{"|\[?\d{4}-\d\d-\d\dT|\[\S{1,180}\]<std)'
)


@dataclass
class Line:
    text: str
    offset: int
    rank: int | None = None
    lead: str = ""  # how the line began, before anything was taken off
    source: str = ""  # the pod or process that printed it, if a prefix tells
    is_error: bool = False  # a log record's level says so
    unfinished: bool = False  # the output ends here, perhaps in mid-word

    def __post_init__(self) -> None:
        # The `3: ` of `srun --label` stays in `text`, since Horovod's rows begin the same way.
        label = _SRUN_LABEL.match(self.text)
        self.label = label[0] if label else ""
        self.body = self.text[len(self.label) :]
        # The rank or Slurm task that printed it.
        self.printer = as_rank(label[1]) if label and self.rank is None else self.rank

    @property
    def weight(self) -> int:
        """How many lines it counts as against a limit on lines. A long one may be many, joined."""
        return 1 + len(self.text) // 1000

    @cached_property
    def time(self) -> float:
        """Its first time stamp: the collector's if there is one, so that all share a clock."""
        return next(iter(times_in(self.lead)), 0.0)

    def at(self, index: int) -> Line:
        """The same line, placed at a message within it."""
        return replace(self, offset=self.offset + index)


def as_rank(digits: str | None) -> int | None:
    """The number, if a rank can have it."""
    if not digits or len(digits) > 15:
        return None
    return rank if (rank := int(digits)) < MAX_RANKS else None


def ranks_in(text: str) -> list[int]:
    """The ranks of a list such as `0, 7, 3`."""
    found = map(as_rank, re.findall(r"\d+", text))
    return sorted({rank for rank in found if rank is not None})


def times_in(text: str) -> list[float]:
    """Each time stamp, in seconds."""
    times = []
    for stamp in _STAMP.findall(text):
        try:
            times.append((datetime.fromisoformat(stamp) - _EPOCH).total_seconds())
        except ValueError:
            continue
    return times


def plain(text: str) -> str:
    """Without what a terminal, a browser or an editor has added."""
    return _INVISIBLE.sub("", text.rstrip("\r\n")).replace("\xa0", " ")


def split_line(raw: bytes, offset: int, rank: int | None, unfinished: bool = False) -> list[Line]:
    """Split one line of output, into which several ranks may have written, by who printed what."""
    lines = []
    for whole in (_unwrapped(record, rank) for record in _CR_LINE_END.split(raw)):
        origin = (whole.lead, whole.source, whole.is_error)
        for row in whole.text.split("\n"):  # a JSON record may hold several
            for launcher_rank, tagged in _launcher_parts(row, whole.rank):
                for printer, part in _python_parts(tagged, launcher_rank):
                    for piece in _INNER_BREAK.split(part):
                        lines.append(Line(piece, offset, printer, *origin))
                        offset += len(piece)
    lines[-1].unfinished = unfinished and not raw.endswith(b"\r")
    return lines


def _unwrapped(raw: bytes, rank: int | None) -> Line:
    """Without what log collectors put around it: JSON, time stamps and the source's name."""
    line, text = Line("", 0, rank), plain(raw.decode(errors="replace"))
    if pod := _POD.match(text):
        line.source, text = pod[1], text[pod.end() :]
    line.lead, text = text[:_LEAD], _without_stamps(text)
    if text.startswith("{"):
        text = _read_json(text, line)
    if tag := _DETERMINED.match(text):
        line.rank, text = as_rank(tag[1]), text[tag.end() :]
    while process := _PROCESS.match(text):
        line.source, text = process[1], text[process.end() :]
    if header := _VLLM_RECORD.match(text):
        line.is_error, text = True, text[header.end() :]
    line.text = text
    return line


def _without_stamps(text: str) -> str:
    if "Z " in text or "Z] " in text or text[10:11] == "T":
        text = _COLLECTOR_STAMP.sub("", text)
    stamp = _LEADING_STAMP.match(text)
    return text[stamp.end() :] if stamp else text


def _read_json(text: str, line: Line) -> str:
    """Returns a record's message, and notes its rank, time and level in `line`."""
    try:
        record = json.loads(text)
        texts = {name: value for name, value in record.items() if isinstance(value, str)}
        message = next(texts[name] for name in _MESSAGE_FIELDS if name in texts)
    except (ValueError, RecursionError, StopIteration):
        return text
    if "exc_info" in texts:  # a traceback, from python-json-logger
        message += "\n" + texts["exc_info"]
    message = plain(message.encode(errors="replace").decode())
    time = next(filter(None, map(texts.get, _TIME_FIELDS)), "")
    ranks = (str(record.get(name)) for name in _RANK_FIELDS)
    line.rank = next((as_rank(digits) for digits in ranks if digits.isdecimal()), line.rank)
    line.lead = f"{time} {message}"[:_LEAD]
    line.is_error = "ERROR" in map(record.get, ("level", "levelname", "severity"))
    return _without_stamps(message)


def _launcher_parts(text: str, rank: int | None) -> Iterator[tuple[int | None, str]]:
    """Split a line by rank. MPI launchers tag each write, so one rank's pieces are joined."""
    if "]<std" in text:
        tags = list(_STREAM_TAG.finditer(text))
    elif first := _FIRST_HYDRA_TAG.match(text):
        tags = [tag for tag in _HYDRA_TAG.finditer(text) if tag[1] == first[1] or _is_tag(tag)]
    else:
        tags = []
    pieces: list[str] = []
    start = 0
    for tag in tags:
        date = _DATE_BEFORE_TAG.search(text, max(start, tag.start() - 24), tag.start())
        pieces.append(text[start : (date or tag).start()])
        start = tag.end()
        if tag.start() == 0 and tag[0].endswith(":") and _ODD_INDENT.match(text, start):
            start += 1
        if as_rank(tag[1]) != rank:
            if any(pieces):
                yield rank, "".join(pieces)
            rank, pieces = as_rank(tag[1]), []
    yield rank, "".join(pieces) + text[start:]


def _is_tag(number: re.Match[str]) -> bool:
    """Whether `[3] ` is a tag. Between two words, as in `shape [3] does not fit`, it is not."""
    text = number.string
    start, end = number.span()
    around = text[max(start - 2, 0) : start] + text[end : end + 1]
    return len(text) > PASTED_LENGTH or not re.fullmatch(r"[a-z] [a-z]", around)


def _python_parts(text: str, rank: int | None) -> Iterator[tuple[int | None, str]]:
    """Split a line at tags such as `[rank3]:`, which override an outer launcher's number."""
    start = 0
    for tag in _PYTHON_TAG.finditer(text):
        before = text[start : tag.start()]
        if before.strip() and not _SRUN_LABEL.fullmatch(before):
            yield rank, before
        start = tag.end()
        if tag[1]:
            rank = as_rank(tag[1])
    yield rank, text[start:]
