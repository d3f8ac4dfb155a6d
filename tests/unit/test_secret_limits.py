"""Huge and repetitive text is redacted whole, in bounded time and memory."""

import tracemalloc

import pytest

from hvd_debug.privacy import named_secrets, secrets
from hvd_debug_proto.snapshot_pb2 import Snapshot
from tests.unit.redacting import SECRET, job, redacted


def test_thousands_of_secrets_are_all_hidden():
    values = [f"value-{'x' * (number % 40)}-{number}-end" for number in range(3000)]
    snapshot = job({f"TOKEN_{n}": value for n, value in enumerate(values)}, output=" ".join(values))
    assert set(redacted(snapshot).snapshot.output_tail.split()) == {"[redacted]"}


@pytest.mark.parametrize("form", ["token={}", "token='{}'", "<token>{}</token>", "token:\n {}"])
def test_a_long_secret_is_hidden_to_its_end(form):
    cleaned = redacted(job(output=form.format(SECRET * 1000))).snapshot
    assert cleaned.output_tail == form.format("[redacted]")


@pytest.mark.parametrize("start", ["token=", "token='", "| token | ", "<token>", "me:", "hf_", ""])
def test_one_huge_word_takes_memory_in_proportion(start):
    """Work that grew with the square of the length would not end within the test's time limit."""
    size = 300_000
    snapshot = Snapshot(output_tail=start + "a1" * (size // 2) + " @")
    tracemalloc.start()
    try:
        redacted(snapshot)
        assert tracemalloc.get_traced_memory()[1] < 10 * size + 2e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("unit", ["token:", "<token>", "token='", "| token ", "token\n", "token."])
def test_each_name_reads_a_bounded_part_of_what_follows(unit, monkeypatch):
    judged = []
    monkeypatch.setattr(named_secrets, "is_secret", lambda name, value, tie: judged.append(value))
    text = "token=x " + unit * 400
    redacted(Snapshot(output_tail=text))
    assert 0 < max(map(len, judged)) <= 512


def test_more_secrets_than_can_be_searched_for_are_hidden_where_named_and_that_is_said(monkeypatch):
    monkeypatch.setattr(secrets, "_MAX_COPY_CHARACTERS", 20)
    found = redacted(job({"A_TOKEN": "short-1", "B_TOKEN": "a-long-one-" * 3}))
    assert "a-long-one" not in str(found.snapshot)
    assert "not the copies of the longest" in str(found.removed)
