"""Verdicts on synthetic recordings: the orders of failure that real jobs seldom give on demand."""

import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvd_debug.diagnosis.live import diagnose
from hvd_debug_proto.parts import add_members
from hvd_debug_proto.report_pb2 import COLLECTIVE, RECEIVE, SEND, Arguments, Ending, Frame
from tests.builders import Job, own
from tests.mpi_model import add_thread

CLOSED = {"exception": "RuntimeError", "message": "[gloo] Connection closed by peer"}
TIMED_OUT = {"exception": "RuntimeError", "message": "[gloo] Timed out waiting 30000ms for recv"}


class RecordedJob(Job):
    def __init__(self, size, **groups):
        super().__init__(size)
        for name, members in {"world": range(size), **groups}.items():
            key = add_members(self.parts, members)
            for rank in members:
                self.reports[rank].ClearField("horovod")
                self.reports[rank].recording.groups.add(id=name, members=key, own_rank=rank)

    def calls(self, ranks, name, group="world", *, done=False, **arguments):
        for rank in ranks:
            known = next(one for one in self.reports[rank].recording.groups if one.id == group)
            known.collectives += 1
            details = {"sequence": known.collectives, "arguments": Arguments(**arguments)}
            self.records(rank, name, done, group=group, **details)
        return self

    def records(self, rank, name, done=False, group="world", **details):
        recording = self.reports[rank].recording
        common = {"library": "mpi4py", "age_s": self.age_s, "site": own(30), "blocking": not done}
        (recording.recent if done else recording.open).add(
            name=name, group=group, **{**common, **details}
        )
        return self

    def ends(self, ranks, age_s, **how):
        for rank in ranks:
            self.reports[rank].ending.CopyFrom(Ending(age_s=age_s, **{"gone": True, **how}))
        return self

    def confidences(self):
        return {r: f.confidence for f in diagnose(self.snapshot).findings for r in f.ranks}

    def causes(self):
        return [(finding.kind, finding.ranks) for finding in diagnose(self.snapshot).findings]


def test_a_rank_that_moved_on_with_the_wrong_root_is_named_and_not_the_stuck_one():
    job = RecordedJob(4).calls([0, 1], "Bcast", done=True, root=0).calls([3], "Bcast", root=0)
    job.calls([2], "Bcast", done=True, root=2).calls([0, 1, 2], "Barrier")
    assert job.causes() == [("mismatch", [2])]


def test_shapes_stand_side_by_side():
    job = RecordedJob(4).calls([0, 1, 3], "Allreduce", shape="[8]")
    (finding,) = diagnose(job.calls([2], "Allreduce", shape="[6]").snapshot).findings
    assert (finding.kind, finding.ranks) == ("mismatch", [2])
    assert [side.arguments for side in finding.sides] == [{"shape": "[6]"}, {"shape": "[8]"}]


def test_an_argument_that_one_rank_did_not_record_is_no_mismatch():
    job = RecordedJob(3).calls([0, 1], "Bcast", shape="[8]").calls([2], "Bcast")
    assert job.causes() == [("transport", [])]


def test_both_halves_of_a_message_are_no_deadlock():
    job = RecordedJob(2).records(0, "Send", kind=SEND, peer=1, tag=1, sequence=1)
    assert job.records(1, "Recv", kind=RECEIVE, peer=0, sequence=1).causes() == [("transport", [])]


def test_ranks_ahead_on_the_gpu_wait_for_the_one_behind():
    job = RecordedJob(3).calls(range(3), "all_reduce", done=True, device="cuda")
    job.calls([0, 2], "all_reduce", done=True, device="cuda").lags([1])
    assert job.causes() == [("lagging", [1])]
    job.ends([0], 3, signal=signal.SIGABRT).ends([1, 2], 2, signal=signal.SIGTERM)
    assert job.causes() == [("lagging", [1])]


def test_a_time_out_and_the_launchers_signals_accuse_nobody():
    job = RecordedJob(4).calls([0, 1, 3], "all_reduce").lags([2])
    job.ends([0], 3, **TIMED_OUT).ends([1], 2.9, **CLOSED).ends([2, 3], 2.9, signal=signal.SIGKILL)
    assert job.causes() == [("lagging", [2])]


def test_a_time_out_outside_communication_is_the_ranks_own():
    job = RecordedJob(2).calls([0], "barrier").ends([0], 2, **CLOSED)
    job.ends([1], 3, exception="RuntimeError", message="DataLoader timed out after 5 seconds")
    assert job.causes() == [("crashed", [1])]


def test_a_victim_may_be_heard_of_before_the_killed_rank():
    job = RecordedJob(3).ends([0], 3.1, **CLOSED).ends([1], 3, signal=signal.SIGKILL)
    assert job.ends([2], 2.9, signal=signal.SIGTERM).causes() == [("crashed", [1])]


def test_a_later_error_follows_from_the_first():
    job = RecordedJob(3).ends([1], 9, exception="KeyError").ends([0], 4, exception="OSError")
    assert job.ends([2], 8.9, exit_code=143, orderly=True).causes() == [("crashed", [1])]


@pytest.mark.parametrize(
    ("killed_by", "advice"),
    [
        (signal.SIGABRT, "crashed while it was exiting"),
        (signal.SIGSEGV, "crashed while it was exiting"),
        (signal.SIGTERM, "may leave only when all do"),
        (0, "may leave only when all do"),
    ],
)
def test_a_crash_on_the_way_out_is_told_from_leaving_early(killed_by, advice):
    job = RecordedJob(3).calls([1, 2], "barrier").ends([0], 3, orderly=True, signal=killed_by)
    (finding,) = diagnose(job.snapshot).findings
    assert finding.ranks == [0] and advice in " ".join(finding.advice)


@pytest.mark.parametrize(("peers_signal", "is_early"), [(0, False), (signal.SIGTERM, True)])
def test_a_status_is_not_early_if_every_rank_ran_to_its_end(peers_signal, is_early):
    job = RecordedJob(2).ends([0], 3, orderly=True, exit_code=7)
    job.ends([1], 2.9, orderly=True, signal=peers_signal)
    (finding,) = diagnose(job.snapshot).findings
    assert finding.ranks == [0] and "with status 7" in finding.summary
    assert ("early" in finding.summary) == ("may leave only" in finding.advice[0]) == is_early


def test_a_status_that_was_lost_does_not_shift_the_blame():
    job = RecordedJob(3).calls([0, 2], "barrier").ends([1, 2], 2)
    assert job.ends([0], 2, signal=signal.SIGKILL).causes() == [("crashed", [1])]


def test_an_unrecorded_rank_that_is_gone_may_just_have_finished():
    job = Job(2).works([1])
    job.reports[0].ending.gone = True
    assert diagnose(job.snapshot).findings == []


def test_ranks_killed_together_name_nobody():
    assert RecordedJob(3).ends(range(3), 2, signal=signal.SIGKILL).causes() == []


def test_an_async_horovod_operation_is_placed_where_it_was_submitted():
    job = Job(3).waits([0, 1], "allreduce.loss").waits([2], "grouped_allreduce.extra_1of2")
    call = {"library": "horovod", "name": "grouped_allreduce.extra", "site": own(12)}
    job.reports[2].recording.open.add(**call)
    (finding,) = diagnose(job.snapshot).findings
    assert (finding.kind, finding.ranks, finding.location.line) == ("diverged", [2], 12)


def test_requests_that_a_limit_cut_off_lower_the_confidence():
    job = RecordedJob(3).lags([1]).lags([2], line=50)
    job.reports[0].recording.counts_messages = job.reports[1].recording.counts_messages = True
    job.records(0, "Irecv", kind=RECEIVE, peer=1, thread=0)
    assert job.confidences() == {1: "certain"}
    job.records(0, "Waitall", kind=RECEIVE, group="", omitted=300, thread=0)
    assert job.confidences() == {1: "likely"}
    job.reports[1].recording.groups[0].sent[0] = 1
    assert job.confidences() == {1: "possible"}


def test_an_older_recording_that_has_lost_its_sends_accuses_nobody_for_sure():
    job = RecordedJob(3).lags([1]).lags([2], line=50)
    for peer in (1, 2):
        job.records(0, "Irecv", kind=RECEIVE, peer=peer, sequence=1)
        for _ in range(32):
            job.records(peer, "Barrier", done=True, group="self")
    assert job.confidences() == {1: "possible", 2: "possible"}


def test_a_rank_that_polls_in_a_loop_that_may_be_idle_is_not_known():
    job = RecordedJob(3).calls([0], "Barrier").lags([2]).lags([1], line=50, target="")
    job.records(1, "Iprobe", kind=RECEIVE, peer=2, blocking=False, polled_s=0.1, thread=0)
    assert job.confidences() == {1: "possible", 2: "certain"}


GETS = Frame(file="/lib/python3.11/queue.py", function="get")
JOINS = Frame(file="/lib/python3.11/threading.py", function="join")


@pytest.mark.parametrize(
    ("main", "receiver", "has_a_free_thread", "culprit"),
    [
        ([], "inbox.put(comm.recv())", False, 1),
        ([GETS], "comm.recv()", False, 1),
        ([GETS], "inbox.put(comm.recv())", False, 2),
        ([JOINS], "comm.recv()", False, 2),
        ([JOINS], "comm.recv()", True, 1),
    ],
)
def test_a_second_threads_receive_counts_if_the_main_thread_depends_on_it(
    main, receiver, has_a_free_thread, culprit
):
    """Rank 0 waits for rank 1, which has a thread that waits for rank 2."""
    job = RecordedJob(3).lags([2]).at([1], own(20), *main)
    job.records(0, "recv", kind=RECEIVE, peer=1, thread=0)
    job.records(1, "recv", kind=RECEIVE, peer=2, thread=71)
    add_thread(job, 1, 71, "listen", own(8, "listen", receiver))
    if has_a_free_thread:
        add_thread(job, 1, 72, "train")
    assert job.causes() == [("lagging", [culprit])]


@given(st.integers(2, 30).flatmap(lambda size: st.permutations(range(size))), st.data())
@settings(max_examples=30)
def test_a_lagging_rank_is_found_through_a_chain_of_groups_and_messages(order, data):
    """Each rank in turn comes to wait for an earlier one, so all wait for the first."""
    groups, placed = {}, 1
    while placed < len(order):
        ranks = order[placed : placed + data.draw(st.integers(1, 4))]
        groups[f"group {placed}"] = [data.draw(st.sampled_from(order[:placed])), *ranks]
        placed += len(ranks)
    job = RecordedJob(len(order), **groups).lags(order[:1])
    for group, (awaited, *ranks) in groups.items():
        kind = data.draw(st.sampled_from([COLLECTIVE, SEND, RECEIVE]))
        for rank in ranks:
            if kind == COLLECTIVE:
                job.calls([rank], "allreduce", group)
            else:
                job.records(rank, "recv", kind=kind, peer=awaited, sequence=1)
    job.snapshot.reports.sort(key=lambda report: order.index(report.identity.rank))
    assert job.causes() == [("lagging", order[:1])]


def counted(size, **groups):
    job = RecordedJob(size, **groups)
    for report in job.reports:
        report.recording.counts_messages = True
    return job


@pytest.mark.parametrize(("group", "tag"), [("world", 8), ("copy", 7)])
def test_a_finished_sender_with_another_tag_or_communicator_did_not_leave_early(group, tag):
    job = counted(3, copy=range(3)).records(1, "Recv", kind=RECEIVE, peer=0, tag=7)
    job.ends([0, 2], job.age_s, orderly=True, gone=False)
    assert job.causes() == [("crashed", [0])]
    job.records(0, "Send", True, group, kind=SEND, peer=1, tag=tag, sequence=1)
    next(one for one in job.reports[0].recording.groups if one.id == group).sent[1] = 1
    (finding,) = diagnose(job.snapshot).findings
    assert (finding.ranks, finding.confidence) == ([0, 1], "likely")
    assert [side.arguments for side in finding.sides] == [{"tag": str(tag)}, {"tag": "7"}]


@pytest.mark.parametrize(("senders", "confidence"), [([1, 2], "certain"), ([1], "possible")])
def test_a_rank_that_never_answered_a_wildcard_may_be_a_bystander(senders, confidence):
    job = counted(3).records(0, "Recv", kind=RECEIVE, tag=7).calls([2], "Barrier")
    job.records(1, "Recv", kind=RECEIVE, peer=0, tag=7)
    for rank in senders:
        job.reports[rank].recording.groups[0].sent[0] = 1
        job.reports[0].recording.groups[0].received[rank] = 1
    assert job.confidences() == dict.fromkeys(range(3), confidence)


def test_a_rank_whose_mpi_calls_go_to_the_other_recorder_is_not_absent():
    job = counted(3, compiled=range(3)).calls([2], "Barrier").calls([0, 1], "Barrier", "compiled")
    for report in job.reports[:2]:
        report.recording.started.append("mpi")
        report.recording.open[0].library = "mpi"
    assert set(job.confidences().values()) <= {"possible"}


def test_a_rank_that_waits_in_a_compiled_exit_handler_has_not_left_early():
    job = counted(3).records(1, "MPI_Recv", kind=RECEIVE, peer=2).calls([2], "MPI_Allreduce")
    for report in job.reports:
        report.recording.started.append("mpi")
        for call in report.recording.open:
            call.library = "mpi"
    job.ends([2], job.age_s + 1, orderly=True, gone=False)
    job.ends([0], job.age_s, orderly=True, gone=False, exception="Error")
    assert job.confidences() == {0: "certain"}


def test_two_roots_on_two_lines_are_a_mismatch():
    job = RecordedJob(2).calls([0], "Reduce", root=0).calls([1], "Reduce", root=1)
    job.reports[1].recording.open[0].site.line += 2
    (finding,) = diagnose(job.snapshot).findings
    assert (finding.kind, finding.ranks) == ("mismatch", [0, 1])
    assert finding.summary == "ranks 0-1 disagree on the root of Reduce"


def test_a_rank_that_skipped_a_call_and_got_to_the_end_did_not_leave_early():
    job = RecordedJob(3).calls([0, 1], "Fence", done=True).calls([2], "Free", done=True)
    job.calls([0, 1], "Free").ends([2], job.age_s, orderly=True, gone=False)
    assert job.causes() == [("diverged", [2])]


@pytest.mark.parametrize(("received", "is_told"), [(0, True), (1, False)])
def test_a_deadlock_shows_a_message_that_was_left_with_another_tag(received, is_told):
    job = counted(2).records(0, "Recv", kind=RECEIVE, peer=1, tag=7).calls([1], "Barrier")
    job.records(1, "Send", True, kind=SEND, peer=0, tag=8, sequence=1)
    job.reports[1].recording.groups[0].sent[0] = 1
    job.reports[0].recording.groups[0].received[1] = received
    (finding,) = diagnose(job.snapshot).findings
    assert (finding.kind, finding.ranks) == ("deadlock", [0, 1])
    assert finding.summary.endswith("rank 0 awaits tag 7, but was sent tag 8") == is_told


@pytest.mark.parametrize(("status", "causes"), [(0, []), (9, [("crashed", [0])])])
def test_the_last_stacks_of_a_job_that_ended_well_show_no_wait(status, causes):
    job = RecordedJob(3).ends([0], 2, exit_code=0).ends([1, 2], 1)
    for report in job.reports:
        report.ClearField("recording")
        call = report.stack_call
        call.library, call.name, call.age_s, call.frozen = "mpi", "MPI_Barrier", job.age_s, True
    job.snapshot.job.exit_status = status
    assert job.causes() == causes


@pytest.mark.parametrize(("ranks_per_host", "confidence"), [(1, "likely"), (2, "possible")])
def test_a_silent_sidecar_on_a_host_that_answers_may_only_be_slow(ranks_per_host, confidence):
    job = Job(2, ranks_per_host=ranks_per_host).waits([0], "grad").loses([1])
    (finding,) = diagnose(job.snapshot).findings
    assert (finding.kind, finding.confidence) == ("unreachable", confidence)
