"""Collectors, relays and the user's key, over real gRPC and TLS, with ranks that are made up."""

import os
from functools import partial

import pytest

from hvd_debug.controller.poll import poll
from hvd_debug.controller.server import admission, host_uplink, validation
from hvd_debug.controller.server.host_link import HostLink, sources_of
from hvd_debug.controller.server.registry import RankRegistry
from hvd_debug.controller.server.relays import Relays
from hvd_debug.controller.server.service import open_relay_port, serve_other_hosts
from hvd_debug.controller.server.tls import reserve
from hvd_debug_daemon.rpc import channels, user_key
from hvd_debug_proto import parts
from hvd_debug_proto.agent_pb2 import AgentMessage, News, Relay
from hvd_debug_proto.report_pb2 import Identity, RankReport
from hvd_debug_proto.service_pb2 import STACKS, Hello, Pace, ReportRequest, SidecarMessage
from hvd_debug_proto.snapshot_pb2 import Absence, Job, Snapshot
from tests.harness import until

RANKS_PER_HOST = 4


def report_of(identity, known=()):
    report = RankReport(identity=identity)
    report.environment = parts.add_variables(report.parts, {"ALIKE": "1"})
    parts.leave_out(report.parts, known)
    return report


class Host:
    """A real collector, whose sidecars are functions."""

    def __init__(self, port, number, size):
        self.registry, self.notices, self.requests = RankRegistry("job"), [], []
        for rank in range(number * RANKS_PER_HOST, (number + 1) * RANKS_PER_HOST):
            identity = Identity(rank=rank, world_size=size, host=f"node{number}")
            one = self.registry.admit(
                Hello(identity=identity, root_pid=rank, sender=os.urandom(16))
            )
            one.connect(partial(self._answer, one))
        self.ranks, self._port = self.registry.connections(), port
        self.start()

    def start(self):
        route = partial(
            channels.dial_tls, [f"127.0.0.1:{self._port.number}"], self._port.certificate
        )
        notify = partial(self.registry.notify, here_too=True)
        open_port = partial(open_relay_port, self.registry)
        self.uplink = host_uplink.HostUplink(self.registry, route, notify, open_port)

    def _answer(self, rank, request):
        if request.HasField("notice"):
            self.notices.append(request.reported)
        else:
            self.requests.append(request)
            report = report_of(rank.identity, request.known_parts)
            rank.receive(SidecarMessage(report=report, answers=request.id))


class Root:
    def __init__(self):
        self.registry, self.port, self.hosts = RankRegistry("job"), reserve(), []
        serve_other_hosts(self.registry, self.port)

    def add_hosts(self, count):
        self.hosts = [Host(self.port, number, count * RANKS_PER_HOST) for number in range(count)]
        until(lambda: self.registry.is_complete, "every host to call")
        return self.hosts

    def look(self):
        return poll(sources_of(self.registry.ranks()), Job(), STACKS)

    def seen(self):
        return sorted(report.identity.rank for report in self.look().reports)


@pytest.fixture(params=["with the key", "without"])
def has_key(request):
    return request.param == "with the key"


@pytest.fixture
def root(tmp_path, monkeypatch, has_key):
    monkeypatch.setenv("HOME", str(tmp_path / "missing" if not has_key else tmp_path))
    made = Root()
    yield made
    for host in made.hosts:
        host.uplink.close(0)


def test_each_host_answers_once_and_only_one_with_the_key_learns_of_known_parts(root, has_key):
    hosts = root.add_hosts(10)
    assert [link.has_key for link in root.registry.links()] == [has_key] * 10
    snapshot = root.look()
    assert sorted(report.identity.rank for report in snapshot.reports) == list(range(40))
    assert [dict(one.values) for one in snapshot.parts.variables.values()] == [{"ALIKE": "1"}]
    assert any(r.known_parts for host in hosts for r in host.requests) == has_key


@pytest.mark.parametrize("has_key", [True])
def test_known_parts_are_learnt_though_the_first_hosts_are_down(root):
    hosts = root.add_hosts(12)
    for link in list(dict.fromkeys(rank.carrier for rank in root.registry.ranks()))[:4]:
        link.send = lambda _: None
    assert len(root.seen()) == 8 * RANKS_PER_HOST
    assert any(r.known_parts for host in hosts for r in host.requests)


def test_waits_and_paces_arrive_folded(root):
    first, second = root.add_hosts(2)
    first.ranks[0].pace = Pace(waiting=0.25, operations=5)
    second.ranks[1].pace = Pace(waiting=0.5, operations=7)
    for host in (first, second):
        host.ranks[2].note_waiting(30)
    status = until(lambda: (s := root.registry.status()).operations == 12 and s)
    assert (status.least_waiting, status.most_waiting, status.waiting_s >= 30) == (0.25, 0.5, True)


def test_last_reports_outlive_their_collector_and_a_new_one_takes_over_the_rest(root):
    host, _ = root.add_hosts(2)
    last = report_of(host.ranks[1].identity)
    last.ending.gone, last.ending.signal = True, 11
    host.ranks[1].receive(SidecarMessage(last_report=last))
    host.uplink.close(60)
    until(lambda: len(root.registry.links()) == 1)
    snapshot = root.look()
    (ended,) = (report for report in snapshot.reports if report.identity.rank == 1)
    assert ended.ending.signal == 11 and ended.environment in snapshot.parts.variables
    assert [(a.rank, a.host, a.cause) for a in snapshot.absences] == [
        (rank, "node0", Absence.SILENT) for rank in (0, 2, 3)
    ]
    host.start()
    until(lambda: root.seen() == list(range(8)), "the new collector")
    assert len(root.registry.connections()) == 8


def test_with_the_key_many_hosts_form_a_tree(root, has_key, monkeypatch):
    monkeypatch.setenv("HVD_DEBUG_FAN_OUT", "6")
    monkeypatch.setattr(host_uplink, "_CHUNK_BYTES", 200)
    hosts, relays = root.add_hosts(12), Relays()

    def is_arranged():
        relays.arrange(root.registry.links())
        return len(root.registry.links()) == (6 if has_key else 12) and root.registry.is_complete

    until(is_arranged, "the tree")
    assert root.seen() == list(range(48))
    assert sum(link.relay is not None for link in root.registry.links()) == 2 * has_key
    root.registry.notify(ReportRequest(reported="hung"), here_too=False)
    until(lambda: all(host.notices == ["hung"] * RANKS_PER_HOST for host in hosts), "the notice")


def linked(hosts, *, has_key):
    registry, sent = RankRegistry("job"), []
    admit = partial(registry.admit, address="192.0.2.1", is_carried=True)
    link = HostLink(sent.append, admit, has_key=has_key)
    hellos = [
        Hello(identity=Identity(rank=rank, world_size=9, host=host), sender=b"%d" % rank)
        for rank, host in enumerate(hosts)
    ]
    link.receive(AgentMessage(news=News(hellos=hellos, host=hosts[0])))
    return registry, link


def test_a_relay_that_fails_makes_only_its_own_ranks_unreachable():
    registry, link = linked(["relay", "behind"], has_key=True)
    link.receive(AgentMessage(relay=Relay()))
    link.close()
    absences = poll(sources_of(registry.ranks()), Job(), STACKS).absences
    assert [(one.host, one.cause) for one in absences] == [
        ("relay", Absence.SILENT),
        ("behind", Absence.ELSEWHERE),
    ]


def test_a_host_speaks_only_for_the_ranks_that_it_has_claimed():
    registry, link = linked(["a", "a"], has_key=False)
    forged = [report_of(Identity(rank=rank, world_size=1000, host="b")) for rank in (0, 5)]
    answer = Snapshot(reports=forged, absences=[Absence(rank=6, cause=Absence.GONE)])
    link.send = lambda request: link.receive(AgentMessage(snapshot=answer, answers=request.id))
    snapshot = poll(sources_of(registry.ranks()), Job(), STACKS)
    assert [r.identity for r in snapshot.reports] == [Identity(rank=0, world_size=9, host="a")]
    assert [one.cause for one in snapshot.absences] == [Absence.SILENT] + [Absence.ELSEWHERE] * 7


@pytest.mark.parametrize(
    "message",
    [
        AgentMessage(relay=Relay()),
        AgentMessage(snapshot=Snapshot(), more=True),
        AgentMessage(snapshot=Snapshot(reports=[RankReport(environment="another's key")])),
        AgentMessage(snapshot=Snapshot(reports=[report_of(Identity())])),
        AgentMessage(snapshot=Snapshot(reports=[RankReport()] * 513)),
        AgentMessage(news=News(status={"waiting_s": float("nan")})),
        AgentMessage(news=News(hellos=[Hello()])),
    ],
    ids=range(7),
)
def test_what_a_host_without_the_key_may_not_send(message):
    with pytest.raises(validation.Refused):
        validation.validate(message)


def test_once_another_host_has_shown_the_key_the_certificate_is_not_enough(capfd):
    forgotten, shown = [], {channels.PASS: channels.pass_for("certificate")}
    gate = admission.Admission("certificate", 1, "proof", lambda: forgotten.append(1), False)
    with gate.admit("ipv4:192.0.2.7:5", {**shown, channels.PROOF: "a guess"}) as stranger:
        assert not (stranger.has_key or forgotten)
    with gate.admit("ipv4:192.0.2.1:5", {**shown, channels.PROOF: "proof"}) as ours:
        assert ours.has_key and forgotten
    with pytest.raises(validation.Refused), gate.admit("ipv4:192.0.2.7:5", shown):
        pass
    assert "refused 192.0.2.7" in capfd.readouterr().err


def test_the_default_key_is_private_made_once_and_proves_one_certificate(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert user_key.proof_for("a") == ""
    user_key.create()
    proof = user_key.proof_for("a")
    user_key.create()
    assert proof == user_key.proof_for("a") != user_key.proof_for("b")
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600]
