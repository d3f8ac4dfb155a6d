import io

import pytest
from click.testing import CliRunner

from hvd_debug import Diagnosis
from hvd_debug.commands import main
from hvd_debug.diagnosis import diagnose
from hvd_debug.reports.text import print_verdict, render
from tests.builders import Job, lagging_job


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
    job = Job(4000).waits(range(0, 4000, 2), *(f"allreduce.{n}" for n in range(500)))
    for rank in range(1, 4000, 2):
        job.lags([rank], line=rank % 100)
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
