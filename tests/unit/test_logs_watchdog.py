"""The NCCL watchdog's counts: who is behind, who ran something else, or that all had entered."""

import pytest

from hvd_debug.diagnosis import diagnose
from hvd_debug_proto.snapshot_pb2 import Snapshot
from tests.builders import Job, own
from tests.job_output import answer, evidence_of, verdict_of, watchdog, work_counts

SIZE = "n1:7:8 [0] NCCL INFO comm 0x55 rank 0 nranks {} cudaDev 0 busId 1000 - Init COMPLETE\n"
ECC = (
    "[PG 0 (default_pg) Rank 5] Process group watchdog thread terminated with exception: "
    "CUDA error: uncorrectable ECC error encountered\n"
)
NO_ID = (
    "[rank{0}]: torch.distributed.DistBackendError: [{1}] is setting up NCCL communicator and "
    "retrieving ncclUniqueId from [0] via c10d key-value store by key '{2}', but store->get('{2}') "
    "got error: {3}\n"
)
TIMEOUT = "wait timeout after 600000ms, keys: /default_pg/0//cuda//0"


def waits(ranks, *arguments, group="0", **options):
    return "".join(
        watchdog(rank, *arguments, **options)
        + work_counts(rank, 14, 11, group, options.get("group_rank"))
        for rank in ranks
    )


def told(rank, enqueued):
    return work_counts(rank, enqueued, min(enqueued, 11), timed_out=False)


CASES = {
    "one is behind": (waits([0, 1, 3]) + told(2, 11), "lagging", [2]),
    "one has not begun": (waits([0, 1]) + told(2, -1), "lagging", [2]),
    "one was told, and has entered": (waits([0, 1]) + told(2, 12), "lagging", []),
    "one is silent": (SIZE.format(4) + waits([0, 1, 3]), "lagging", []),
    "all have entered": (SIZE.format(3) + waits([0, 1]) + told(2, 13), "transport", []),
    "all that we see have entered": (waits([0, 1, 2]), "lagging", []),
    "another operation": (waits([0, 1, 3]) + waits([2], "BROADCAST"), "diverged", [2]),
    "another size": (waits([0, 1, 3]) + waits([2], elements=9), "mismatch", [2]),
    "sizes that may differ": (
        waits([0, 1], "ALLTOALL_BASE") + waits([2], "ALLTOALL_BASE", elements=9),
        "lagging",
        [],
    ),
    "most are silent": (SIZE.format(8) + waits([0, 1]) + waits([2], "REDUCE"), "diverged", []),
    "another group's operation": (
        waits([0, 1]) + waits([2], "BROADCAST", group="7", group_rank=0),
        "lagging",
        [],
    ),
    "behind, as it waits in another group": (
        waits([0, 1]) + waits([2], group="7", group_rank=0) + told(2, 11),
        "lagging",
        [],
    ),
    "messages have other numbers": (waits([0], "RECV") + told(1, 3), "lagging", []),
    "an ECC error": (ECC + f"  what():  {ECC}" + waits([0, 1]), "crashed", [5]),
    "an ECC error in a subgroup": (ECC.replace("PG 0", "PG 3") + waits([0]), "crashed", []),
    "no id": (NO_ID.format(1, 1, 0, TIMEOUT), "lagging", [0]),
    "no id in a subgroup": (NO_ID.format(5, 1, 0, TIMEOUT), "lagging", []),
    "no id for a pair": (NO_ID.format(1, 1, "2:3", TIMEOUT), "lagging", []),
}


@pytest.mark.parametrize("case", CASES)
def test_who_is_named(case):
    output, kind, ranks = CASES[case]
    assert answer(output) == ("hung", kind, ranks)


def test_the_wording_of_pytorch_2_4():
    def line(rank, enqueued):
        return (
            f"[rank{rank}]:[E506] [PG 0 (default_pg) Rank {rank}] Exception (either an error or "
            f"timeout) detected by watchdog at work: 12, last enqueued NCCL work: {enqueued}, "
            "last completed NCCL work: 11.\n"
        )

    output = "".join(watchdog(r, "REDUCE" if r else "GATHER") + line(r, 12) for r in range(3))
    assert answer(output) == ("hung", "diverged", [0])


def test_half_a_count_does_not_make_a_rank_late():
    output = waits([0, 1]) + told(2, 12)
    for end in range(len(waits([0, 1])), len(output)):
        assert verdict_of(output[:end]).findings[0].ranks == []


def test_a_rank_is_only_a_suspect_while_other_groups_are_in_use():
    (finding,) = verdict_of(waits([0, 1]) + told(2, 11) + waits([3], group="7")).findings
    assert (finding.ranks, finding.confidence) == ([2], "possible")


def test_the_counts_and_the_silent_ranks_are_shown():
    (finding,) = verdict_of(CASES["one is behind"][0]).findings
    assert "in process group 0, rank 2 enqueued work 11 and completed 11" in finding.evidence
    assert "rank 2 printed no time-out" in verdict_of(CASES["one is silent"][0]).summary
    assert "printed no" not in verdict_of(waits([64, 65])).summary


@pytest.mark.parametrize(("printed", "named"), [("", []), (ECC, [5])], ids=["time-out", "ECC"])
def test_an_aborted_rank_is_a_victim_unless_its_output_shows_an_error(printed, named):
    job = Job(6)
    for report in job.reports:
        report.ClearField("horovod")
        report.surroundings.gpus.add(busy_percent=100)
        report.ending.gone = True
        report.ending.age_s, report.ending.signal = (3, 6) if report.identity.rank == 5 else (2, 15)
    job.at(range(6), own(40, source="total += loss.item()"))
    job.snapshot.output.CopyFrom(evidence_of(printed + waits([0])))
    (finding,) = diagnose(job.snapshot).findings
    assert finding.ranks == named


def test_a_time_out_that_names_nobody_is_no_verdict_on_a_running_job():
    snapshot = Snapshot(job={"world_size": 2}, output=evidence_of(waits([0])))
    assert diagnose(snapshot).status == "unknown"
