"""python -m tests.generator --help"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from . import corpus, slow
from .faults import FAULTS
from .grading import RIGHT, WRONG
from .job import slow_down_polling
from .known_jobs import KNOWN_JOBS, run_known_job
from .libraries import LIBRARIES
from .plan import MODES, make_plan
from .score import judge, summary
from .trial import run_trial

EXISTING = click.Path(exists=True, path_type=Path)


def plan_options(command):
    """What the seed decides, unless it is given."""
    for option in (
        click.option("--library", type=click.Choice(list(LIBRARIES))),
        click.option("--mode", type=click.Choice(MODES)),
        click.option("--fault", type=click.Choice(["none", *FAULTS])),
        click.option("--stall-after", "threshold_s", type=float),
    ):
        command = option(command)
    return command


def _plan(seed, choices):
    try:
        return make_plan(seed, **choices)
    except ValueError as error:
        raise click.UsageError(str(error)) from error


@click.group()
def main():
    """Real jobs from seeds, and the score of their diagnosis. See docs/accuracy.md."""


@main.command()
@click.argument("seed", type=int)
@plan_options
def show(seed, **choices):
    """Print a seed's program and its truth."""
    plan = _plan(seed, choices)
    for number, line in enumerate(plan.source.splitlines(), 1):
        click.echo(f"{number:3} {'>' if number in plan.truth.lines else ' '} {line}")
    click.echo(f"\n{plan.name}: {plan.truth}")


@main.command()
@click.option("--first", type=int, help="The first seed.  [default: a random one]")
@click.option("--count", default=100, show_default=True)
@click.option(
    "--jobs",
    default=2,
    show_default=True,
    help="How many run at once. Those that share a GPU see its load as their own.",
)
@click.option("--out", type=click.Path(path_type=Path), default="build/seeds", show_default=True)
@click.option("--blind", is_flag=True, help="Only save the cases, and show no grade.")
@plan_options
def run(first, count, jobs, out, blind, **choices):
    """Run seeds for real, save each case, and fail if a verdict is wrong."""
    first = random.randrange(10**6, 10**9) if first is None else first
    plans = [_plan(seed, choices) for seed in range(first, first + count)]
    out.mkdir(parents=True, exist_ok=True)
    slow_down_polling()

    def try_plan(plan):
        path = out / f"{plan.name}.zip"
        path = path if path.exists() else run_trial(plan, out)
        result = None if blind else judge(path)
        click.echo(result or plan.name)
        return result

    # Jobs that shared a GPU would each take the other's load for its own.
    with ThreadPoolExecutor(1 if choices["library"] == "nccl" else jobs) as pool:
        results = list(pool.map(try_plan, plans))
    if not blind:
        click.echo(f"\n{summary(results)}")
        sys.exit(any(result.grade and result.grade.grade == WRONG for result in results))


@main.command("test-jobs")
@click.argument("names", nargs=-1, type=click.Choice([known.case for known in KNOWN_JOBS]))
@click.option("--out", type=click.Path(path_type=Path), default="build/seeds", show_default=True)
def run_test_jobs(names, out):
    """Make cases of the jobs in tests/jobs, in both modes: of those named, or of all."""
    out.mkdir(parents=True, exist_ok=True)
    slow_down_polling()
    for known in KNOWN_JOBS:
        for mode in MODES if known.case in names or not names else ():
            click.echo(judge(run_known_job(known, mode, out)))


@main.command()
@click.argument("paths", nargs=-1, type=EXISTING)
@click.option("--record", is_flag=True, help="Make the corpus's present grades the ones to keep.")
def score(paths, record):
    """Diagnose cases, or folders of them. With none: the corpus, failing if a case got worse."""
    if paths and record:
        raise click.UsageError("Only the corpus has recorded grades.")
    found = [sorted(p.glob("*.zip")) if p.is_dir() else [p] for p in paths or [corpus.CORPUS]]
    results = [judge(path) for group in found for path in group]
    for result in results:
        if result.grade and result.grade.grade != RIGHT:
            click.echo(result)
    click.echo(f"\n{summary(results)}")
    if paths:
        return
    grades = {result.case.name: result.grade.grade for result in results}
    if record:
        corpus.record(grades)
    recorded = corpus.recorded_grades()
    worse, better = corpus.changes(grades, recorded)
    if better:
        click.echo(
            f"Better than recorded: {len(better)}. Keep that with `make score ARGS=--record`."
        )
    for name in worse:
        click.echo(f"WORSE: {name} was {recorded.get(name)}, and is {grades.get(name)}")
    sys.exit(bool(worse))


@main.command()
@click.argument("paths", nargs=-1, required=True, type=EXISTING)
def keep(paths):
    """Add cases to the corpus, anonymised, with their present grades."""
    for path in paths:
        before = judge(path)
        if not before.grade or before.said == "nothing":
            raise click.ClickException(f"{path} has no bundle that can be graded.")
        try:
            kept = judge(corpus.keep(path))
        except ValueError as error:
            raise click.ClickException(str(error)) from error
        corpus.record({**corpus.recorded_grades(), kept.case.name: kept.grade.grade})
        click.echo(kept)
        if kept.grade != before.grade:
            click.echo(f"  Before it was anonymised, it was {before.grade.grade}.")


main.add_command(slow.command)
main()
