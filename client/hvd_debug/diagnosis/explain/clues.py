"""Adds to each finding its differences, risky settings, native calls, GPUs and connections."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from hvd_debug_proto.native_calls import native_call
from hvd_debug_proto.report_pb2 import Frame
from hvd_debug_proto.surroundings_pb2 import Connection

from ...ranks import RankSet, named
from ...verdict import Difference, Finding
from ...wording import describe_difference, describe_gpu
from ..advice import advise
from ..evidence import Evidence
from ..sources.nccl import describe_counts
from ..thresholds import UNDRAINED_S
from .causes import with_causes
from .differences import Differences, bears_on_a_hang
from .ports import bad_ports
from .risks import risks

_ROWS = 8
_HOROVOD_STAGES = {"PerformOperation": "executing", "ComputeResponseList": "negotiating"}
_SYSTEM_LIBRARY = re.compile(r"/(libc|libpthread|libstdc\+\+|libgcc_s|ld-linux)[.-][^/]*$|vdso")


def explained(evidence: Evidence, findings: list[Finding]) -> list[Finding]:
    if not findings:
        return findings
    findings = with_causes(evidence, findings)
    differences = Differences(evidence, RankSet(r for finding in findings for r in finding.ranks))
    return [_explained(evidence, f, differences.of(RankSet(f.ranks))) for f in findings]


def _explained(evidence: Evidence, finding: Finding, differences: list[Difference]) -> Finding:
    ranks = RankSet(finding.ranks or finding.waiting_ranks) & evidence.reported
    clues = [*_in_flight(evidence, ranks)[:_ROWS], *list(_gpus(evidence, ranks))[:_ROWS]]
    clues = finding.clues + clues
    ports = []
    if finding.kind == "transport":
        ports = bad_ports(evidence, ranks | RankSet(finding.waiting_ranks))[:_ROWS]
        links = [*(port.text for port in ports), *_connections(evidence, ranks)]
        clues = links[:_ROWS] + clues
    clues += list(describe_counts(evidence, ranks))[:_ROWS]
    clues += _restarts(evidence, ranks)
    fitting = list(risks(evidence, finding))
    advice = [f"{seen}. {risk.advice}" for seen, risk in fitting]
    advice += [f"Give every rank the same {d.name}." for d in differences if bears_on_a_hang(d)][:1]
    places = [finding.location, *(side.location for side in finding.sides)]
    if any(place and not place.line and not place.file.endswith(".py") for place in places):
        advice += advise(evidence, "debug_information")
    return replace(
        finding,
        differences=differences,
        clues=clues,
        evidence=[
            *finding.evidence,
            *clues,
            *_inferred_numbers(evidence, ranks),
            *map(describe_difference, differences),
            *(f"{seen} (see {risk.source})" for seen, risk in fitting),
        ],
        advice=[port.advice for port in ports[:1]] + finding.advice + advice,
    )


def _inferred_numbers(evidence: Evidence, ranks: RankSet) -> list[str]:
    sources = {evidence.reports[rank].identity.inferred_from for rank in ranks} - {""}
    return [f"rank numbers were inferred from {source}" for source in sorted(sources)]


def _restarts(evidence: Evidence, ranks: RankSet) -> list[str]:
    """Mention a restart, since what ended the first attempt often causes the next failure."""
    if failure := evidence.snapshot.job.first_failure:
        return [f"the job has been restarted; in its first attempt, {failure}"]
    variables: Mapping[str, str] = evidence.reports[ranks.first].launcher_variables if ranks else {}
    if variables.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        return ["torchrun has restarted the job; its output has the first attempt's failure"]
    return []


def _connections(evidence: Evidence, ranks: RankSet) -> Iterator[str]:
    """Describe stuck connections. Unsent bytes point at the network, unread ones at the rank."""
    hosts = {
        interface.address: host
        for host, here in evidence.hosts.items()
        for interface in evidence.reports[here[0]].surroundings.interfaces
        if interface.name != "lo"
    }
    stuck = [
        (rank, connection)
        for rank in ranks
        for connection in evidence.reports[rank].surroundings.connections
        if connection.unchanged_s >= UNDRAINED_S
        # Nothing is lost on the loopback interface, where small polls often await a late ACK.
        and not (connection.interface == "lo" and connection.unsent_bytes)
    ]
    for rank, found in sorted(stuck, key=lambda pair: not _is_outgoing(pair[1])):
        peer = f"{hosts.get(found.peer_address, '')} {found.peer_address}:{found.peer_port}".strip()
        link = f"rank {rank} on {evidence.host(rank)} ({found.interface or found.local_address})"
        if found.connecting:
            yield f"{link} cannot connect to {peer}"
        elif found.unsent_bytes:
            yield f"{link} has {found.unsent_bytes} bytes for {peer} that do not drain"
        else:
            yield f"{link} does not read {found.unread_bytes} bytes from {peer}"


def _is_outgoing(connection: Connection) -> bool:
    return connection.connecting or connection.unsent_bytes > 0


def _gpus(evidence: Evidence, ranks: RankSet) -> Iterator[str]:
    """Describe every GPU if the ranks are few, and otherwise only those with errors."""
    is_few = len(ranks) <= 2
    for rank in ranks:
        for gpu in evidence.reports[rank].surroundings.gpus:
            if is_few or gpu.errors:
                yield f"rank {rank}: {describe_gpu(gpu)}"


def _in_flight(evidence: Evidence, ranks: RankSet) -> list[str]:
    """`rank 0: in flight in MPI (MPI_Allreduce), executing on Horovod's background thread`."""
    alike: dict[str, list[int]] = {}
    for rank in ranks:
        report = evidence.reports[rank]
        calls = [_in_a_library(evidence.stack(thread.stack)) for thread in report.native_threads]
        main = [t for t in report.native_threads if t.tid == report.process.pid]
        texts = filter(None, calls) if any(calls) else (_innermost(evidence, t.stack) for t in main)
        for text in dict.fromkeys(texts):
            alike.setdefault(text, []).append(rank)
    return [f"{named(members)}: {text}" for text, members in alike.items() if text]


def _in_a_library(frames: Sequence[Frame]) -> str:
    call = native_call(frames)
    if call is None:
        return ""
    text = f"in flight in {call.library} ({call.name})"
    if not any("horovod::common::" in frame.function for frame in frames):
        return text
    stages = (s for f in frames for name, s in _HOROVOD_STAGES.items() if name in f.function)
    return f"{text}, {next(stages, 'running')} on Horovod's background thread"


def _innermost(evidence: Evidence, stack: str) -> str:
    frames = [frame for frame in evidence.stack(stack) if not _SYSTEM_LIBRARY.search(frame.file)]
    if not frames:
        return ""
    name = frames[-1].function.partition("(")[0]
    return f"in native code at {name} ({frames[-1].file.rpartition('/')[2]})"
