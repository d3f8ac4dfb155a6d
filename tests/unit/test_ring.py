"""The ring's writer and reader together, and the reader on damaged files."""

import ast
import os
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvd_debug_daemon.inrank.recorder import files, layout
from hvd_debug_daemon.inrank.recorder.ring import Ring
from hvd_debug_daemon.probes import recording
from hvd_debug_proto.report_pb2 import COLLECTIVE, RECEIVE, SEND, Parts
from tests.recorded import run

PID = 7


@pytest.fixture
def ring(tmp_path):
    return Ring(str(tmp_path / f"ring-{PID}"))


def begin(ring, name, kind=COLLECTIVE, *details):
    return ring.begin(ring.operation("mpi4py", name, kind), sys._getframe(1), *details)


def read(tmp_path, parts=None):
    return recording.read(tmp_path, PID, Parts() if parts is None else parts)


def test_nothing_recorded_is_none(tmp_path):
    assert read(tmp_path) is None
    assert recording.pulse(tmp_path, PID) is None


def test_open_calls_groups_and_failures_survive_wrapping(tmp_path, ring):
    members = [9, 6, 3, 0, 1, 2, 40]
    group = ring.groups.add("split", members, 3)
    begin(ring, "recv", RECEIVE, group.id, 1, 1, 7)
    ring.fail(begin(ring, "send", SEND, group.id, 1, 6, 0), TimeoutError("after 30 s"))
    before = time.monotonic()
    for _ in range(5 * layout.CALLS):
        ring.end(begin(ring, "Barrier", COLLECTIVE, group.id, group.count()))

    parts = Parts()
    recorded = read(tmp_path, parts)
    (waiting,), (known,) = recorded.recording.open, recorded.recording.groups
    failed, *_, last = recorded.recording.recent
    assert (waiting.name, waiting.peer, waiting.tag, waiting.blocking) == ("recv", 6, 7, True)
    assert (waiting.site.file, waiting.site.own) == (__file__, True)
    assert (failed.peer, failed.error) == (40, "TimeoutError: after 30 s")
    assert list(parts.members[known.members].ranks) == members
    assert known.collectives == last.sequence == 5 * layout.CALLS
    pulse = recording.pulse(tmp_path, PID)
    assert pulse.waiting_s >= waiting.age_s > last.age_s
    assert before < pulse.completed_at < time.monotonic()


def test_a_request_that_nobody_waits_on_is_no_wait(tmp_path, ring):
    for key in range(5 * layout.CALLS):
        ring.post(key, begin(ring, "Isend", SEND))
    assert not any(call.blocking for call in read(tmp_path).recording.open)
    assert recording.pulse(tmp_path, PID) == recording.Pulse(None, 0.0)


def test_a_busy_thread_does_not_overwrite_the_last_call_of_another(tmp_path, ring):
    def beat(count):
        for _ in range(count):
            ring.end(begin(ring, "beat"))

    for count in (1, 2 * layout.CALLS):
        ring.end(begin(ring, "step"))
        thread = threading.Thread(target=beat, args=[count])
        thread.start()
        thread.join()
    calls = {(call.name, call.thread) for call in read(tmp_path).recording.recent}
    assert {("step", 0), ("beat", thread.native_id)} <= calls


def test_limits_that_cut_off_a_wait_are_told(tmp_path, ring):
    group = ring.groups.add("world", range(2 * layout.COUNTERS), 0)
    for peer in range(layout.COUNTERS):
        group.sent.add(peer)
    for peer in (1, 2):
        begin(ring, "Irecv", RECEIVE, group.id, 0, peer)
    assert len(read(tmp_path).recording.groups[0].sent) == layout.COUNTERS
    assert not read(tmp_path).gaps
    group.sent.add(layout.COUNTERS)
    assert "counts messages for 4096 peers" in read(tmp_path).gaps[0].why
    begin(ring, "Waitall", RECEIVE, 0, 0, layout.NOTHING, layout.NOTHING, 77)
    assert "77 more requests" in read(tmp_path).gaps[0].why


def test_groups_that_are_freed_make_room(tmp_path, ring):
    for number in range(3 * layout.GROUPS):
        ring.groups.drop(group := ring.groups.add(number, range(4), 0))
    assert f"{group.id:x}" in [known.id for known in read(tmp_path).recording.groups]


def test_a_recorder_that_gave_up_is_not_believed(tmp_path, ring):
    ring.give_up(MemoryError("no room"))
    ring.end(begin(ring, "Barrier"))
    for reader in (read, lambda folder: recording.pulse(folder, PID)):
        with pytest.raises(ValueError, match="switched itself off"):
            reader(tmp_path)


def test_reads_of_a_busy_ring_invent_nothing(tmp_path, ring):
    group, done = ring.groups.add("world", range(50), 0), threading.Event()

    def work():
        while not done.is_set():
            for peer in range(50):
                ring.end(begin(ring, "send", SEND, group.id, peer, peer, peer))

    writers = [threading.Thread(target=work) for _ in range(2)]
    for writer in writers:
        writer.start()
    try:
        calls = []
        while len(calls) < 200:
            calls += read(tmp_path).recording.recent
    finally:
        done.set()
        for writer in writers:
            writer.join()
    assert all(call.sequence == call.peer == call.tag for call in calls)


RECORD_A_STARTUP = """
    import os, sys
    from _hvd_debug.inrank.recorder.startup import record_startup
    start = record_startup(lambda: None, "library", "start")
    start()
"""


def test_a_forked_child_leaves_its_parents_ring_alone(tmp_path):
    source = """
    if os.fork() == 0:
        start(), start()
        os._exit(0)
    os.wait()
    """
    parent, child = run(tmp_path, RECORD_A_STARTUP + source).recorded()
    assert {len(parent.recording.recent), len(child.recording.recent)} == {1, 2}


def test_an_exec_starts_afresh(tmp_path):
    source = "    os.execv(sys.executable, [sys.executable, '-c', 'pass'])"
    (recorded,) = run(tmp_path, RECORD_A_STARTUP + source).recorded()
    assert not recorded.recording.started


def test_no_room_for_the_ring_does_no_harm(tmp_path):
    limit = "    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    job = run(tmp_path, limit + RECORD_A_STARTUP + "    print('done')")
    assert job.seen == (0, ["done"], "")
    assert not list(job.folder.glob("ring-*"))


def test_the_reader_is_told_that_there_was_no_room(tmp_path):
    limit = "    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    with pytest.raises(ValueError, match="no room for its recording"):
        run(tmp_path, limit + RECORD_A_STARTUP + "    os._exit(0)").recorded()


def test_children_that_come_and_go_leave_a_bounded_number_of_files(tmp_path):
    source = """
    import atexit
    def child(then):
        if os.fork() == 0:
            start(), then(), atexit._run_exitfuncs(), os._exit(0)
    for _ in range(100):
        child(int), os.wait()
    begun, release = os.pipe(), os.pipe()
    for _ in range(10):  # these are all alive at once
        child(lambda: (os.write(begun[1], b"."), os.read(release[0], 1)))
        os.read(begun[0], 1)
    print(os.getpid(), *os.listdir(os.environ["RECORDER_FOLDER"]))
    os.write(release[1], bytes(10))
    """
    pid, *names = run(tmp_path, RECORD_A_STARTUP + source).stdout.split()
    kinds = Counter(name.partition("-")[0] for name in names)
    assert kinds == {"ring": files.MAX_RINGS, "ending": files.MAX_ENDINGS, "noroom": 7}
    assert f"ring-{pid}" in names


def test_the_ring_of_a_crashed_rank_outlasts_those_of_its_earlier_workers(tmp_path):
    source = """
    def child(then):
        pid = os.fork()
        if pid == 0:
            start(), then(), os._exit(0)
        return os.waitpid(pid, 0)[0]
    def train():
        for _ in range(10):
            child(int)
    trainer = child(train)
    child(int)
    print(trainer)
    """
    job = run(tmp_path, RECORD_A_STARTUP + source)
    assert (job.folder / f"ring-{job.stdout.strip()}").exists()


def test_only_a_plain_file_is_read(tmp_path):
    os.mkfifo(tmp_path / f"ring-{PID}")
    with pytest.raises(ValueError, match="not a plain file"):
        read(tmp_path)


NONSENSE = [None, True, -1, 1 << 70, 1e400, "", "\ud800", [], {}, [[0, 1, 1 << 40]], [[5, 0, 3]]]


def spoil(data, value):
    """Replace one part of a JSON value."""
    if isinstance(value, (list, dict)) and value and data.draw(st.integers(0, 4)) < 4:
        keys = list(value) if isinstance(value, dict) else range(len(value))
        key = data.draw(st.sampled_from(keys))
        value[key] = spoil(data, value[key])
        return value
    return data.draw(st.sampled_from(NONSENSE))


def damage(data, sound):
    file, kind = bytearray(sound), data.draw(st.sampled_from(["word", "note", "byte", "cut"]))
    if kind == "cut":
        return file[: data.draw(st.integers(0, len(file) - 1))]
    if kind == "word":  # one in use, or beside one
        words = memoryview(sound[: layout.TEXTS_START]).cast("q").tolist()
        used = [8 * (at + beside) for at, word in enumerate(words) if word for beside in (0, 1)]
        at = data.draw(st.sampled_from(used))
        file[at : at + 8] = data.draw(st.binary(min_size=8, max_size=8) | st.just(b"\xff" * 8))
    elif kind == "byte":
        file[data.draw(st.integers(layout.MAPPED_BYTES, len(file) - 1))] ^= 1 + len(file) % 255
    else:  # a well-formed note of the wrong shape, to which the old note's words now refer
        notes = sound[layout.MAPPED_BYTES :].splitlines(keepends=True)
        index = data.draw(st.integers(0, len(notes) - 1))
        old = layout.MAPPED_BYTES + sum(map(len, notes[:index]))
        file = file.replace(old.to_bytes(8, sys.byteorder), len(file).to_bytes(8, sys.byteorder))
        file += ascii(spoil(data, ast.literal_eval(notes[index].decode()))).encode() + b"\n"
    return file


def test_a_damaged_ring_is_read_or_refused(tmp_path, ring):
    group = ring.groups.add("world", [0, 1, 2, 7], 1)
    ring.set_started("mpi4py")
    ring.label(begin(ring, "Bcast", COLLECTIVE, group.id, 1, 0, 8, ring.dtype("f")), "a", "[8]")
    ring.fail(begin(ring, "recv", RECEIVE, group.id, 1, 2, 3), OSError("closed"))
    ring.end(begin(ring, "send", SEND, group.id, group.sent.add(3), 3, 0))
    sound = (tmp_path / f"ring-{PID}").read_bytes()
    folder, outcomes = tmp_path / "damaged", set()
    folder.mkdir()

    @settings(max_examples=150)
    @given(st.data())
    def check(data):
        (folder / f"ring-{PID}").write_bytes(damage(data, sound))
        with suppress(ValueError):
            assert 0 <= recording.pulse(folder, PID).waiting_s < float("inf")
        try:
            found = read(folder).recording
        except ValueError:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert found.ByteSize() < 10_000
            assert all(0 <= call.age_s < float("inf") for call in [*found.open, *found.recent])

    check()
    assert outcomes == {"read", "refused"}


def test_a_damaged_ending_is_read_or_refused(tmp_path):
    outcomes = set()

    @given(st.data())
    def check(data):
        ending = {"at": 1.0, "orderly": True, "exit_code": 1, "exception": "E", "message": "m"}
        ending["frames"] = [["train.py", 3, "main", True]]
        (tmp_path / f"ending-{PID}").write_text(ascii(spoil(data, ending)))
        try:
            assert read(tmp_path).ending.age_s >= 0
            outcomes.add("read")
        except ValueError:
            outcomes.add("refused")

    check()
    assert outcomes == {"read", "refused"}
