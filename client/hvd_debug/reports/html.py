"""The verdict as one web page that needs no network and no other file."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterator
from functools import cache
from hashlib import sha256
from importlib.resources import files
from itertools import groupby
from operator import attrgetter

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from hvd_debug_proto.frames import source_line
from hvd_debug_proto.report_pb2 import Frame
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..ranks import MAX_RANKS, RankSet, named, ranges
from ..verdict import Verdict
from ..wording import duration, file_and_line, in_order, some
from . import finding_facts
from .job_facts import JobFacts, inferred_numbers
from .plain import cut, printable
from .roles import ROLES, RankMap, RankTable, Roles
from .short_names import ShortNames
from .stack_tree import ENDING, Branch, library_of, merged_stacks
from .timeline import timeline
from .wait_graph import MAX_WAITS, WaitGraph, all_waits

_LONGEST_TEXT = 4000
_LONGEST_HEADLINE = 240  # so that a phone has room for the next step below it
_MAX_BRANCHES = 12  # at each fork of the stacks


def render_html(verdict: Verdict, snapshot: Snapshot | None) -> str:
    job = snapshot or Snapshot()
    roles = Roles(verdict, job)
    answer = verdict.stragglers[0].summary if verdict.stragglers else verdict.summary
    style, script = _asset("report.css"), _asset("report.js")
    template = _environment().get_template("report.html")
    return template.render(
        verdict=verdict,
        heading=finding_facts.heading(verdict),
        headline=cut(ShortNames(verdict).within(cut(answer, _LONGEST_TEXT)), _LONGEST_HEADLINE),
        answer=answer,
        snapshot=job,
        from_log=not job.HasField("job"),
        facts=JobFacts(verdict, job),
        inferred_numbers=inferred_numbers(job),
        roles=roles,
        map=RankMap(roles),
        graph=WaitGraph(verdict, roles),
        waits=[wait for wait in all_waits(verdict) if wait.operations],
        stalls=[stall for stall in verdict.stalls if stall.missing_ranks or stall.operations],
        timeline=timeline(verdict, job, roles),
        forks=_causes_first(merged_stacks(verdict, job, brief=False), roles),
        table=RankTable(verdict, job, roles),
        style=style,
        script=script,
        # Even if escaping failed, the browser would run and load nothing but these two.
        policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
        "base-uri 'none'; form-action 'none'",
    )


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=_inert,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(ROLES=ROLES, MAX_WAITS=MAX_WAITS, ENDING=ENDING, says=finding_facts)
    environment.tests["code"] = lambda word: isinstance(word, finding_facts.Code)
    environment.tests["aside"] = lambda word: isinstance(word, finding_facts.Aside)
    for function in (named, ranges, file_and_line, in_order, some, duration, source_line):
        environment.filters[function.__name__] = function
    environment.filters.update(
        any=lambda items, field: any(map(attrgetter(field), items)),
        all_ranges=lambda ranks: Markup(ranges(ranks, MAX_RANKS)),
        uncut=escape,  # for text that is already printable and of a bounded size
        sentence=_sentence,
        count_of=lambda number, noun: f"{number:,} {noun}{'' if number == 1 else 's'}",
        folded=_folded,
    )
    return environment


def _causes_first(branches: list[Branch], roles: Roles) -> list[Branch]:
    """The branches for which there is no room become one without frames."""
    ordered = sorted(branches, key=lambda branch: not branch.ranks & roles.blamed)
    shown = [b._replace(children=_causes_first(b.children, roles)) for b in ordered[:_MAX_BRANCHES]]
    rest = RankSet.union(branch.ranks for branch in ordered[_MAX_BRANCHES:])
    return [*shown, Branch(rest, [], [])] if rest else shown


def _folded(frames: list[Frame]) -> Iterator[tuple[list[Frame], str]]:
    """Each of the user's frames alone, and each run of the libraries' frames with their names."""
    for is_own, group in groupby(frames, key=lambda frame: frame.own or frame.file == ENDING):
        for run in [[frame] for frame in group] if is_own else [list(group)]:
            yield run, ", ".join(list(dict.fromkeys(filter(None, map(library_of, run))))[:4])


def _sentence(text: str) -> str:
    """Capitalise the text, unless it starts with a name such as `allreduce.bias`."""
    return text[0].upper() + text[1:] if text.partition(" ")[0].isalpha() else text


def _inert(value: object) -> object:
    """Cut long text and escape its control characters, which can hide or reorder text."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return printable(cut(str(value), _LONGEST_TEXT)) if is_text else value


def _asset(name: str) -> Markup:
    return Markup((files(__package__) / "templates" / name).read_text(encoding="utf-8"))


def _hash(asset: str) -> str:
    return f"'sha256-{b64encode(sha256(asset.encode()).digest()).decode()}'"
