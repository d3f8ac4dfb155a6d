"""What the HTML report shows, in a real browser."""

from dataclasses import replace

import pytest
from click.testing import CliRunner

from hvd_debug.commands import main
from hvd_debug.diagnosis import diagnose
from hvd_debug.verdict import (
    Finding,
    Link,
    Location,
    RankState,
    Side,
    Stall,
    Value,
    Verdict,
    Waiting,
)
from tests import page
from tests.paced_jobs import one_slower, paced_job
from tests.page import (
    LOWEST_CONTRAST,
    card,
    elements,
    search,
    shown_ranks,
    shows_its_end,
    texts,
)
from tests.unit import report_samples as samples
from tests.unit.report_samples import hung_job

browser, visit = page.browser, page.visit  # fixtures


def test_the_page_shows_the_whole_diagnosis(browser, visit):
    visit(hung_job(4))
    assert texts(browser, "h1")[0].startswith("Rank 2 (node1")
    assert texts(browser, ".source .current") == ["open(p).read()"]
    assert texts(browser, "#map .cause") == ["2"]
    assert texts(browser, "#map .waiting") == ["0", "1", "3"]
    assert texts(browser, "#graph .who") == ["Ranks 0-1,3", "Rank 2"]
    assert texts(browser, "#stacks .tag") == ["rank 2", "ranks 0-1,3"]
    assert texts(browser, "#operations tbody tr:first-child td") == [
        "ranks 0-1,3",
        "rank 2",
        "74 s",
    ]
    assert card(browser)["It differs"] == ["KMP_AFFINITY=scatter (unset on 0-1,3)"]


def test_a_verdict_from_a_log_needs_no_snapshot(browser, visit):
    finding = Finding("lagging", [900_000], [0, 1], ["grad"], "possible", "a rank is late")
    stalls = [Stall([900_000], ["grad"], 3, True)]
    visit(None, Verdict("hung", 1_000_000, finding.summary, [finding], stalls))
    assert texts(browser, "#stalls tbody td") == ["rank 900000", "grad (cut off)", "3"]
    assert texts(browser, "#graph .suspect .who") == ["Rank 900000"]
    assert len(texts(browser, "#map .suspect")) == 1 and not texts(browser, ".cause")


@pytest.mark.parametrize("size", [3, 12, 300])
def test_a_ring_is_drawn_closed_and_the_table_has_every_rank(browser, visit, size):
    order = sorted(range(size), key=lambda rank: rank * 7 % size)
    sides = [Side([a], ["recv"], waits_for=[b]) for a, b in zip(order, [*order[1:], order[0]])]
    finding = Finding("deadlock", sorted(order), [], ["recv"], "certain", "a cycle", sides=sides)
    waits = [Waiting(side.ranks, side.waits_for, side.operations, 9) for side in sides[:256]]
    visit(None, Verdict("hung", size, finding.summary, [finding], waits=waits))
    assert len(texts(browser, "#graph .who")) == len(texts(browser, ".arrow")) == min(size, 10)
    assert texts(browser, "#operations td[data-label=Waiting]") == [f"rank {r}" for r in order]


def test_the_cause_keeps_its_box_among_many_groups(browser, visit):
    finding = Finding("lagging", [300], list(range(300)), ["a"], "certain", "it is late")
    waits = [Waiting([rank], [300], [f"op{rank}"], 9) for rank in range(300)]
    visit(None, Verdict("hung", 301, finding.summary, [finding], waits=waits))
    assert texts(browser, "#graph .cause .who") == ["Rank 300"]
    assert len(texts(browser, ".arrow")) == 9


def test_a_logs_page_has_its_traceback_and_no_empty_column(browser, visit):
    lines = [*(f'  File "t.py", line {n}' for n in range(50)), "ValueError: <b>"]
    finding = Finding("crashed", [4], [0], ["gather"], "likely", "it raised", traceback=lines)
    visit(
        None, Verdict("hung", None, finding.summary, [finding], [Stall([], ["gather"], 1, False)])
    )
    assert texts(browser, "#ranks thead th") == ["Ranks", "State", "Waits on"]
    assert texts(browser, "#stalls th") == ["Operations", "Times"]
    assert "do not say which ranks are missing" in texts(browser, "#stalls")[0]
    assert texts(browser, ".traceback")[0].endswith("ValueError: <b>")
    assert shows_its_end(browser, ".traceback pre")


def test_a_mismatch_gives_each_side_its_own_arguments_and_lines(browser, visit):
    visit(None, samples.mismatch_on_a_gpu())
    assert card(browser)["Waiting on"][:4] == [
        "Rank 1: BROADCAST · elements 2048",
        "called at /a/t.py:30 in step dist.broadcast(x)",
        "now at /a/t.py:40 in step loss.item()",
        "Ranks 0,2-3: BROADCAST · elements 1024",
    ]
    assert texts(browser, "#ranks thead th")[-1] == "Now at"


def test_the_card_shows_the_chain_of_waits_and_the_values(browser, visit):
    snapshot, place = hung_job(4), Location("/a/serve.py", 19, "answer", "lock.acquire()")
    verdict = diagnose(snapshot)
    chain = [
        Link("thread Main", "reading from process 77", place),
        Link("process 77", "blocked in futex", place, 77, ["python", "<b>" * 2000]),
    ]
    values = [Value("len(batches)", "117", [2], place, "118", [0, 1, 3])]
    finding = replace(verdict.findings[0], chain=chain, values=values)
    visit(snapshot, replace(verdict, findings=[finding]), width=320)
    first, second, last = card(browser)["Chain"]
    assert first == "thread Main is reading from process 77 serve.py:19"
    assert second.startswith("process 77 (python <b><b>") and second.endswith("blocked in futex")
    assert last == "/a/serve.py:19 in answer lock.acquire()"
    assert card(browser)["Why"][0].startswith("len(batches) is 117 on rank 2, and 118 on ranks")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 320


def test_a_verdict_with_nothing_in_it_still_makes_a_page(browser, visit):
    visit(None, Verdict("unknown", None, "the output shows nothing"))
    assert texts(browser, "h1") == ["The output shows nothing"]


def test_ranks_that_are_held_up_are_shown_with_their_own_operation(browser, visit):
    visit(None, samples.deadlock_behind_a_barrier())
    assert card(browser)["Held up"] == ["Ranks 0,3: Barrier"]
    assert card(browser)["Waiting on"][0] == "Rank 1: recv · waits for rank 2"


def test_each_side_shows_its_last_calls(browser, visit):
    visit(None, samples.divergence_with_history())
    assert card(browser)["Last calls"] == [
        "Ranks 0-2: #7 all_gather · shape [4] · t.py:10 (the last alike)",
        "Rank 1: #8 all_gather · shape [4] · t.py:10",
        "Ranks 0,2: #8 reduce_scatter · shape [4] · t.py:12",
    ]
    assert "called by Averager" in texts(browser, ".finding")[0]


def test_a_log_counts_its_operations_once_and_draws_no_whole_job(browser, tmp_path):
    log, report = tmp_path / "job.log", tmp_path / "page.html"
    header = (
        "[2030-01-01 00:0{}:00.000001: W stall_inspector.cc:107] One or more tensors were "
        "submitted to be reduced, gathered or broadcasted by subset of ranks and are waiting for "
        "remainder of ranks for more than 60 seconds. \nMissing ranks:\n"
    )
    lists = [", ".join(f"grad{n}" for n in range(start, start + 6)) for start in (4, 0)]
    log.write_text("".join(f"{header.format(n)}2: [{lists[n]} ...]\n" for n in (0, 1)))
    CliRunner().invoke(main, ["logs", str(log), "--html", str(report)], catch_exceptions=False)
    browser.get(report.as_uri())
    listed = len(texts(browser, "#operations tbody tr"))
    assert texts(browser, "h1")[0].endswith(f"grad0 and {listed - 1} more")
    assert card(browser)["Waiting on"][0].endswith(f"and {listed - 2} more")
    assert texts(browser, "#map-title") == ["Ranks known so far"]
    assert "may have more ranks" in texts(browser, "#size-unknown")[0]
    assert shown_ranks(browser) == ["2", "0-1"]


def test_a_log_that_gives_the_size_draws_the_silent_rank(browser, tmp_path):
    log, report = tmp_path / "job.log", tmp_path / "page.html"
    waits = "".join(f"[rank{rank}]: RuntimeError: exchange timed out\n" for rank in (0, 1, 3))
    log.write_text("world_size=4\n" + waits)
    CliRunner().invoke(main, ["logs", str(log), "--html", str(report)], catch_exceptions=False)
    browser.get(report.as_uri())
    assert texts(browser, "#map .cell.unseen") == ["2"]
    assert not texts(browser, "#size-unknown")


def test_a_crashed_rank_has_a_line_a_branch_and_its_traceback(browser, visit):
    visit(samples.crashed_job())
    assert texts(browser, "#ranks tbody tr:first-child td:last-child") == [
        "loader.py:31 in decode raised ValueError: shard 17 is corrupt"
    ]
    assert (
        texts(browser, "#stacks > ul > li")[0] == "rank 2 loader.py:31 in decode raised ValueError"
    )
    target = browser.find_element("css selector", ".finding .traceback")
    assert target.is_displayed() and target.text.endswith("ValueError: shard 17 is corrupt")


def test_counts_are_not_rank_numbers_and_operations_sort_by_number(browser, visit):
    snapshot = hung_job(4, operations=101)
    snapshot.reports[0].identity.inferred_from = "its start"
    visit(snapshot)
    assert texts(browser, ".legend li") == ["Cause: 1 rank", "Waiting: 3 ranks"]
    assert texts(browser, "#operations tbody th") == [f"allreduce.{n}.weight" for n in range(101)]
    assert texts(browser, ".inferred") == ["The number of rank 0 was inferred from its start."]


def test_a_rank_that_may_be_waiting_is_not_drawn_as_not_waiting(browser, visit):
    snapshot = hung_job(4)
    parts = {"working": [0, 1, 2], "unknown": [3]}
    states = [RankState(ranks, state, [], None, None) for state, ranks in parts.items()]
    visit(snapshot, Verdict("unknown", 4, "nothing is seen", rank_states=states))
    assert texts(browser, ".legend li") == ["Not known: 1 rank", "Not waiting: 3 ranks"]


@pytest.mark.parametrize("width", [320, 1280])
def test_a_straggler_has_a_card_and_a_lane_of_its_own(browser, visit, width):
    visit(paced_job(8, one_slower({5}, 0.3)).snapshot, width=width)
    assert texts(browser, ".finding h2") == ["Straggler: rank 5"]
    assert texts(browser, ".lane .tag") == ["rank 5", "ranks 0-4,6-7"]
    assert texts(browser, ".lane figcaption")[1::4] == [
        "Waiting 1% now",
        "Waiting 24% now · 23% before",
    ]
    assert texts(browser, "h1")[0].startswith("Rank 5 (node2) is last in")
    assert texts(browser, "#graph .who") == ["Ranks 0-4,6-7", "Rank 5"]
    search(browser, "straggler")
    assert shown_ranks(browser) == ["5"]
    assert texts(browser, ".lane .axis")[0] == "60 s agonow"
    assert max(label.size["height"] for label in elements(browser, ".axis *, .scale *")) < 20
    script = "return [...document.querySelectorAll('.lane .line')].map((e) => e.getBBox().width)"
    assert browser.execute_script(script) == pytest.approx([120] * 8, abs=3)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert browser.execute_script(LOWEST_CONTRAST) >= 4.5


def test_turns_mark_no_rank_and_a_steps_time_is_divided(browser, visit):
    def work(rank, chance, step):
        return one_slower({step % 3}, 1.2, jitter=0)(rank, chance, step)

    visit(paced_job(3, work).snapshot)
    assert texts(browser, ".finding h2") == ["Slow by turns: ranks 0-2"]
    assert elements(browser, ".cell.straggler") == []
    assert texts(browser, ".parts label")[:2] == ["Input 36%", "Compute 27%"]
