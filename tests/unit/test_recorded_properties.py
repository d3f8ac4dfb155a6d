"""Generated MPI programs, with a planted fault or none: the culprit is named, and nobody else."""

from dataclasses import dataclass, replace

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hvd_debug.diagnosis.live import diagnose
from tests import mpi_model
from tests.mpi_model import ANY, Collective, Messages, Sleep, World

CULPRIT_LINE, OTHER_WORK = 17, 50
MANY = settings(max_examples=40)


@dataclass
class Program:
    steps: list  # for each rank
    groups: dict
    extras: set

    def verdict(self, endings, change=lambda job: None):
        """The world once it has stopped, and the verdict on it."""
        world = World([[*steps, *endings] for steps in self.steps], self.groups)
        job = world.report()
        if "listeners" in self.extras:
            mpi_model.add_listeners(job)
        if "heartbeats" in self.extras:
            mpi_model.add_heartbeats(job, caught=len(self.steps[0]) % len(self.steps))
        if "stop flags" in self.extras:
            mpi_model.add_stop_flags(job)
        change(job)
        return world, diagnose(job.snapshot)


@st.composite
def programs(draw, least=2):
    """A correct program: every rank takes its part of one list of events, in that order."""
    size = draw(st.integers(least, 6))
    everyone = list(range(size))
    subsets = st.lists(st.sampled_from(everyone), min_size=2, unique=True)
    groups = {"world": everyone, "control": everyone, "results": everyone}
    groups.update({"a": draw(subsets), "b": draw(subsets)})
    steps = [[] for _ in everyone]
    kinds = st.sampled_from(["collective", "message", "halo", "gather", "any source"])
    for tag, kind in enumerate(draw(st.lists(kinds, min_size=1, max_size=7))):
        first, *rest = ranks = draw(subsets)
        buffered = draw(st.booleans())
        if kind == "collective":
            group = draw(st.sampled_from(["world", "a", "b"]))
            for rank in groups[group]:
                steps[rank].append(Collective("Allreduce", group))
        elif kind == "message":
            steps[first].append(Messages(receives=((rest[0], tag),), polls=draw(st.booleans())))
            steps[rest[0]].append(Messages(sends=((first, tag),), buffered=buffered))
        elif kind == "halo":
            for at, rank in enumerate(ranks):
                near = tuple((peer, tag) for peer in ranks[max(at - 1, 0) : at + 2] if peer != rank)
                steps[rank].append(Messages(near, near, buffered=buffered))
        elif kind == "gather":
            count = draw(st.integers(1, 4))
            steps[first].append(Messages(receives=tuple((p, tag) for p in rest) * count))
            for rank in rest:
                steps[rank] += [Messages(sends=((first, tag),), buffered=buffered)] * count
        else:
            group = draw(st.sampled_from(["results", "world"]))
            steps[0] += [Messages(receives=((ANY, tag),), group=group)] * (size - 1)
            for rank in everyone[1:]:
                steps[rank].append(Messages(sends=((0, tag),), group=group, buffered=buffered))
    extras = draw(st.sets(st.sampled_from(["listeners", "heartbeats", "stop flags"])))
    return Program(steps, groups, extras)


BARRIER = [Collective("Barrier", "world"), Sleep(OTHER_WORK)]


def named(verdict, *confidences):
    return {r for f in verdict.findings if f.confidence in confidences for r in f.ranks}


def plant(data, program, step):
    culprit = data.draw(st.integers(0, len(program.steps) - 1))
    program.steps[culprit].insert(data.draw(st.integers(0, len(program.steps[culprit]))), step)
    return culprit


@MANY
@given(programs(), st.data())
def test_a_rank_that_all_wait_for_is_named_alone(program, data):
    culprit = plant(data, program, Sleep(CULPRIT_LINE))
    _, verdict = program.verdict(BARRIER)
    assert verdict.status == "hung"
    found = [(f.kind, f.ranks, f.location.line) for f in verdict.findings]
    assert found == [("lagging", [culprit], CULPRIT_LINE)]
    assert len(verdict.findings[0].waiting_ranks) == len(program.steps) - 1


@MANY
@given(programs(), st.data())
def test_ranks_that_have_done_their_part_and_work_on_are_not_accused(program, data):
    culprit = plant(data, program, Sleep(CULPRIT_LINE))
    world, verdict = program.verdict([Sleep(OTHER_WORK)])
    assume(any(not isinstance(rank.step, Sleep) for rank in world.ranks))
    assert culprit in named(verdict, "certain", "likely", "possible")
    assert named(verdict, "certain", "likely") <= {culprit}


@MANY
@given(programs(least=3), st.data(), st.sampled_from([{"name": "Bcast"}, {"root": 1}]))
def test_a_rank_in_another_collective_is_named_alone(program, data, difference):
    culprit = data.draw(st.integers(0, len(program.steps) - 1))
    usual = Collective("Reduce", "world")
    for rank, steps in enumerate(program.steps):
        steps.append(replace(usual, **difference) if rank == culprit else usual)
    _, verdict = program.verdict(BARRIER)
    ((kind, ranks),) = [(finding.kind, finding.ranks) for finding in verdict.findings]
    assert kind in ("diverged", "mismatch") and ranks == [culprit]


@MANY
@given(programs())
def test_a_correct_program_gets_no_finding(program):
    world, verdict = program.verdict(BARRIER)
    assert all(rank.step == Sleep(OTHER_WORK) for rank in world.ranks)
    assert verdict.status != "hung" and not verdict.findings


@MANY
@given(programs(), st.data())
def test_a_rank_that_completes_calls_of_its_own_is_no_hang(program, data):
    busy = plant(data, program, Sleep(OTHER_WORK))

    def keep_working(job):
        job.works([busy]).reports[busy].recording.recent.add(name="Barrier", age_s=0.1, thread=0)

    _, verdict = program.verdict(BARRIER, keep_working)
    assert verdict.status == "progressing" and not verdict.findings
