"""The reader as a stream: any chunks, any decoration, and input that is no log at all."""

import json
import random
import subprocess
import sys
import tracemalloc
from itertools import cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvd_debug.logs import LogReader
from hvd_debug.logs.reader import CUES, MAX_LINE
from hvd_debug.logs.stalls import MAX_STALLS
from hvd_debug.ranks import MAX_RANKS
from tests.job_output import (
    GRADIENTS,
    answer,
    diagnose_output,
    evidence_of,
    ompi,
    steps,
    tagged,
    verdict_of,
    warning,
    watchdog,
)
from tests.unit.test_logs_failures import FAILURES, HANGS
from tests.unit.test_logs_horovod import FORMS
from tests.unit.test_logs_messages import CASES as MESSAGES
from tests.unit.test_logs_watchdog import CASES as COUNTS

SAMPLES = [
    *FORMS.values(),
    *(case[0] for case in (*HANGS.values(), *FAILURES.values())),
    *(case[0] for case in (*MESSAGES.values(), *COUNTS.values())),
    ompi(0, warning({0: "metric", 1: GRADIENTS, 2: "metric"})),
    warning({1: "größe"}) + "settings\n" * 400 + steps(0, 900),
]
DECORATIONS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "colour": lambda text: tagged("\x1b[1;31m", text.replace("\n", "\x1b[0m\n")),
    "CI time stamps": lambda text: tagged("2033-01-02T03:04:05.1234567Z ", text),
}
DAMAGE = [b"\n", b"\r", b"]", b"[", b", ", b": ", b"\xff", b"\x1b[", b"9" * 13, b"9" * 5000]
DAMAGE += ["٣²".encode(), b"[1,2]<stderr>:", b"[3] ", b"[rank1]:", *map(str.encode, CUES)]


CHUNK_SIZES = st.lists(st.sampled_from([1, 7, 90, 2000]), min_size=1, max_size=6)
INSERTS = st.sampled_from([b"", *DAMAGE])
EDITS = st.tuples(st.integers(0, 4000), st.sampled_from([0, 1, 30]), INSERTS)


@st.composite
def damaged_logs(draw):
    samples = draw(st.lists(st.sampled_from(SAMPLES[:-1]), min_size=1, max_size=3))
    data = bytearray("".join(samples).encode()[:4000])
    for at, length, damage in draw(st.lists(EDITS, max_size=12)):
        start = at % (len(data) + 1)
        data[start : start + length] = damage
    return bytes(data)


def in_chunks(data, sizes):
    """Feed chunks of these sizes in turn, and look at the evidence after a few of them."""
    reader, position = LogReader(), 0
    for count, size in enumerate(cycle(sizes)):
        if position >= len(data):
            break
        reader.feed(data[position : position + size])
        position += size
        if count in (2, 5, 40):
            reader.evidence()
    return reader.evidence()


def test_decoration_changes_nothing():
    for sample in SAMPLES:
        plain = verdict_of(sample)
        for name, decorate in DECORATIONS.items():
            assert verdict_of(decorate(sample)) == plain, name


def test_chunks_and_early_looks_change_nothing():
    for sample in SAMPLES:
        assert in_chunks(sample.encode(), [90, 1, 7, 200]) == evidence_of(sample)


@given(damaged_logs(), CHUNK_SIZES)
def test_damaged_logs(data, sizes):
    evidence = evidence_of(data)
    assert in_chunks(data, sizes) == evidence
    verdict = diagnose_output(evidence)
    json.dumps(verdict.to_dict(), allow_nan=False)
    assert bool(verdict.findings) or verdict.status != "hung"
    for finding in verdict.findings:
        assert all(0 <= rank < MAX_RANKS for rank in finding.ranks)
        assert set(finding.ranks).isdisjoint(finding.waiting_ranks)


def test_alarms_count_each_warning_as_soon_as_it_begins():
    reader = LogReader()
    counts = []
    for part in (
        steps(0, 3),
        warning({})[:-15],
        "Missing ranks:\n",
        warning({1: "a"}),
        watchdog(0),
    ):
        reader.feed(part.encode())
        reader.evidence()
        counts.append(reader.alarms)
    assert counts == [0, 1, 1, 2, 3]


def test_an_impossible_rank_is_left_out():
    huge = 10**12
    assert answer(warning({2: "a", huge: "a"})) == ("hung", "lagging", [2])
    assert answer(f"a [ready ranks: 0, {huge}]\n") == ("hung", "lagging", [])
    assert answer(f"srun: error: n: tasks 0-{huge}: Killed\n") == ("failed", "crashed", [])


@pytest.mark.parametrize("filler", [b"x" * MAX_LINE, random.Random(1).randbytes(MAX_LINE)], ids=len)
def test_a_huge_line_or_junk_takes_little_memory(filler):
    reader = LogReader()
    tracemalloc.start()
    for _ in range(100_000_000 // MAX_LINE):
        reader.feed(filler)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    reader.feed(warning({2: "a"}).encode())
    assert peak < 10_000_000
    assert diagnose_output(reader.evidence()).findings[0].ranks == [2]


def test_only_the_latest_stalls_are_kept_and_the_verdict_says_so():
    verdict = verdict_of("".join(warning({rank: "a"}) for rank in range(3 * MAX_STALLS)))
    assert len(verdict.stalls) == MAX_STALLS
    assert verdict.findings[0].ranks == [3 * MAX_STALLS - 1]
    assert "too many stalls" in verdict.unseen[0].why


def test_one_high_number_does_not_imply_a_million_waiting_ranks():
    (finding,) = verdict_of(ompi(0, warning({1_000_000: GRADIENTS}))).findings
    assert (finding.ranks, finding.waiting_ranks) == ([1_000_000], [0])


def test_a_large_job():
    rows = {rank: GRADIENTS if rank == 9000 else "metric" for rank in range(16_384)}
    assert answer(ompi(0, warning(rows))) == ("hung", "diverged", [9000])


def test_python_3_15_reads_logs_without_the_search_library():
    code = """
import sys
import hvd_debug.diagnosis.timeline, hvd_debug.diagnosis.error_kinds
sys.modules["ahocorasick_rs"], sys.version_info = None, (3, 15)
from hvd_debug.logs import LogReader
reader = LogReader()
reader.feed(sys.stdin.buffer.read())
sys.stdout.buffer.write(reader.evidence().SerializeToString())
"""
    data = ("ERROR no disk\n" + warning({2: "a"})).encode()
    output = subprocess.check_output([sys.executable, "-c", code], input=data)
    assert output == in_chunks(data, [len(data)]).SerializeToString()


def test_a_carriage_return_completes_the_last_line():
    for output, *_ in COUNTS.values():
        assert verdict_of(output.replace("\n", "\r")).summary == verdict_of(output).summary
