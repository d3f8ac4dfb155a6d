import io
from dataclasses import replace

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from hvd_debug import Diagnosis
from hvd_debug.commands import main
from hvd_debug.diagnosis import diagnose
from hvd_debug.reports.short_names import ShortNames
from hvd_debug.reports.stack_tree import merged_stacks
from hvd_debug.reports.text import print_verdict, render
from hvd_debug.verdict import Stall, Verdict
from hvd_debug_proto.parts import add_stack
from hvd_debug_proto.report_pb2 import Frame
from hvd_debug_proto.snapshot_pb2 import Snapshot
from tests.builders import SITE, Job, lagging_job, own
from tests.unit import report_samples as samples


def text_of(snapshot):
    return render(diagnose(snapshot), snapshot)


def test_the_answer_comes_first_and_the_stacks_are_merged():
    assert text_of(lagging_job()) == (
        """\
HUNG for 60 s: rank 2 (node1, pid 4002) is holding up ranks 0-1,3

  Waiting on   allreduce.0.bias, allreduce.0.weight and 2 more     submitted by 3 of 4 ranks
  Rank 2 is    blocked in openat("/data/shard-17"), 0% CPU
               train.py:17 in next_batch      open(shard).read()
  It differs   KMP_AFFINITY=scatter (unset on 0-1,3)
  Try          Check that /data/shard-17 can be read on node1.
               Give every rank the same KMP_AFFINITY.

  Stacks       0-3  train.py <module>
               ├─ 0-1,3  :28 optimizer.step() → horovod synchronize
               └─ 2      :27 → next_batch:17 open(shard).read()
"""
    )


def test_thousands_of_ranks_with_many_causes_fit_one_screen():
    job = Job(2000).waits(range(0, 2000, 2), *(f"allreduce.{n}" for n in range(50)))
    for line in range(1, 100, 2):
        job.lags(range(line, 2000, 100), line=line)
    lines = text_of(job.snapshot).splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 200


def test_a_name_with_terminal_escapes_stays_text():
    job = Job(2).waits([0], "evil\x1b[2J\nname").lags([1], target="/\x1b]0;title\x07")
    text = text_of(job.snapshot)
    assert "evil\\x1b[2J\\nname" in text
    assert "\x1b" not in text and "\x07" not in text


def test_colour_only_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def is_coloured(file):
        print_verdict(diagnose(lagging_job()), None, file)
        return "\x1b[" in file.getvalue()

    monkeypatch.delenv("NO_COLOR", raising=False)
    assert is_coloured(Terminal()) and not is_coloured(io.StringIO())
    monkeypatch.setenv("NO_COLOR", "1")
    assert not is_coloured(Terminal())


@pytest.mark.parametrize("options", [[], ["--markdown"], ["--json"]])
def test_every_format_prints_under_a_latin_1_locale(tmp_path, options):
    job = Job(2).waits([0], "größe_层").lags([1])
    Diagnosis(job.snapshot).save(tmp_path / "hang.zip")
    arguments = ["show", str(tmp_path / "hang.zip"), *options]
    result = CliRunner(charset="latin-1").invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 3 and "e_\\u5c42" in result.output
    if "--json" not in options:
        assert "größe" in result.output and "`- 1  :27 -> next_batch:17" in result.output


def test_ranks_that_are_held_up_are_shown_with_their_own_operation():
    assert "  Held up      0,3  Barrier\n" in render(samples.deadlock_behind_a_barrier(), None)


def test_a_chain_of_waits_shows_each_link():
    job = Job(3, sets=[[0, 1], [1, 2]]).lags([2])
    job.waits([0], "first", process_set=1).waits([1], "second", process_set=2)
    assert "  Waiting on   0  first\n               1  second\n" in text_of(job.snapshot)


def test_each_side_shows_its_calls_since_the_last_that_they_shared():
    text = render(samples.divergence_with_history(), None)
    assert "  Waiting on   1    all_gather  called by Averager\n" in text
    assert text.endswith(
        """\
  Last calls   0-2  #7 all_gather  shape [4]  t.py:10  (the last alike)
               1    #8 all_gather  shape [4]  t.py:10
               0,2  #8 reduce_scatter  shape [4]  t.py:12
"""
    )


def test_a_rank_that_has_gone_on_from_its_call_shows_both_lines():
    text = render(samples.mismatch_on_a_gpu(), None)
    assert text.splitlines()[2:7] == [
        "  Waiting on   1      BROADCAST  elements 2048",
        "                      called at  t.py:30 in step      dist.broadcast(x)",
        "                      now at  t.py:40 in step      loss.item()",
        "               0,2-3  BROADCAST  elements 1024",
        "                      t.py:30 in step      dist.broadcast(x)",
    ]


@pytest.mark.parametrize(
    ("seconds", "words"), [(74.4, "74 s"), (600, "10 min"), (3599, "1 h"), (30_000, "8 h 20 min")]
)
def test_a_long_hang_is_given_in_minutes_and_hours(seconds, words):
    verdict = Verdict("hung", 2, "it hangs", hung_seconds=seconds)
    assert render(verdict, None) == f"HUNG for {words}: it hangs\n"


def test_a_crashed_rank_has_a_branch_in_the_tree():
    assert "└─ 2      loader.py:31 → raised ValueError" in text_of(samples.crashed_job())


def test_the_tree_follows_the_thread_that_a_ranks_line_is_on():
    snapshot = lagging_job()
    verdict = diagnose(snapshot)
    idle = add_stack(snapshot.parts, [Frame(file=f"{SITE}/ray/worker.py", function="main_loop")])
    expected = render(verdict, snapshot)
    for report in snapshot.reports:
        report.process.threads.add(stack=report.process.threads[0].stack)
        report.process.threads[0].stack = idle
    assert render(verdict, snapshot) == expected


def test_inferred_rank_numbers_are_said_to_be_so():
    snapshot = lagging_job()
    for report in snapshot.reports[1:]:
        report.identity.inferred_from = "the order of their start"
    assert "numbers of ranks 1-3 were inferred from the order of their start." in text_of(snapshot)


def test_a_job_of_unknown_size_is_not_given_one():
    text = render(replace(diagnose(lagging_job()), world_size=None), None)
    assert "allreduce.0.bias" in text and "submitted by" not in text


def test_operations_are_in_the_order_of_their_numbers():
    job = Job(2).waits([0], "layer10", "layer100", "layer9").lags([1])
    assert "Waiting on   layer9, layer10 and 1 more" in text_of(job.snapshot)


def test_long_names_are_shortened_to_what_tells_them_apart():
    names = [samples.tensorflow_name(1), samples.tensorflow_name(2, "conv2d_7_Conv2D")]
    snapshot = Job(2).waits([0], *names).lags([1]).snapshot
    [row] = [line for line in text_of(snapshot).splitlines() if "Waiting on" in line]
    first, second = row.split()[2:4]
    assert "cond_1/HorovodAllreduce" in first and "dense_1" in first and len(first) < 60
    assert "cond_2/HorovodAllreduce" in second and "conv2d_7" in second
    assert diagnose(snapshot).to_dict()["findings"][0]["operations"] == names


PIECES = st.sampled_from(["gradient_tape/", "dense_1/", "dense_2/", "HorovodAllreduce_", "7", "é"])


@settings(max_examples=30)
@given(st.sets(st.lists(PIECES, min_size=6, max_size=12).map("".join), max_size=5))
def test_no_two_names_are_shortened_alike(names):
    short = ShortNames(Verdict("hung", None, "", stalls=[Stall([], list(names), 1, False)]))
    assert len({short._shortened(name) for name in names}) == len(names)


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
@pytest.mark.parametrize("width", [40, 80])
def test_the_text_fits_the_terminal_and_loses_nothing(monkeypatch, width, encoding):
    def printed():
        file = io.TextIOWrapper(io.BytesIO(), encoding)
        print_verdict(diagnose(job.snapshot), job.snapshot, file)
        return file.buffer.getvalue().decode(encoding)

    job = Job(4).waits([0, 1, 3], samples.tensorflow_name(1), "层" * 50).lags([2], target="/a" * 90)
    job.at([0], own(5, "a_function_with_a_long_name" * 3))
    monkeypatch.delenv("COLUMNS", raising=False)
    whole = printed()
    monkeypatch.setenv("COLUMNS", str(width))
    fitted = printed()
    assert max(map(cell_len, fitted.splitlines())) <= width < max(map(len, whole.splitlines()))
    layout = str.maketrans("", "", " \n│|")
    assert fitted.translate(layout) == whole.translate(layout)


def test_stacks_that_part_again_and_again_are_not_shown_as_ending_early():
    snapshot = Snapshot()
    for rank in range(30):
        frames = [Frame(file="a.py", line=1, own=True)] * rank + [Frame(file="b.py", own=True)]
        report = snapshot.reports.add(identity={"rank": rank})
        report.process.threads.add(stack=add_stack(snapshot.parts, frames))
    branch = merged_stacks(Verdict("unknown", 30, ""), snapshot, brief=False)[0]
    while branch.children:
        branch = branch.children[0]
    assert (list(branch.ranks), branch.frames[0].function) == (
        list(range(17, 30)),
        "in further places",
    )
