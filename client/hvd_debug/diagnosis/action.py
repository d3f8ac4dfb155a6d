"""What a scheduler should do about a verdict: is it the code, or the machine?

A host is excluded only on evidence against that host. A rank that is merely late is none, unless
the same host was also to blame in an earlier job, on another line.
"""

from __future__ import annotations

from dataclasses import replace

from hvd_debug_proto.snapshot_pb2 import Absence

from ..ranks import RankSet
from ..verdict import Action, Finding, Verdict
from ..wording import file_and_line, some
from .analysis import Analysis
from .evidence import Evidence
from .explain.ports import bad_ports
from .kinds import KINDS, Outlook
from .outlook import outlook

_MAY_RECOVER = (Outlook.IN_DEBUGGER, Outlook.SERVING, Outlook.ADVANCING, Outlook.WORKING)
_RETRY = Action("retry", [], "nothing shows whether the code or a host is at fault")
# By the failure's first row of advice, which says what kind of failure it is.
_FAULTS_OF_THE_CODE = {
    "own_error": "the error is the program's own",
    "own_status": "the program chose its exit status",
    "left_early": "a rank ended while the others still needed it",
    "gpu_memory": "the job needs more GPU memory than it has",
    "host_memory": "the job needs more memory than it has",
}


def with_action(analysis: Analysis, verdict: Verdict) -> Verdict:
    """What is known against a host, or from earlier jobs, goes into the advice too."""
    action, news = _from_this_job(analysis, verdict), ""
    if action is _RETRY and (known := _by_earlier_jobs(analysis.evidence, verdict.findings[0])):
        action, news = known, f"Look at this line before you try again: {known.why}."
    if action.hosts:
        news = f"Run the job without {some(action.hosts)}: {action.why}."
    if not news:
        return replace(verdict, action=action)
    first, *others = verdict.findings
    findings = [replace(first, advice=[*first.advice[:1], news, *first.advice[1:]]), *others]
    return replace(verdict, action=action, findings=findings)


def _from_this_job(analysis: Analysis, verdict: Verdict) -> Action:
    if verdict.status == "progressing":
        return Action("wait", [], "the job is not hung")
    if not verdict.findings:
        return Action("investigate", [], "no cause is known")
    if verdict.status == "hung" and (found := outlook(analysis, verdict)) in _MAY_RECOVER:
        return Action("wait", [], found.value)
    finding = verdict.findings[0]
    ranks, usual = RankSet(finding.ranks), KINDS[finding.kind].action
    failures = (one for one in analysis.failures if one.kind == finding.kind and ranks <= one.ranks)
    topics = next((failure.topics for failure in failures), ())
    is_in_code = usual is not None and usual.kind == "fix_code"
    if not is_in_code and (excluded := _against_hosts(analysis.evidence, finding, topics)):
        return excluded
    if finding.confidence == "possible":
        return Action("investigate", [], "the evidence fits more than one cause")
    if not usual and topics and topics[0] in _FAULTS_OF_THE_CODE:
        return Action("fix_code", [], _FAULTS_OF_THE_CODE[topics[0]])
    return usual or _RETRY


def _against_hosts(evidence: Evidence, finding: Finding, topics: tuple[str, ...]) -> Action | None:
    """`topics` are those of the finding's failure, if it is one."""
    ranks = RankSet(finding.ranks)
    if finding.kind == "transport":
        involved = ranks | RankSet(finding.waiting_ranks)
        if down := [port for port in bad_ports(evidence, involved) if port.is_down]:
            return Action("exclude_hosts", sorted({port.host for port in down}), down[0].text)
    if faulty := evidence.hosts_of(evidence.with_gpu_errors(ranks)):
        return Action("exclude_hosts", faulty, f"a GPU of {some(faulty)} reports errors")
    if "gpu_fault" in topics and (hosts := evidence.hosts_of(ranks)):
        return Action("exclude_hosts", hosts, "the error is a fault of the GPU")
    silent = evidence.hosts_of(ranks & evidence.absent(Absence.SILENT))
    if lost := [host for host in silent if host not in evidence.hosts]:
        return Action("exclude_hosts", lost, f"nothing on {some(lost)} answers, and other hosts do")
    return None


def _by_earlier_jobs(evidence: Evidence, finding: Finding) -> Action | None:
    """The same line on other hosts is the code. The same host on other lines is the machine."""
    place, hosts = finding.location, set(evidence.hosts_of(finding.ranks))
    if not (place and hosts):
        return None
    earlier = evidence.snapshot.job.earlier
    same_line = [one for one in earlier if (one.file, one.line) == (place.file, place.line)]
    if elsewhere := [one for one in same_line if one.host and hosts.isdisjoint(one.host)]:
        why = f"{file_and_line(place)} also held up an earlier job, on {elsewhere[0].host[0]}"
        return Action("fix_code", [], why)
    # In a job on one host, every rank that is late is on that host.
    if len(hosts) == 1 and evidence.hosts.keys() - hosts:
        for one in earlier:
            if set(one.host) == hosts and one.had_other_hosts and one not in same_line:
                why = f"{one.host[0]} also held up an earlier job, on another line"
                return Action("exclude_hosts", sorted(hosts), why)
    if same_line:
        return Action("investigate", [], "an earlier job was held up on the same line and host")
    return None
