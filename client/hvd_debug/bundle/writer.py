"""Writes a bundle, whole or not at all."""

from __future__ import annotations

import json
import time
import zipfile
from collections.abc import Iterable
from pathlib import Path

from hvd_debug_proto.report_pb2 import Parts
from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..atomic_write import atomic_write
from ..columns import without
from ..reports.text import render
from ..verdict import Verdict
from . import layout
from .incidents import incident_of
from .json_form import to_json

_HOW_TO_READ = "Open this bundle with `hvd-debug show FILE`; add `--html report.html` for a page."


def write_bundle(path: Path, snapshot: Snapshot, verdict: Verdict) -> None:
    """Saves a redacted snapshot and its verdict, in a file that only its owner can read."""
    manifest = {"format": layout.FORMAT, "written_by": f"hvd-debug {snapshot.version}".strip()}
    if incident := incident_of(snapshot, verdict):
        manifest[layout.INCIDENT] = json.loads(to_json(incident))
    tables = snapshot.parts.ListFields()
    parts = (Parts(**{f.name: {key: table[key]}}) for f, table in tables for key in sorted(table))
    files: dict[str, Iterable[str]] = {
        layout.SUMMARY: [render(verdict, snapshot), _HOW_TO_READ],
        layout.MANIFEST: [json.dumps(manifest)],
        layout.VERDICT: [json.dumps(verdict.to_dict())],
        layout.SNAPSHOT: [to_json(without(snapshot, "reports", "parts"))],
        layout.RANKS: map(to_json, snapshot.reports),
        layout.PARTS: map(to_json, parts),
    }
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, lines in files.items():
            entry = zipfile.ZipInfo(name, time.localtime()[:6])
            entry.compress_type = zipfile.ZIP_DEFLATED
            with archive.open(entry, "w") as member:
                for line in lines:
                    member.write(f"{line}\n".encode(errors="replace"))
