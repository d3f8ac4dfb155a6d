"""Ages and completions from successive reads of Horovod's state."""

from hvd_debug_daemon.collect.queue_history import QueueHistory
from hvd_debug_daemon.probes.horovod import State
from hvd_debug_daemon.probes.horovod_gpu import OnDevice
from hvd_debug_daemon.probes.horovod_queues import Cache, Negotiation, ProcessSet
from hvd_debug_proto.report_pb2 import Arguments, Horovod, Parts


def state(now, on_device=None, negotiations=None):
    world = ProcessSet(0, (0, 1, 2), {}, negotiations or {}, 60, Cache(1, 1, 0, 0))
    return State(Horovod.RUNNING, {0: world}, cycle_started=now, on_device=on_device)


def test_gpu_work_that_does_not_advance_is_a_wait_though_the_cycle_goes_on():
    history = QueueHistory()
    for now in (100, 130):
        assert not history.update(state(now, OnDevice(2, (8, 32))), now)
    message = history.message(Parts())
    assert (message.on_device, message.on_device_s, history.waiting_s()) == (2, 30, 30)
    assert not history.awaits_a_peer()
    assert history.update(state(131, OnDevice(2, (8, 64))), 131)
    assert history.waiting_s() == 0
    assert history.update(state(140, OnDevice(0, (8, 96))), 140)
    assert not history.update(state(200, OnDevice(0, (8, 96))), 200)
    assert history.waiting_s() == 0


def test_a_negotiation_groups_its_ranks_by_their_arguments():
    small, large = (Arguments(shape=shape).SerializeToString() for shape in ("[2]", "[3]"))
    history, parts = QueueHistory(), Parts()
    history.update(state(100, None, {"a": Negotiation(90, {2: small, 1: large})}), 100)
    (negotiation,) = history.message(parts).process_sets[0].negotiations
    assert (negotiation.age_s, parts.members[negotiation.ready].ranks) == (10, [1, 2])
    sides = {s.arguments.shape: parts.members[s.ranks].ranks for s in negotiation.submissions}
    assert sides == {"[2]": [2], "[3]": [1]}
