"""Runs one generated program through the diagnosis, and judges the verdict."""

from dataclasses import dataclass

from hvd_debug.verdict import Verdict

from .programs import Program
from .reports import GpuJob

_KINDS = {
    "laggard": "lagging",
    "dead link": "transport",
    "hung GPU": "transport",
    "other collective": "diverged",
    "other shape": "mismatch",
    "other order": "diverged",
}


@dataclass
class Trial:
    program: Program
    verdict: Verdict

    @property
    def wronged(self):
        """The innocent ranks that are named above `possible`."""
        sure = (f for f in self.verdict.findings if f.confidence != "possible")
        return {rank for finding in sure for rank in finding.ranks} - self.program.guilty

    @property
    def is_found(self):
        """The first finding has the right kind and just the guilty ranks. No fault, no finding."""
        first = [(f.kind, set(f.ranks)) for f in self.verdict.findings[:1]]
        if not self.program.fault:
            return not first and self.verdict.status != "hung"
        return first == [(_KINDS[self.program.fault], self.program.guilty)]


def trial(rng, fault, source, *, complete=False):
    """Unless `complete`, NVML, native stacks or one rank's report may be missing."""
    program = Program(rng, fault).run() if fault else Program(rng, fault).run(rng.randint(1, 6))
    has_nvml, may_pause, has_all = (complete or rng.random() < 0.8 for _ in range(3))
    job = GpuJob(program, source, has_nvml=has_nvml, has_timing=rng.random() < 0.5)
    innocent = sorted(set(program.groups["world"]) - program.guilty)
    if innocent and not has_all:
        job.loses([rng.choice(innocent)])
    verdict = job.verdict(may_pause=may_pause)
    # A rank that does not answer is rightly said not to.
    verdict.findings[:] = [f for f in verdict.findings if f.kind != "unreachable"]
    return Trial(program, verdict)
