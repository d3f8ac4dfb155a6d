"""Collectors and relays, over real gRPC and TLS, with ranks that are made up."""

import time
from functools import partial

import pytest

from hvd_debug.controller.poll import poll
from hvd_debug.hosts.collector import Collector
from hvd_debug.hosts.dial import Caller
from hvd_debug.hosts.link import HostLink
from hvd_debug.hosts.registry import RankRegistry, is_complete
from hvd_debug.hosts.relays import Relays
from hvd_debug.hosts.server import serve_other_hosts
from hvd_debug.hosts.tls import reserve
from hvd_debug.hosts.trust import JobKey
from hvd_debug_daemon.rpc.speaker import LastReport, Member, Speaker
from hvd_debug_daemon.sidecar.watch import snapshot_of
from hvd_debug_proto import parts
from hvd_debug_proto.agent_pb2 import AgentMessage, News, Notice, Relay, Status
from hvd_debug_proto.report_pb2 import Identity, RankReport
from hvd_debug_proto.service_pb2 import NUMBERS, STACKS, Hello
from hvd_debug_proto.snapshot_pb2 import Absence, Job
from tests.harness import until

RANKS_PER_HOST = 4
KEY = JobKey(b"the job's key")
PASSWORD = "q8Zr4TbV0xLm2Wc7Yh5N"


class MadeUpSidecar(Speaker):
    def __init__(self, registry, identity):
        super().__init__()
        self.member = Member(Hello(identity=identity, sender=b"%d" % identity.rank))
        self.says, self.notices = Status(), []
        link = HostLink(self.receive, registry.learn, is_remote=False)
        self.connect(link.receive)
        registry.add_link(link)
        self.tell()

    def members(self):
        return [self.member]

    def status(self):
        return self.says

    def look(self, request):
        report = RankReport(identity=self.member.hello.identity)
        values = {"OMP_NUM_THREADS": "1", "PASSWORD": PASSWORD}
        report.environment = parts.add_variables(report.parts, values)
        return snapshot_of(report)

    def obey(self, order):
        self.notices += [order.notice.reported] * order.HasField("notice")

    def die_of(self, signal):
        last = self.look(None)
        last.reports[0].ending.gone, last.reports[0].ending.signal = True, signal
        self.member.last = LastReport(last.reports[0], last.parts, time.monotonic())
        self.tell()


class NotingCollector(Collector):
    def __init__(self, registry, port):
        self.requests, caller = [], Caller(lambda: KEY)
        route = partial(caller.dial, [f"127.0.0.1:{port.number}"], port.certificate)
        super().__init__(registry, caller, route, partial(registry.notify, here_too=True))

    def look(self, request):
        self.requests.append(request)
        return super().look(request)


class Host:
    def __init__(self, port, number, size):
        self.registry = RankRegistry("job")
        self.sidecars = [
            MadeUpSidecar(self.registry, Identity(rank=rank, world_size=size, host=f"node{number}"))
            for rank in range(number * RANKS_PER_HOST, (number + 1) * RANKS_PER_HOST)
        ]
        self.collector = NotingCollector(self.registry, port)


class Root:
    def __init__(self):
        self.registry, self.port, self.hosts = RankRegistry("job"), reserve(), []
        assert serve_other_hosts(self.registry, self.port, KEY)

    def add_hosts(self, count):
        self.hosts = [Host(self.port, number, count * RANKS_PER_HOST) for number in range(count)]
        until(lambda: is_complete(self.registry.ranks()), "every host to call")
        return self.hosts

    def seen(self):
        return sorted(report.identity.rank for report in look_at(self.registry).reports)


def look_at(registry):
    return poll(registry.sources(registry.ranks()), Job(), STACKS)


@pytest.fixture
def root(monkeypatch):
    monkeypatch.setattr("hvd_debug.network.own_addresses", lambda: ["127.0.0.1"])
    made = Root()
    yield made
    for host in made.hosts:
        host.collector.stream.close(0)


def test_each_host_answers_once_and_sends_no_secret_and_no_part_that_is_known(root):
    hosts = root.add_hosts(10)
    snapshot = look_at(root.registry)
    assert sorted(report.identity.rank for report in snapshot.reports) == list(range(40))
    (environment,) = snapshot.parts.variables.values()
    assert environment.values["OMP_NUM_THREADS"] == "1" and PASSWORD not in str(snapshot)
    assert [len(host.collector.requests) for host in hosts] == [1] * 10
    assert any(host.collector.requests[0].known_parts for host in hosts)


def test_known_parts_are_learnt_though_the_first_hosts_are_down(root):
    hosts = root.add_hosts(12)
    for link in list(dict.fromkeys(rank.link for rank in root.registry.ranks()))[:4]:
        link.send = lambda _: None
    assert len(root.seen()) == 8 * RANKS_PER_HOST
    assert any(one.known_parts for host in hosts for one in host.collector.requests)


def test_values_are_asked_only_of_the_hosts_of_the_ranks_that_are_wanted(root):
    hosts = root.add_hosts(3)
    snapshot = poll(root.registry.sources(root.registry.ranks()), Job(), NUMBERS, [5])
    assert sorted(report.identity.rank for report in snapshot.reports) == list(range(12))
    assert [len(host.collector.requests) for host in hosts] == [0, 1, 0]


def test_waits_and_paces_arrive_folded(root):
    for host, share, operations in zip(root.add_hosts(2), (0.25, 0.5), (5, 7)):
        host.sidecars[0].says = Status(
            waiting_s=30, least_waiting=share, most_waiting=share, operations=operations
        )
        host.sidecars[0].tell()
    status = until(lambda: (s := root.registry.status()).operations == 12 and s)
    assert (status.least_waiting, status.most_waiting, status.waiting_s >= 30) == (0.25, 0.5, True)


def test_last_reports_outlive_their_collector_and_a_new_one_takes_over_the_rest(root):
    host, _ = root.add_hosts(2)
    host.sidecars[1].die_of(11)
    host.collector.stream.close(60)
    until(lambda: len(root.registry.links()) == 1)
    snapshot = look_at(root.registry)
    (ended,) = (report for report in snapshot.reports if report.identity.rank == 1)
    assert ended.ending.signal == 11 and ended.environment in snapshot.parts.variables
    assert PASSWORD not in str(snapshot)
    assert [(a.rank, a.host, a.cause) for a in snapshot.absences] == [
        (rank, "node0", Absence.SILENT) for rank in (0, 2, 3)
    ]
    host.collector = NotingCollector(host.registry, root.port)
    until(lambda: root.seen() == list(range(8)), "the new collector")
    assert len(root.registry.everyone()) == 8


def test_many_hosts_form_a_tree(root, monkeypatch):
    monkeypatch.setenv("HVD_DEBUG_FAN_OUT", "6")
    hosts, relays = root.add_hosts(12), Relays()

    def is_arranged():
        relays.arrange(root.registry.links())
        return len(root.registry.links()) == 6 and is_complete(root.registry.ranks())

    until(is_arranged, "the tree")
    assert root.seen() == list(range(48))
    assert sum(link.relay is not None for link in root.registry.links()) == 2
    assert {host.collector.salt for host in hosts} == {root.registry.salt}
    root.registry.notify(Notice(reported="hung"), here_too=False)
    sidecars = [sidecar for host in hosts for sidecar in host.sidecars]
    until(lambda: all(sidecar.notices == ["hung"] for sidecar in sidecars), "the notice")


def linked(registry, hosts):
    """A link that tells of one rank on each of these hosts, and is that of the first."""
    link = HostLink(lambda _: None, registry.learn, is_remote=True)
    registry.add_link(link)
    hellos = [
        Hello(identity=Identity(rank=rank, world_size=2, host=host), sender=host.encode())
        for rank, host in enumerate(hosts)
    ]
    link.receive(AgentMessage(news=News(hellos=hellos, host=hosts[0])))
    return link


def test_a_relay_that_fails_makes_only_its_own_ranks_unreachable():
    link = linked(registry := RankRegistry("job"), ["relay", "behind"])
    link.receive(AgentMessage(relay=Relay()))
    registry.close_link(link)
    assert [(one.host, one.cause) for one in look_at(registry).absences] == [
        ("relay", Absence.SILENT),
        ("behind", Absence.ELSEWHERE),
    ]


def test_a_restarted_rank_replaces_one_whose_link_is_gone():
    registry = RankRegistry("job")
    registry.close_link(linked(registry, ["first"]))
    restarted = linked(registry, ["second"])
    assert [rank.link for rank in registry.ranks()] == [restarted]


def test_an_old_link_that_closes_late_does_not_take_the_ranks_of_its_successor_along():
    registry = RankRegistry("job")
    old, new = (linked(registry, ["a", "b"]) for _ in range(2))
    old.receive(AgentMessage(news=News(lost=[b"a"])))
    registry.close_link(old)
    assert [(rank.link, rank.is_lost) for rank in registry.ranks()] == [(new, False)] * 2
