"""`show OLD NEW`."""

import json

import pytest
from click.testing import CliRunner

from hvd_debug import Diagnosis
from hvd_debug.commands import main
from hvd_debug_proto.parts import add_variables
from tests.builders import Job


@pytest.fixture
def show(tmp_path):
    def show(old, new, *options, anonymize=False):
        paths = [str(tmp_path / name) for name in ("old.zip", "new.zip")]
        for job, path in zip((old, new), paths):
            Diagnosis(job.snapshot, anonymize=anonymize).save(path)
        return CliRunner().invoke(main, ["show", *paths, *options])

    return show


def hung(culprit, line=17, job_id="0badc0de", minute=0):
    job = Job(8, age_s=60 + 60 * minute).waits(set(range(8)) - {culprit}, "grad")
    job.snapshot.job.id, job.snapshot.taken_at = job_id, f"2025-01-01T00:{minute:02}:00+00:00"
    return job.lags([culprit], line=line)


@pytest.mark.parametrize("order", [1, -1])
def test_two_snapshots_of_one_job_show_what_moved(show, order):
    done = show(*[hung(2), hung(2, line=19, minute=1)][::order])
    assert done.exit_code == 3
    assert done.output.startswith("ONE JOB: rank 2 moved")
    assert "Moved        rank 2: lagging at train.py:17 → lagging at train.py:19" in done.output
    assert "Not moved    ranks 0-1,3-7: waiting on grad at train.py:28" in done.output


def test_a_rank_that_is_back_on_the_same_line_has_moved_if_it_completed_operations(show):
    later = hung(2, minute=5)
    assert show(hung(2), later).output.startswith("ONE JOB: no rank moved")
    later.reports[2].progress.seen, later.reports[2].progress.idle_s = True, 100
    assert show(hung(2), later).output.startswith("ONE JOB: rank 2 moved")


@pytest.mark.parametrize("lacking", [0, 1])
def test_what_one_snapshot_could_not_read_is_no_movement(show, lacking):
    jobs = [hung(2), hung(2, minute=1)]
    jobs[1 - lacking].reports[2].recording.groups.add(id="world", collectives=120)
    jobs[lacking].reports[2].process.threads[0].stack = ""
    output = show(*jobs).output
    assert output.startswith("ONE JOB: no rank moved") and "more collectives" not in output


def test_two_jobs_show_what_is_at_fault_again_and_what_differs(show):
    new = hung(3, job_id="feedface").has_environment(range(8), NCCL_ALGO="Tree", MASTER_PORT="1")
    for report in new.reports:
        report.versions = add_variables(new.parts, {"python": "3.11", "horovod": "0.27.0"})
    assert show(hung(2), new).output.startswith("TWO JOBS: the same host and line are at fault")
    found = json.loads(show(hung(2), new, "--json").output)
    assert (found["again"]["ranks"], found["again"]["hosts"]) == ([], ["node1"])
    assert [tuple(setting.values()) for setting in found["settings"]] == [
        ("version", "horovod", "0.28.1", "0.27.0"),
        ("environment", "NCCL_ALGO", None, "Tree"),
    ]


def test_anonymised_hosts_are_not_taken_for_the_same(show):
    done = show(hung(2), hung(3, job_id="feedface"), anonymize=True)
    assert "hosts cannot be compared" in done.output and "same host" not in done.output
