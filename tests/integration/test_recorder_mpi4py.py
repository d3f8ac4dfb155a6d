"""What the recorder notes of real mpi4py programs that run to their end."""

import pytest

from tests.recorded import JOB_BIN, PYTHON, last, mpiexec, run, run_both

pytestmark = pytest.mark.skipif(not JOB_BIN.is_dir(), reason="needs `make test`'s Horovod")


def test_a_call_that_the_recorder_cannot_read_ends_the_recording(tmp_path):
    source = """
        import os
        from mpi4py import MPI
        class Rank:
            answers = [0, "which the recorder gets"]
            def __index__(self):
                return self.answers.pop()
            __int__ = __index__
        MPI.COMM_WORLD.Iprobe(Rank())
        os._exit(0)
    """
    with pytest.raises(ValueError, match="cannot read a call of Iprobe"):
        run(tmp_path, source, PYTHON).recorded()


def test_an_exception_under_python_m_mpi4py(tmp_path):
    job = run(tmp_path, "from mpi4py import MPI\n1 / 0", (*PYTHON, "-m", "mpi4py"))
    (recorded,) = job.recorded()
    assert recorded.ending.exception == "ZeroDivisionError"
    assert [frame.line for frame in recorded.ending.frames if frame.own] == [2]


def test_members_agree_on_derived_communicators(tmp_path):
    source = """
        import numpy
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        half = world.Split(world.rank % 2, -world.rank)
        half.Bcast(numpy.ones((2, 3), "f"), root=0)
        half.Dup().allreduce(1)
        half.Dup().scan(1)
        world.Create_cart([2, 2]).Sub([False, True]).Barrier()
        some = world.Create(world.group.Incl([3, 0, 1, 2]))
        some.gather(1, 1)
        if world.rank:
            world.Create_group(world.group.Excl([0])).allgather(1)
        copy, request = world.Idup()
        request.Wait()
        copy.bcast(1)
        copy.Free()
    """
    job = run(tmp_path, source, mpiexec(4))
    ranks = job.recorded()
    expected = {
        "Bcast": [3, 1],
        "allreduce": [3, 1],
        "scan": [3, 1],
        "Barrier": [2, 3],
        "gather": [3, 0, 1, 2],
        "allgather": [1, 2, 3],
        "bcast": [0, 1, 2, 3],
    }
    for name, members in expected.items():
        calls = [last(ranks[rank], name) for rank in members]
        assert job.members(ranks[3], last(ranks[3], name)) == members
        assert len({(call.group, call.sequence) for call in calls}) == 1
    assert len({last(ranks[3], name).group for name in expected}) == len(expected)
    assert last(ranks[0], "Bcast").group != last(ranks[1], "Bcast").group
    arguments = last(ranks[1], "Bcast").arguments
    assert (arguments.root, arguments.shape, arguments.dtype) == (3, "[6]", "float32")
    assert last(ranks[1], "gather").arguments.root == 0


def test_requests_stay_open_until_a_wait_or_test_completes_them(tmp_path):
    source = """
        import os, numpy
        from mpi4py import MPI
        world, data = MPI.COMM_WORLD, numpy.ones(1)
        requests = [world.irecv(source=0, tag=tag) for tag in range(4)]
        world.send("", 0, 2)
        MPI.Request.waitany(requests)
        world.send("", dest=0, tag=0)
        while not requests[0].test()[0]:
            pass
        requests[1].test()
        again = world.Recv_init(data, tag=9)
        for _ in range(2):
            again.Start()
            world.Send(data, 0, 9)
            MPI.Request.Waitall([again, world.Irecv(data, MPI.PROC_NULL)])
        again.Start()
        world.Iprobe()
        world.sendrecv(1, MPI.PROC_NULL, source=MPI.PROC_NULL)
        os._exit(0)
    """
    (recorded,) = run(tmp_path, source, PYTHON).recorded()
    found = [
        (call.name, call.tag, call.HasField("peer"), call.HasField("polled_s"), call.blocking)
        for call in recorded.recording.open
    ]
    assert sorted(found) == [
        ("Iprobe", 0, False, True, False),
        ("Recv_init", 9, False, False, False),
        ("irecv", 1, True, True, False),
        ("irecv", 3, True, False, False),
    ]
    assert "sendrecv" not in [call.name for call in recorded.recording.recent]


def test_messages_are_counted_by_peer_also_after_any_source(tmp_path):
    source = """
        import numpy
        from mpi4py import MPI
        world, data = MPI.COMM_WORLD, numpy.ones(1)
        if world.rank:
            for _ in range(300 * world.rank):
                world.Send(data, 0)
        else:
            for _ in range(100):
                world.Recv(data)
                world.Irecv(data).Wait()
                MPI.Request.Waitsome([world.Irecv(data)])
            MPI.Request.Waitall([world.Irecv(numpy.ones(1)) for _ in range(600)])
    """
    master, one, two = (r.recording for r in run(tmp_path, source, mpiexec(3)).recorded())
    assert master.counts_messages and not master.open
    assert dict(master.groups[0].received) == {1: 300, 2: 600}
    assert (dict(one.groups[0].sent), dict(two.groups[0].sent)) == ({0: 300}, {0: 600})


def test_windows_files_and_intercommunicators_have_groups(tmp_path):
    source = """
        import numpy
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        window = MPI.Win.Allocate(8, comm=world)
        window.Fence()
        window.Lock(0)
        window.Unlock(0)
        window.Free()
        file = MPI.File.Open(world, "data", MPI.MODE_CREATE | MPI.MODE_WRONLY)
        file.Write_at_all(8 * world.rank, numpy.ones(1))
        file.Close()
        inter = world.Split(world.rank > 0).Create_intercomm(0, world, 0 if world.rank else 1)
        inter.Dup().Barrier()
        if world.rank != 1:
            (inter.recv(source=0) if world.rank else inter.send("task", dest=1))
        inter.Merge().allreduce(1)
    """
    job = run_both(tmp_path, source, mpiexec(3))
    ranks = job.recorded()
    names = ["Win.Allocate", "Win.Fence", "File.Write_at_all", "Barrier", "allreduce"]
    for name in names:
        assert len({(last(one, name).group, last(one, name).sequence) for one in ranks}) == 1
        assert sorted(job.members(ranks[1], last(ranks[1], name))) == [0, 1, 2]
    assert len({last(ranks[0], name).group for name in names}) == len(names)
    assert (last(ranks[0], "send").peer, last(ranks[2], "recv").peer) == (2, 0)
    assert not any(one.recording.open for one in ranks)


@pytest.mark.parametrize(
    "call", ["world.Isendrecv_replace(numpy.ones(1), 0, source=0).Wait()", "world.Send(3, 0)"]
)
def test_counts_of_messages_that_may_be_wrong_are_not_given(tmp_path, call):
    source = f"""
        import contextlib, numpy
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        world.sendrecv(1, 0)
        with contextlib.suppress(TypeError):
            {call}
    """
    (recorded,) = run(tmp_path, source, PYTHON).recorded()
    (world,) = recorded.recording.groups
    assert not (recorded.recording.counts_messages or world.sent or world.received)
