"""A bug report to paste on GitHub. For a Horovod job it has the fields of Horovod's template.

Whatever came from the job stands in code spans or fences. Backslashes would not do: GitHub still
turns an escaped @name, #12 or URL into a mention or a link.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..ranks import named
from ..verdict import Finding, Straggler, Verdict
from ..wording import in_order
from .job_facts import OTHER_LIBRARIES, VERSION_FIELDS, JobFacts, Section, Setting
from .plain import printable
from .text import render

# GitHub takes 65,536 characters. The rest is room for the reporter's own words.
MAX_BYTES = 60_000
_VERDICT_BYTES = 16_000
_SECTION_BYTES = 6_000
_FIELD_BYTES = 300
_LINE_BYTES = 1_000

# By how a package's name starts. "t[fe]" covers tensorflow and tf-nightly.
_FRAMEWORKS = {"t[fe]": "TensorFlow", "keras": "Keras", "torch": "PyTorch", "mxnet": "MXNet"}
_DOCS = "https://github.com/horovod/horovod/blob/master/docs"
_CHECKLIST = f"""**Checklist:**
- [ ] I searched the existing issues.
- [ ] For a hang, I read [running.rst]({_DOCS}/running.rst).
- [ ] For Docker, I read [docker.rst]({_DOCS}/docker.rst).
- [ ] I read [troubleshooting.rst]({_DOCS}/troubleshooting.rst)."""


def render_markdown(verdict: Verdict, snapshot: Snapshot | None) -> str:
    job = snapshot or Snapshot()
    facts = JobFacts(verdict, job)
    uses_horovod = "horovod" in verdict.libraries
    environment = _horovod_template(facts.versions) if uses_horovod else _seen(verdict, facts)
    blocks = [
        "\n".join(["**Environment:**", *environment]),
        "**Bug report:**",
        "<!-- Say what you expected, and how to make this happen again. -->",
        _fenced(render(verdict, snapshot).splitlines(), _VERDICT_BYTES),
    ]
    room = MAX_BYTES - sum(_size(block) + 2 for block in blocks) - 200
    for title, lines in _sections(verdict, facts):
        if lines and room > 2 * _LINE_BYTES:
            body = _fenced(lines, min(room - 200, _SECTION_BYTES), from_end=title == "Last output")
            blocks.append(f"<details><summary>{title}</summary>\n\n{body}\n\n</details>")
            room -= _size(blocks[-1]) + 2
    source = "a snapshot of the job" if job.HasField("job") else "the job's output"
    return "\n\n".join([*blocks, f"<sub>Written by hvd-debug from {source}.</sub>"])


def _seen(verdict: Verdict, facts: JobFacts) -> Iterator[str]:
    """A plain list of the versions that were seen, for a job without Horovod's template."""
    hosts = {report.identity.host for report in facts.reports.values()} - {""}
    fields: dict[str, object] = {"Ranks": verdict.world_size, "Hosts": len(hosts)}
    for label, names in {**VERSION_FIELDS, "Other libraries": OTHER_LIBRARIES}.items():
        fields[label] = names != "horovod" and _versions(facts.versions, names)
    yield from (f"- {label}: {value}" for label, value in fields.items() if value)
    if not facts.versions:
        yield "- Versions: not seen. Add those of Python, MPI or NCCL, and your framework."


def _horovod_template(versions: list[Setting]) -> Iterator[str]:
    found = [name for start, name in _FRAMEWORKS.items() if _versions(versions, f"{start}.*")]
    installed = " (all installed)" if len(found) > 1 else ""
    yield f"1. Framework: {', '.join(found) or 'not seen'}{installed}"
    for number, (label, names) in enumerate(VERSION_FIELDS.items(), 2):
        yield f"{number}. {label}: {_versions(versions, names) or 'not seen'}"
    yield from ("", _CHECKLIST)


def _versions(versions: list[Setting], names: str) -> str:
    return ", ".join(
        _code(value if name == names else f"{name} {value}") + (f" on {named(on)}" if on else "")
        for name, value, on in [each for each in versions if re.fullmatch(names, each.name)][:6]
    )


def _sections(verdict: Verdict, facts: JobFacts) -> Iterator[Section]:
    """The most useful first, since the last ones are left out when the report is full."""
    tracebacks = dict(facts.first_traceback())
    for finding in verdict.findings[:3]:
        title = f"Traceback of rank {finding.ranks[0]}" if finding.ranks else "Traceback"
        tracebacks.setdefault(title, facts.traceback_of(finding))
    yield from tracebacks.items()
    yield "Source at the cause", list(_source(verdict, facts))
    yield "Launch command", _lines(facts.launch_command)
    yield "A rank's command", _lines(facts.rank_command)
    yield from facts.hardware()
    yield from facts.threads()
    yield "Operations waited on", in_order({n for f in verdict.findings for n in f.operations})
    settings = [f"{n}={v}" + (f"    ({named(on)})" if on else "") for n, v, on in facts.tuning]
    yield "Settings", settings
    yield "Last output", facts.last_output or facts.first_output


def _source(verdict: Verdict, facts: JobFacts) -> Iterator[str]:
    causes: list[Finding | Straggler] = [*verdict.findings, *verdict.stragglers]
    for cause in causes[:5]:
        if (place := cause.location) and (lines := facts.source_lines(cause)):
            yield f"{place.file} in {place.function}"
            for number, text in lines.items():
                yield f"{'>' if number == place.line else ' '} {number:4}  {text}"


def _lines(command: str) -> list[str]:
    """Break a command into lines, so that the limit on a line's length cuts nothing off."""
    return [command[start : start + 240] for start in range(0, len(command), 240)]


def _code(text: str) -> str:
    text = _inert(text, _FIELD_BYTES).replace("`", "'")
    return f"`{text}`" if text.strip() else ""


def _fenced(lines: list[str], most_bytes: int, *, from_end: bool = False) -> str:
    kept: list[str] = []
    room = most_bytes - 100
    for line in reversed(lines) if from_end else lines:
        # Longer runs of backticks are broken, so that a fence of six always holds.
        text = re.sub("(`{5})(?=`)", r"\1 ", _inert(line, _LINE_BYTES))
        room -= _size(text) + 1
        if room < 0:
            kept.append(f"… and {len(lines) - len(kept):,} more lines")
            break
        kept.append(text)
    body = "\n".join(reversed(kept) if from_end else kept)
    fence = "`" * (6 if "```" in body else 3)
    return f"{fence}text\n{body}\n{fence}"


def _inert(text: str, most_bytes: int) -> str:
    encoded = printable(text[: most_bytes + 1]).encode()
    cut = encoded[:most_bytes].decode(errors="ignore")
    return cut + "…" * (len(encoded) > most_bytes)


def _size(text: str) -> int:
    """In bytes, which are at least as many as characters however those are counted."""
    return len(text.encode())
