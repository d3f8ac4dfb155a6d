"""The values on which ranks part, the error in flight, and the causes that those show."""

import pytest

from hvd_debug.controller.values import ranks_to_read
from hvd_debug.diagnosis import diagnose
from hvd_debug.reports.text import render
from tests.builders import Job
from tests.parted import diagnosis_of


@pytest.fixture
def finding_of(tmp_path):
    return lambda *args, **options: diagnosis_of(tmp_path, *args, **options).verdict.findings[0]


def told(finding):
    return [(one.expression, one.value, one.others_value) for one in finding.values]


UNEVEN = """
    batches = list(range(11))[rank::3]
    for batch in batches:
        meet()
    meet("end")
"""


def test_a_loop_that_is_shorter_on_one_rank(tmp_path):
    found = diagnosis_of(tmp_path, UNEVEN, 3)
    (finding,) = found.verdict.findings
    assert told(finding) == [("len(batches)", "3", "4")]
    assert (finding.values[0].ranks, finding.values[0].location.line) == ([2], 3)
    assert "even out" in finding.advice[0]
    assert "`len(batches)` is 3 on rank 2, and 4 on ranks 0-1" in render(found.verdict, None)


def test_with_no_values_the_source_still_names_the_loop(tmp_path):
    found = diagnosis_of(tmp_path, UNEVEN, 3, choice="none")
    branches = [b for r in found.snapshot.reports for one in r.values for b in one.branches]
    assert branches and not any(one.values or one.HasField("outcome") for one in branches)
    assert "rank 2 left `for batch in batches:`" in found.verdict.findings[0].cause


def test_a_method_that_one_rank_has_left(finding_of):
    program = """
        class Trainer:
            patience = 2
            def fit(self):
                for epoch in range(9):
                    meet()
                    self.bad += rank == 1
                    if self.bad >= self.patience:
                        break
        trainer = Trainer()
        trainer.bad = 0
        trainer.fit()
        meet("end")
    """
    finding = finding_of(program, 2)
    assert told(finding) == [("self.bad", "2", "0")]
    assert "`if self.bad >= self.patience: break`" in finding.cause
    assert "decide together" in finding.advice[0]


def test_an_object_with_no_length_is_compared_by_its_attributes(finding_of):
    program = """
        class Holder:
            def __init__(self, **fields):
                vars(self).update(fields)
            def __iter__(self):
                return iter(self.dataset.rows)
        loader = Holder(rank=rank, seed=7 + rank, dataset=Holder(rows=[0] * (2 if rank else 1)))
        for step, row in enumerate(loader):
            meet()
        meet("end")
    """
    assert told(finding_of(program, 1, size=2))[0] == ("len(loader.dataset.rows)", "1", "2")


def test_ranks_that_resume_at_different_epochs(finding_of):
    program = """
        start = 0 if rank else 4
        for epoch in range(start, 6):
            meet()
        meet("end")
    """
    finding = finding_of(program, 2)
    assert told(finding)[0] == ("start", "4", "0")
    assert "start" in finding.advice[0]


def test_a_step_skipped_earlier_is_found_in_the_source(finding_of):
    program = """
        import math
        dry_run = False
        for step in range(4):
            loss = math.nan if (rank, step) == (1, 1) else rank + 0.5
            if dry_run:
                break
            if math.isnan(loss):
                continue
            meet()
        meet("end")
    """
    finding = finding_of(program, 3)
    assert finding.values == []
    assert "`if math.isnan(loss): continue` (train.py:8)" in finding.cause
    assert "dry_run" not in finding.cause
    assert len(finding.advice) == 1 and "decide together" in finding.advice[0]


@pytest.mark.parametrize("size", [2, 3])
def test_a_test_of_the_ranks_number_is_named_and_the_number_is_not(finding_of, size):
    program = """
        me = rank
        if me == 0:
            meet("save")
        meet()
    """
    finding = finding_of(program, 0, size=size)
    assert finding.values == []
    assert finding.cause == "`if me == 0:` (train.py:3) lets only rank 0 reach this call"


@pytest.mark.parametrize(("test", "is_named"), [("me == 1", True), ("rank < 0", False)])
def test_a_way_round_a_call_is_told_by_its_outcomes_and_not_by_a_name(finding_of, test, is_named):
    program = f"""
        me = rank
        for step in range(4):
            meet()
            if {test}:
                continue
            meet("gather")
            me == 2 and meet("extra")
    """
    assert (test in finding_of(program, 1 if is_named else 2).cause) == is_named


def test_a_flag_in_a_function_that_only_one_side_is_in(finding_of):
    program = """
        def maybe_log():
            is_due = rank == 1
            if is_due:
                meet("log")
        maybe_log()
        meet()
    """
    assert told(finding_of(program, 0)) == [("is_due", "True", None)]


def test_a_call_in_one_arm_of_a_test_of_the_rank(finding_of):
    program = """
        for epoch in range(3):
            for step in range(2):
                meet()
            if rank == 0:
                saved = epoch
            else:
                meet("barrier")
    """
    finding = finding_of(program, 2, size=2)
    assert finding.cause == "`if rank == 0:` (train.py:5) lets only rank 1 reach this call"
    assert [one.expression for one in finding.values] == ["epoch"]


def test_a_side_that_is_an_epoch_behind_has_not_left_the_loop_early(finding_of):
    program = """
        for epoch in range(3):
            for step in iter([1, 2]):
                meet()
            rank and meet("log")
    """
    assert "left" not in finding_of(program, 2, size=2).cause


def test_a_step_function_that_has_returned_early(finding_of):
    program = """
        import math
        def training_step(step):
            loss = math.nan if (rank, step) == (1, 1) else 0.5
            if math.isnan(loss):
                return
            meet("gather")
        for step in range(4):
            meet()
            training_step(step)
    """
    assert "`if math.isnan(loss): return`" in finding_of(program, 3, size=2).cause


def test_no_cause_is_named_without_evidence(finding_of):
    finding = finding_of('meet(["a", "b", "b"][rank], rank / 7)', 0)
    assert (finding.cause, finding.values) == ("", [])
    assert not any(word in " ".join(finding.advice) for word in ("tf.cond", "shards"))


LATE = """
    API_TOKEN, config = "opens-everything", {"password": 90210417, "size": 64}
    def clean(name, text, word, code, size):
        meet("late")
    for step in range(9):
        if (rank, step) == (1, 3):
            clean("doc-7", "a" * 99, API_TOKEN, config["password"], config["size"])
        meet()
"""


@pytest.mark.parametrize(
    ("choice", "name"), [("numbers", ("len(name)", "5")), ("all", ("name", "'doc-7'"))]
)
def test_a_late_rank_gives_its_step_and_arguments_but_no_secret(tmp_path, choice, name):
    found = diagnosis_of(tmp_path, LATE, 3, choice=choice)
    shown = [one[:2] for one in told(found.verdict.findings[0])]
    assert shown[:4] == [("step", "3"), name, ("len(text)", "99"), ("size", "64")]
    read = str([one for report in found.snapshot.reports for one in report.values])
    assert not any(word in read for word in ("opens-", "90210417", "len(word)", "len(API_TOKEN)"))


FAILS = """
    def forward():
        raise MemoryError("cannot allocate 3 TB at postgres://me:hunter2345@db")
    try:
        if rank == 1:
            forward()
        meet()
    finally:
        meet("save")
"""


def test_the_error_in_flight_leads_and_decides_a_tie(finding_of):
    finding = finding_of(FAILS, 0, size=2)
    assert (finding.ranks, finding.waiting_ranks, finding.location.line) == ([1], [0], 9)
    assert finding.summary.startswith("rank 1 is handling MemoryError")
    assert "cannot allocate 3 TB" in finding.cause and "train.py:3" in finding.cause
    assert "hunter2345" not in finding.cause
    assert "more memory" in finding.advice[1]


def test_an_errors_message_is_not_read_with_no_values(finding_of):
    assert "MemoryError, raised at" in finding_of(FAILS, 0, choice="none").cause


def test_an_error_that_every_side_handles_is_routine(finding_of):
    program = """
        try:
            {}["cached"]
        except KeyError:
            meet("b" if rank else "a")
    """
    assert "KeyError" not in finding_of(program, 0).summary


def test_a_collective_in_a_finalizer(finding_of):
    program = """
        class Window:
            def __del__(self):
                meet("free")
        kept = [Window()] * (rank != 2)
        meet()
    """
    assert "garbage collector" in finding_of(program, 0).cause


def test_only_a_few_ranks_of_each_side_are_read():
    job = Job(4096).waits(range(4000), "a", line=3).waits(range(4000, 4096), "b", line=4)
    chosen = ranks_to_read(diagnose(job.snapshot))
    assert [rank >= 4000 for rank in chosen] == [True] * 3 + [False] * 3
