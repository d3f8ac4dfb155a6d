"""Names the cause of a finding, where the evidence shows one, and gives the advice for that cause.

Each function yields one cause if it finds it, and the first in `_CAUSES` to do so decides.
"""

from __future__ import annotations

import math
import re
import signal
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, dropwhile, permutations

from hvd_debug_proto import history
from hvd_debug_proto.frames import below_own_code, file_and_function, function_name
from hvd_debug_proto.output_pb2 import Error
from hvd_debug_proto.report_pb2 import COLLECTIVE, Branch, Call

from ...ranks import RankSet, named, verb
from ...verdict import Finding
from ...wording import duration, file_and_line, some
from ..advice import advise, are_messages
from ..chains import FILES
from ..error_kinds import classify, headline
from ..evidence import Evidence, location_of
from ..ledger import JOIN
from ..ranks.threads import ThreadView, threads_of
from ..rules.callers import caller_of
from ..wording import hosts_of, who
from .parting import Fork, Parting, Party

_AGREED = re.compile(r"(?i)all_?reduce|all_?gather|bcast|broadcast")
_BACKWARD = r"/torch/(_tensor|autograd/\w+)\.py:backward$"
_DDP_FORWARD = r"/torch/nn/parallel/distributed\.py:forward$"
_GROUP_SIZE = re.compile(r"_\d+of(\d+)$")  # Horovod adds this to each name of a grouped call
_NAMES_THE_RANK = re.compile(r"(?i)rank\b|is_\w*(main|master|chief|leader|root|zero)|process_index")
_OUT_OF_MEMORY = {Error.GPU_MEMORY: "gpu_memory", Error.HOST_MEMORY: "host_memory"}
_GROWTH, _GROWTH_GIB = 1.2, 0.1  # the least factor and amount by which memory counts as grown
_RANKS_CHECKED = 8
_SAME_GROUP = "and the training loop use the same group, in an order that differs between ranks"


class Cause:
    def __init__(self, text: str, *topics: str) -> None:
        self.text, self.topics = text, topics  # the topics are rows of advice.py


def with_causes(evidence: Evidence, findings: list[Finding]) -> list[Finding]:
    """Findings that turn out to have one cause, for which no rank is at fault, become one."""
    kept: list[Finding] = []
    for finding in (_with_cause(evidence, each) for each in findings):
        if finding.ranks or not finding.cause or all(one.cause != finding.cause for one in kept):
            kept.append(finding)
    return kept


def _with_cause(evidence: Evidence, finding: Finding) -> Finding:
    if cause := _no_join(evidence, finding):
        if finding.kind == "deadlock":
            ranks = RankSet(finding.ranks)
            summary = f"{who(evidence, ranks)} {verb(ranks, 'waits', 'wait')} in "
            summary += (
                f"{some(finding.operations)}, but {named(finding.waiting_ranks)} in hvd.join()"
            )
            finding = replace(finding, kind="diverged", summary=summary)
        return _with(evidence, finding, cause)
    if finding.kind == "crashed":
        return _with(evidence, finding, _memory_grew(evidence, finding))
    if not (finding.sides or finding.ranks):
        return finding
    parting = Parting(evidence, finding)
    finding = replace(finding, values=parting.values(), clues=[*_parts(parting), *finding.clues])
    if handling := _handling_an_error(parting):
        return _led_by_the_error(parting, finding, handling)
    if not finding.sides:
        return finding
    if cause := _two_threads(parting):
        ranks = RankSet.union(RankSet(side.ranks) for side in finding.sides)
        summary = f"two threads make collective calls on one group, and {named(ranks)} wait for "
        summary += "each other; no rank is at fault"
        waiting = list(ranks | RankSet(finding.waiting_ranks))
        finding = replace(finding, ranks=[], waiting_ranks=waiting, summary=summary, values=[])
        return _with(evidence, finding, cause)
    looks = (_finalizer,) if finding.kind == "deadlock" else _CAUSES
    return _with(evidence, finding, next((one for look in looks for one in look(parting)), None))


def _with(evidence: Evidence, finding: Finding, cause: Cause | None) -> Finding:
    if cause is None:
        return finding
    advice = advise(evidence, *cause.topics, hosts=hosts_of(evidence, RankSet(finding.ranks)))
    return replace(finding, cause=cause.text, advice=advice or finding.advice)


def _handling_an_error(parting: Parting) -> Party | None:
    """The side that handles an error, if no other does. What all sides do is routine."""

    def polls(party: Party) -> bool:
        """For a file or a lock. Its error then only means "not yet"."""
        chains = parting.evidence.reports[min(party.read)].chains
        return any(step.kind in FILES for chain in chains for step in chain.steps)

    handling = [party for party in parting.parties if party.handled and not polls(party)]
    is_a_waiter = not parting.finding.sides and handling[:1] != [parting.ours]
    return handling[0] if len(handling) == 1 and not is_a_waiter else None


def _led_by_the_error(parting: Parting, finding: Finding, party: Party) -> Finding:
    error = party.read[min(party.read)].handled
    message = headline(error.message)
    said = f"{error.exception}: {message}" if message else error.exception
    raised = location_of(error.frames)
    where = f", raised at {file_and_line(raised)} `{raised.source}`" if raised else ""
    topics = ["error_in_handler"] if finding.sides else ["error_first"]
    if memory := _OUT_OF_MEMORY.get(classify(said)):
        topics.append(memory)
    elif error.exception == "StopIteration":
        topics = ["uneven_steps"]
    ranks, waiting = finding.ranks, finding.waiting_ranks
    if finding.sides and set(party.ranks) < set(ranks):  # a tie, which the error decides
        ranks = list(party.ranks)
        waiting = list((RankSet(finding.ranks) | RankSet(waiting)) - RankSet(ranks))
        finding = replace(finding, location=party.call or finding.location)
    subject = f"{named(party.read)} {verb(RankSet(party.read), 'is', 'are')} handling"
    return replace(
        finding,
        ranks=ranks,
        waiting_ranks=waiting,
        summary=f"{subject} {error.exception}; {finding.summary}",
        cause=f"{subject} {said}{where}",
        advice=advise(parting.evidence, *topics) + ([] if finding.sides else finding.advice),
    )


def _two_threads(parting: Parting) -> Cause | None:
    """Two threads of a rank wait on one group, so each rank has its own order of their calls."""
    evidence = parting.evidence
    for rank in [rank for party in parting.parties for rank in party.ranks[:_RANKS_CHECKED]]:
        views = [view for view in threads_of(evidence, rank) if not view.is_child]
        for view in views[1:]:
            files = " ".join(frame.file for frame in view.frames)
            # Autograd's own threads make a backward pass's calls, in step with the main thread.
            if "/threading.py" not in files or not _shares_a_group(evidence, rank, view, views[0]):
                continue
            if "/checkpoint/state_dict_saver.py" in files:
                return Cause(f"the thread of `async_save` {_SAME_GROUP}", "async_save")
            return Cause(f"the thread `{view.thread.name}` {_SAME_GROUP}", "two_threads")
    return None


def _shares_a_group(evidence: Evidence, rank: int, one: ThreadView, loop: ThreadView) -> bool:
    def is_of(view: ThreadView, call: Call) -> bool:
        if call.HasField("thread"):
            return (call.thread or view.process.pid) == view.thread.tid
        if not call.site.own:  # a library's own thread has no line of the user's
            return view.location is None and any("/distributed/" in f.file for f in view.frames)
        site = (call.site.file, function_name(call.site))
        return any((frame.file, function_name(frame)) == site for frame in view.frames)

    report = evidence.reports[rank]
    for recording in (report.recording, report.flight_recorder):
        calls = [call for call in recording.open if call.kind == COLLECTIVE and call.group]
        its = {call.group for call in calls if is_of(one, call) and not is_of(loop, call)}
        if any(call.group in its and is_of(loop, call) for call in calls):
            return True
    return False


def _no_join(evidence: Evidence, finding: Finding) -> Cause | None:
    """The others are in `hvd.join()`, and these ranks have ended or wait outside Horovod."""

    def pending(rank: int) -> set[str]:
        sets = evidence.reports[rank].horovod.process_sets if rank in evidence.reports else ()
        return {name for one in sets for name in evidence.names(one.pending)}

    has_gone_on = bool(finding.sides) or RankSet(finding.ranks) <= evidence.finished
    waiting = finding.waiting_ranks[:_RANKS_CHECKED]
    if not (has_gone_on and finding.ranks and waiting) or pending(finding.ranks[0]):
        return None
    if any(pending(rank) != {JOIN} for rank in waiting):
        return None
    text = f"{named(finding.ranks)} went on without calling `hvd.join()`, in which the others wait"
    return Cause(text, "join_everywhere")


def _finalizer(parting: Parting) -> Iterator[Cause]:
    for party in parting.parties:
        if frame := party.is_in(r":__del__$|/weakref\.py:__call__$"):
            text = f"on {named(party.ranks)} the call is made by a finalizer "
            text += f"({file_and_line(frame)}), which the garbage collector runs when it chooses"
            yield Cause(text, "finalizer")


def _grouped_lengths(parting: Parting) -> Iterator[Cause]:
    ours, theirs = (
        {found[1] for found in map(_GROUP_SIZE.search, party.operations) if found}
        for party in (parting.ours, parting.theirs)
    )
    if len(ours) == len(theirs) == 1 and ours != theirs:
        text = f"the grouped call has {min(ours)} tensors on {named(parting.ours.ranks)}"
        yield Cause(f"{text}, and {min(theirs)} on {named(parting.theirs.ranks)}", "same_group")


def _optimizer_state(parting: Parting) -> Iterator[Cause]:
    """Both sides came to broadcast the optimizer's state, or one has finished doing so."""
    is_guarded = any(fork.separates and fork.branch.kind == Branch.IF for fork in parting.forks)
    for party in parting.parties:
        if party.is_in(":broadcast_optimizer_state$") and not is_guarded:
            text = f"the optimizer of {named(party.ranks)} has state that the others' lacks"
            yield Cause(text, "same_optimizer")


def _step_without_averaging(parting: Parting) -> Iterator[Cause]:
    """One side has gone through the very step in which the other still waits for gradients."""
    is_guarded = any(f.separates and f.branch.kind != Branch.CALL for f in _own(parting))
    for ahead, behind in permutations((parting.ours, parting.theirs)):
        done = f"{named(ahead.ranks)} finished"
        if parting.turn_is_the_same and not is_guarded and _is_further(ahead, behind):
            if behind.is_in(_BACKWARD):
                text = f"{done} this step's backward pass without waiting for the others, "
                yield Cause(text + "as when it leaves parameters unused", "unused_parameters")
            if behind.is_in(r"keras/.*:fit$") and ahead.is_in(r"keras/.*:on_train_batch_end"):
                text = f"{done} this step without averaging gradients, so its optimizer "
                yield Cause(text + "is not Horovod's", "wrap_optimizer")


def _callback(parting: Parting) -> Iterator[Cause]:
    """The finding has the advice for a library's callback already."""
    if any(caller_of(party.frames) for party in parting.parties):
        guards = (fork for fork in _ways_round(parting) if fork.separates)
        yield Cause(next((f"{_quoted(fork)} lets a rank skip a call" for fork in guards), ""))


def _one_side_only(parting: Parting) -> Iterator[Cause]:
    """A side is under a test of the rank's number, and the other side is not."""
    for fork in _own(parting):
        branch, party = fork.branch, parting.ours if fork.arms[0] else parting.theirs
        if branch.kind != Branch.IF or not fork.separates or fork.outcomes_differ is False:
            continue
        # A side that has passed both arms may have sent in its own what the other still awaits.
        may_be_paired = branch.else_line and not all(fork.arms) and are_messages(party.operations)
        is_guard = not branch.exit or (branch.exit == "return" and not fork.operands)
        # A call such as `hvd.rank()` cannot be read, so then only its name tells.
        is_seen = fork.outcomes_differ and fork.uses_own_number
        is_on_the_rank = is_seen or _NAMES_THE_RANK.search(fork.location.source)
        if is_guard and is_on_the_rank and not may_be_paired:
            topic = "ddp_forward" if _waits_in_ddp(party) else "out_of_condition"
            yield Cause(f"{_quoted(fork)} lets only {named(party.ranks)} reach this call", topic)


def _differing_value(parting: Parting) -> Iterator[Cause]:
    for fork in sorted(filter(parting.differing, parting.forks), key=lambda f: not f.branch.exit):
        if fork.branch.kind == Branch.LOOP and fork.separates:
            topic = "agree" if fork.location.source.startswith("while") else "uneven_steps"
            if f"range({fork.operands[0].expression}," in fork.location.source:
                topic = "same_start"
            yield Cause(f"{_quoted(fork)} makes more turns on some ranks", topic)
        if fork.branch.kind == Branch.IF and (fork.outcomes_differ or fork.separates):
            yield _skipping(parting, fork, f"the ranks decide {_quoted(fork)} differently")


def _skipped_call(parting: Parting) -> Iterator[Cause]:
    """No value shows it any more, but the source has a way round one side's call."""
    left, topics = [], []
    loop = next((f for f in _own(parting) if f.branch.kind == Branch.LOOP and f.separates), None)
    if loop and not parting.is_in_a_later_round(loop):
        party = parting.theirs if loop.arms[0] else parting.ours
        line = party.lines.get((loop.branch.site.file, loop.branch.site.function))
        if line is None or line > loop.branch.last_line or len(parting.forks) > 1:
            left = [f"{named(party.ranks)} left {_quoted(loop)} after fewer calls than the others"]
            topics = ["uneven_steps"] if loop.branch.is_open else []
    if ways := _ways_round(parting):
        text = " or ".join(map(_quoted, ways[:2])) + " lets a rank skip a call"
        yield _skipping(parting, ways[0], "; ".join([*left, text]), *topics)
    elif topics:
        yield Cause(*left, *topics)


def _ways_round(parting: Parting) -> list[Fork]:
    """A test of a collective call's result comes out alike on all ranks."""
    forks = (fork for fork in _own(parting) if fork.may_skip_a_call)
    return [fork for fork in forks if not _AGREED.search(fork.location.source)]


def _skipping(parting: Parting, fork: Fork, text: str, *further: str) -> Cause:
    """A branch that some ranks take. In DDP, the call that it skips is often the backward pass."""
    is_handler = fork.branch.kind == Branch.EXCEPT
    topic = "agree_on_errors" if is_handler else "agree"
    for party, arm in zip((parting.ours, parting.theirs), fork.arms):
        loss = re.search(r"(\w+)\)?\.backward\(", party.call.source if party.call else "")
        if arm and loss and party.is_in(_BACKWARD) and fork.branch.exit != "break":
            if is_handler or re.search(rf"\b{loss[1]}\b", fork.location.source):
                text += ", which leaves a forward pass with no backward pass"
            return Cause(text, topic, "backward_everywhere", *further)
    return Cause(text, topic, *further)


def _forward_alone(parting: Parting) -> Iterator[Cause]:
    """DDP's forward pass broadcasts the model's buffers."""
    for one, other in permutations((parting.ours, parting.theirs)):
        if _waits_in_ddp(one) and other.frames and not other.is_in(_DDP_FORWARD):
            if other.is_in(_BACKWARD):
                text = f"{named(one.ranks)} began a forward pass with no backward pass before it"
                yield Cause(text, "backward_everywhere", "ddp_forward")
            yield Cause(f"DDP's forward pass runs only on {named(one.ranks)}", "ddp_forward")


def _waits_in_ddp(party: Party) -> bool:
    """In a call of DDP's own, and not in one that the model's code makes under it."""
    return any(re.search(_DDP_FORWARD, file_and_function(f)) for f in below_own_code(party.frames))


_CAUSES = (
    _finalizer,
    _grouped_lengths,
    _optimizer_state,
    _step_without_averaging,
    _callback,
    _one_side_only,
    _differing_value,
    _skipped_call,
    _forward_alone,
)


def _memory_grew(evidence: Evidence, finding: Finding) -> Cause | None:
    for rank in finding.ranks[:_RANKS_CHECKED]:
        report = evidence.reports.get(rank)
        if report is None or report.ending.signal != signal.SIGKILL:
            continue
        names = ("operations_per_s", "memory_gib", "seconds")
        intervals = zip(*(history.series(report.history, name) for name in names))
        # Every rank grows as it starts, so only the later half of its training counts.
        training = dropwhile(lambda interval: interval[0] == 0, intervals)
        known = [(gib, seconds) for _, gib, seconds in training if not math.isnan(gib)]
        if len(known) <= 2:
            continue
        spans = list(accumulate(seconds for _, seconds in reversed(known)))
        back = next(n for n, span in enumerate(spans) if n and span >= spans[-1] / 2)
        before, last = known[-1 - back][0], known[-1][0]
        if last >= max(before * _GROWTH, before + _GROWTH_GIB):
            text = f"the memory of rank {rank} grew from {before:.1f} to {last:.1f} GiB in the "
            return Cause(f"{text}{duration(spans[back])} before it was killed", "memory_grew")
    return None


def _parts(parting: Parting) -> Iterator[str]:
    """Where the sides part within a library, if the user's lines above it are the same."""
    ours, theirs = parting.ours, parting.theirs
    if not parting.finding.sides or not any(frame.own for frame in ours.frames):
        return
    for depth, (one, other) in enumerate(zip(ours.frames, theirs.frames)):
        if (one.file, one.line) != (other.file, other.line):
            for party in () if one.own or other.own or not depth else (ours, theirs):
                below = " → ".join(map(function_name, party.frames[depth + 1 :][:3]))
                frame = party.frames[depth]
                file = frame.file.rpartition("-packages/")[2]
                place = f"{file}:{frame.line} in {function_name(frame)}"
                yield f"{named(party.ranks)}: {place}" + (f" → {below}" if below else "")
            return


def _is_further(one: Party, other: Party) -> bool:
    """Whether it is on a later line of the function in which the two part."""
    lines = ((a.line, b.line) for a, b in zip(one.frames, other.frames) if a.file == b.file)
    return next((ours > theirs for ours, theirs in lines if ours != theirs), False)


def _own(parting: Parting) -> list[Fork]:
    return [fork for fork in parting.forks if fork.branch.site.own]


def _quoted(fork: Fork) -> str:
    exit = f" {fork.branch.exit}" if fork.location.source.endswith(":") else ""
    return f"`{fork.location.source}{exit.rstrip()}` ({file_and_line(fork.branch.site)})"
