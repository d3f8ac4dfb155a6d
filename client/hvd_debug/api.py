"""A snapshot with its verdict. docs/automation.md describes it, and `open_bundle`."""

from __future__ import annotations

import os
from pathlib import Path

from hvd_debug_proto.snapshot_pb2 import Snapshot

from .diagnosis import diagnose
from .privacy import redact
from .verdict import Verdict
from .version import VERSION

SNAPSHOT_STALL_AFTER_S = 5.0


class Diagnosis:
    """A verdict with the evidence for it. Secrets have been taken out of both."""

    def __init__(self, snapshot: Snapshot, *, anonymize: bool = False) -> None:
        """Redacts the snapshot in place, since that of a large job takes a gigabyte."""
        self.removed: list[str] = redact(snapshot, anonymize=anonymize)
        self.snapshot: Snapshot = snapshot
        self.snapshot.version = self.snapshot.version or VERSION
        self.verdict: Verdict = diagnose(self.snapshot)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a bundle."""
        from .bundle import write_bundle  # slow to load, and most verdicts are only printed

        write_bundle(Path(path), self.snapshot, self.verdict)


def open_bundle(path: str | os.PathLike[str], *, anonymize: bool = False) -> Diagnosis:
    """Read a bundle, and diagnose it again with this release's rules."""
    from .bundle import read_bundle

    return Diagnosis(read_bundle(Path(path)), anonymize=anonymize)
