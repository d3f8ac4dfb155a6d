"""Random Horovod jobs with a planted cause: it is named, and no victim ever is."""

import random

import pytest

from hvd_debug.diagnosis import diagnose
from hvd_debug.diagnosis.waits.graph import Wait, WaitGraph
from hvd_debug.ranks import RankSet
from tests.builders import Job

SEEDS = range(150)


def halted_program(rng):
    """Every rank runs the same list of collectives, and the culprits halt somewhere in it.

    Returns the job, and the culprits that some rank ends up waiting for.
    """
    size = rng.randint(2, 24)
    sets = [sorted(rng.sample(range(size), rng.randint(2, size))) for _ in range(rng.randrange(5))]
    groups = [list(range(size)), *sets]
    program = [rng.randrange(len(groups)) for _ in range(12)] + [0]
    culprits = rng.sample(range(size), rng.randint(1, size - 1) if rng.random() < 0.3 else 1)
    halts_at = {rank: rng.randrange(len(program)) for rank in culprits}
    job, stuck = Job(size, sets=sets), set()
    for step, group in enumerate(program):
        members = groups[group]
        missing = {r for r in members if r in stuck or halts_at.get(r, 99) <= step}
        if missing:
            waiting = [rank for rank in members if rank not in missing]
            job.waits(waiting, f"allreduce.step{step}", process_set=group, line=100 + step)
            stuck.update(waiting)
    halted = {rank for rank in culprits if rank not in stuck}
    for rank in halted:
        job.lags([rank], line=rng.choice([17, 18]))
    awaited = {
        rank
        for rank in halted
        for report in job.reports
        for found in report.horovod.process_sets
        if job.parts.names[found.pending].names and rank in groups[found.id]
    }
    return job, awaited, halted


def named_in(verdict, *kinds):
    return {rank for finding in verdict.findings if finding.kind in kinds for rank in finding.ranks}


def shuffled(job, rng):
    reports = [
        type(report).FromString(report.SerializeToString()) for report in job.snapshot.reports
    ]
    rng.shuffle(reports)
    snapshot = type(job.snapshot).FromString(job.snapshot.SerializeToString())
    del snapshot.reports[:]
    snapshot.reports.extend(reports)
    return snapshot


@pytest.mark.parametrize("seed", SEEDS)
def test_halted_ranks_are_named_in_any_order_of_reports(seed):
    rng = random.Random(seed)
    job, awaited, halted = halted_program(rng)
    frozen = set(rng.sample(sorted(halted), rng.randrange(len(halted) + 1)))
    verdict = diagnose(job.stops(frozen).snapshot)
    assert {finding.kind for finding in verdict.findings} <= {"lagging", "stopped"}
    assert named_in(verdict, "lagging") == awaited - frozen
    assert named_in(verdict, "stopped") == frozen
    assert diagnose(shuffled(job, rng)) == verdict


@pytest.mark.parametrize("seed", SEEDS)
def test_missing_reports_never_make_a_victim_the_cause(seed):
    rng = random.Random(seed)
    job, _, halted = halted_program(rng)
    lost = set(rng.sample(range(len(job.reports)), rng.randrange(len(job.reports))))
    verdict = diagnose(job.loses(lost).snapshot)
    assert {finding.kind for finding in verdict.findings} <= {"lagging", "unreachable"}
    assert named_in(verdict, "lagging") <= halted - lost
    assert named_in(verdict, "unreachable") <= lost


@pytest.mark.parametrize("seed", SEEDS)
def test_a_minority_that_goes_astray_is_named_or_nobody_is(seed):
    rng = random.Random(seed)
    size = rng.randint(3, 30)
    astray = set(rng.sample(range(size), rng.randint(1, (size - 1) // 2)))
    same_line = rng.random() < 0.5
    job = Job(size).waits(set(range(size)) - astray, "allreduce.a")
    job.waits(astray, "allreduce.b", line=28 if same_line else 5)
    kind = "mismatch" if same_line else "diverged"
    assert [(f.kind, set(f.ranks)) for f in diagnose(job.snapshot).findings] == [(kind, astray)]
    job.loses(rng.sample(range(size), rng.randrange(size)))
    assert named_in(diagnose(job.snapshot), kind, "lagging", "deadlock") <= astray


@pytest.mark.parametrize("seed", SEEDS)
def test_the_graph_agrees_with_brute_force(seed):
    rng = random.Random(seed)
    size = rng.randint(2, 12)
    edges = {r: set(rng.sample(range(size), rng.randint(1, 2))) - {r} for r in range(size)}
    edges = {rank: awaited for rank, awaited in edges.items() if awaited and rng.random() < 0.8}
    everyone = RankSet(range(size))
    graph = WaitGraph(
        Wait(RankSet([r]), RankSet(a), everyone, (), 9, "x") for r, a in edges.items()
    )
    reach = {rank: set(edges.get(rank, ())) for rank in range(size)}
    for _ in range(size):
        reach = {r: seen.union(*(reach[other] for other in seen)) for r, seen in reach.items()}
    cycles = {frozenset(o for o in reach[r] if r in reach[o]) for r in reach if r in reach[r]}
    assert {frozenset(cycle) for cycle in graph.cycles()} == cycles
    for rank in range(size):
        expected = {other for other in reach if rank in reach[other]} - {rank}
        assert set(graph.held_up_by(RankSet([rank]))) == expected
