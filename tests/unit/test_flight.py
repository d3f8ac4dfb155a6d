"""From Flight Recorder's entries to calls and counts; call sites; and when it is switched on."""

import contextlib
import dis
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from hvd_debug import open_bundle
from hvd_debug_daemon.inrank import flight_switch
from hvd_debug_daemon.probes import cpython, flight_support, python_code
from hvd_debug_daemon.probes.errors import Unreadable
from hvd_debug_daemon.probes.memory import Memory, mapped_files
from hvd_debug_proto import flight
from hvd_debug_proto.report_pb2 import RECEIVE, SEND, Parts
from tests.generator.corpus import CORPUS


def row(name, collective, p2p=0, *, state="completed", group=(0, "0", "default_pg"), **more):
    return {
        "pg_id": group[0],
        "process_group": group[1:],
        "profiling_name": name,
        "collective_seq_id": collective,
        "p2p_seq_id": p2p,
        "is_p2p": "-" in name,
        "input_sizes": [[2, 3]],
        "input_dtypes": ["BFloat16"],
        "output_sizes": [],
        "state": state,
        "retired": state == "completed",
        "time_created_ns": 10**9,
        **more,
    }


def read(rows, members=None, statuses=None):
    keys = [f"last_{key}_collective" for key in flight.Status._fields]
    dump = {
        "entries": rows,
        "pg_config": {name: {"ranks": str(ranks)} for name, ranks in (members or {}).items()},
        "pg_status": {str(n): dict(zip(keys, status)) for n, status in (statuses or {}).items()},
    }
    parts = Parts()
    recording = flight.recording([flight.from_dump(dump, 8 * 10**9)], 4, parts)
    return recording, {g.id: list(parts.members[g.members].ranks) for g in recording.groups}


def test_a_rank_that_ran_ahead_has_several_open_calls():
    states = ["completed", "started", "scheduled"]
    recording, members = read([row("nccl:all_reduce", n, state=s) for n, s in enumerate(states, 1)])
    (group,) = recording.groups
    assert (group.collectives, group.started, group.completed) == (3, 2, 1)
    assert members == {"nccl:0": [0, 1, 2, 3]}
    assert [(call.sequence, call.started) for call in recording.open] == [(2, True), (3, False)]
    call = recording.open[0]
    assert (call.name, call.age_s, call.inputs) == ("all_reduce", 7, ["bfloat16[2, 3]"])
    assert (call.arguments.shape, call.arguments.device) == ("[2, 3]", "cuda")


@pytest.mark.parametrize("state", ["completed", "scheduled"])
def test_the_messages_of_a_batch_share_the_state_of_its_last_entry(state):
    group = (1, "5", "mesh_pp")
    rows = [
        row("nccl:send 0->1", 0, 1, state="scheduled", group=group),
        row("nccl:recv 0<-1", 0, 1, state="scheduled", group=group),
        row("nccl:coalesced", 0, 1, state=state, group=group, is_p2p=True),
    ]
    recording, _ = read(rows, {"5": [2, 3]})
    calls = recording.recent if state == "completed" else recording.open
    assert [(call.kind, call.peer) for call in calls] == [(SEND, 3), (RECEIVE, 3)]
    assert len(recording.open) + len(recording.recent) == 2


@pytest.mark.parametrize(("last", "still_open"), [("started", [2, 3, 4]), ("completed", [])])
def test_calls_that_timed_out_stay_open_until_a_later_one_completes(last, still_open):
    states = ["completed", "started", "started", last]
    rows = [row("nccl:all_reduce", n, state=s, retired=True) for n, s in enumerate(states, 1)]
    recording, _ = read(rows, statuses={0: (4, 4, 4)})
    assert [call.sequence for call in recording.open] == still_open


def test_with_blocking_waits_no_call_is_taken_as_unfinished():
    recording, _ = read([row("nccl:all_reduce", 1, state="scheduled")], statuses={0: (-1, -1, -1)})
    assert not recording.open and len(recording.recent) == 1
    assert not recording.groups[0].HasField("completed")


def test_a_collective_that_raised_is_not_waited_for_but_an_early_receive_is():
    rows = [
        row("gloo:all_reduce", 1, state="scheduled"),
        row("gloo:recv 0<-1", 1, 1, state="scheduled"),
        row("gloo:all_reduce", 2, 1),
    ]
    assert [call.name for call in read(rows)[0].open] == ["recv"]


def test_gloos_threads_may_finish_out_of_order():
    rows = [row("gloo:all_reduce", n, state="scheduled", retired=n == 2) for n in (1, 2)]
    assert [call.sequence for call in read(rows)[0].open] == [1]


def test_shapes_that_may_differ_between_ranks_are_no_arguments():
    (call,) = read([row("nccl:all_to_all", 1)])[0].recent
    assert call.inputs and not call.arguments.shape


def test_groups_with_one_name_have_different_ids():
    rows = [row("nccl:all_reduce", 1, group=(1, "2", "split"))]
    assert read(rows, {"2": [0, 1]})[1].keys().isdisjoint(read(rows, {"2": [2, 3]})[1])
    again = [row("nccl:all_reduce", 500), row("nccl:all_reduce", 1, group=(1, "0", "default_pg"))]
    assert len(read(again)[1]) == 2


def test_gloos_nameless_members_are_given_to_no_subgroup():
    rows = [row("gloo:barrier", 1, group=(1, "1", "undefined"))]
    assert read(rows, {"": [0, 1]})[1] == {"gloo:1": []}


def test_what_the_limits_cut_off_is_counted():
    rows = [row("nccl:all_reduce", n, state="scheduled") for n in range(11, 211)]
    statuses = {0: (210, -1, 4), 1: (9, -1, 9)}
    recording, _ = read(rows, {"0": [0, 1], "7": [0, 1]}, statuses)
    busy, forgotten = recording.groups
    assert len(recording.open) + busy.omitted == 210 - 4
    assert forgotten.at_least and not busy.at_least


def test_every_instruction_of_real_code_has_the_line_that_python_gives_it():
    code = subprocess.Popen._execute_child.__code__
    with Memory(os.getpid()) as memory:
        layout = cpython.find(memory, mapped_files(os.getpid())).layout
        reader = python_code.CodeReader(memory, layout)
        for offset, line in dis.findlinestarts(code):
            if line is not None:
                assert reader.frame(id(code), offset) == (code.co_filename, line, code.co_name)


@pytest.mark.parametrize(
    ("version", "own_setting", "expected"),
    [
        ("2.6.0+cu124", None, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}),
        ("2.10.0a0", None, {"TORCH_FR_BUFFER_SIZE": "2000"}),
        ("2.9.1", "TORCH_NCCL_TRACE_BUFFER_SIZE", {}),
        ("2.11.0", None, {}),
        ("2.1.2", None, {}),
        ("unknown", None, {}),
    ],
)
def test_it_is_switched_on_only_where_it_is_off_and_the_user_has_not_chosen(
    monkeypatch, version, own_setting, expected
):
    changed = {}
    monkeypatch.setattr(os, "environ", {own_setting: "0"} if own_setting else {})
    monkeypatch.setattr(os, "putenv", changed.__setitem__)
    flight_switch.switch_on(version)
    assert changed == expected


@pytest.mark.parametrize(
    ("version", "has_nccl", "own_setting", "is_set"),
    [
        ("2.14.1+cu130", True, "OTHER", True),
        ("2.14.1+cu130", True, "TORCH_NCCL_ENABLE_TIMING", False),
        ("2.14.1+cu130", True, "NCCL_ENABLE_TIMING", False),
        ("2.14.1+cpu", False, "OTHER", False),
        ("2.15.0+cu130", True, "OTHER", False),
    ],
)
def test_kernels_are_timed_unless_the_user_has_chosen(
    monkeypatch, version, has_nccl, own_setting, is_set
):
    changed = {}
    module = SimpleNamespace(ProcessGroupNCCL=object) if has_nccl else SimpleNamespace()
    monkeypatch.setitem(sys.modules, "torch.distributed", module)
    monkeypatch.setattr(os, "environ", {own_setting: "0"})
    monkeypatch.setattr(os, "putenv", changed.__setitem__)
    flight_switch.switch_on(version)
    assert changed == ({"TORCH_NCCL_ENABLE_TIMING": "1"} if is_set else {})


@pytest.mark.parametrize(
    ("thread", "release", "size", "expected"),
    [
        ("pt_nccl_watchdg", (2, 6), None, "switched off.*TORCH_NCCL_TRACE_BUFFER_SIZE=2000"),
        ("pt_gloo_runloop", (2, 14), "0", "switched off.*TORCH_FR_BUFFER_SIZE=2000"),
        ("pt_gloo_runloop", (3, 0), None, "PyTorch 3.0 keeps"),
        ("pt_nccl_watchdg", (2, 14), None, None),  # NCCL makes it at the first collective
        ("pt_gloo_runloop", (2, 7), None, None),
        ("python", (2, 9), None, None),
    ],
)
def test_a_missing_recorder_is_a_gap_only_if_a_group_should_have_one(
    thread, release, size, expected
):
    script = f"print({thread!r}, end='', file=open('/proc/self/comm', 'w')); print(); input()"
    env = {"TORCH_FR_BUFFER_SIZE": size} if size else {}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-Suc", script], env=env, **pipes) as rank:
        rank.stdout.readline()
        with pytest.raises(Unreadable, match=expected) if expected else contextlib.nullcontext():
            flight_support.explain_absence(rank.pid, release)
        rank.kill()


def test_the_default_groups_count_outlives_its_entries():
    rows = [row("nccl:all_reduce", 2100, group=(1, "1", "undefined"))]
    statuses = {0: (7, -1, 7), 1: (2100, -1, 2100)}
    _, forgotten = read(rows, {"0": [0, 1], "1": [0, 1]}, statuses)[0].groups
    assert (forgotten.at_least, forgotten.completed) == (True, 7)


@pytest.mark.parametrize(("p2p", "expected"), [(0, [4]), (9, [2, 4])])
def test_an_open_collective_that_the_count_has_passed_is_stale_unless_messages_count(p2p, expected):
    rows = [row("nccl:all_reduce", n, p2p, state="scheduled") for n in (2, 4)]
    recording, _ = read(rows, statuses={0: (4, -1, 3)})
    assert [call.sequence for call in recording.open] == expected


def test_a_coalesced_call_is_compared_by_all_its_elements():
    two = {"input_sizes": [[2, 3], [4]], "input_dtypes": ["Float", "Float"]}
    (call,) = read([row("nccl:allreduce_coalesced", 1, **two)])[0].recent
    assert call.arguments.shape == "[10]"


def test_an_open_collective_has_started_if_the_groups_status_says_so():
    rows = [row("nccl:all_reduce", n, state="scheduled") for n in (1, 2)]
    recording, _ = read(rows, statuses={0: (2, 1, -1)})
    assert [call.started for call in recording.open] == [True, False]


def test_arguments_that_one_side_has_not_recorded_are_no_difference():
    (finding,) = open_bundle(CORPUS / "nccl-unprepared-30052.zip").verdict.findings
    assert finding.summary.endswith("waits in all_reduce, but not in the same one as ranks 0-1")
