"""Tells the user what the supervisor found: the verdict, the bundle and the --exec hook.

It all goes to standard error, which leaves the job's standard output as it was.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from itertools import count
from pathlib import Path
from urllib.parse import quote

from hvd_debug_proto.snapshot_pb2 import Snapshot

from ..api import Diagnosis
from ..bundle import earlier_incidents
from ..errors import HvdDebugError
from ..messages import say
from ..reports.plain import printable
from ..reports.text import print_verdict
from ..user_environment import user_environment
from ..verdict import Verdict
from .output import Output
from .settings import HOOK_S, Settings


def announce(
    snapshot: Snapshot, settings: Settings, owner: int, output: Output | None = None
) -> tuple[Verdict, Path | None]:
    """`owner` gets the bundle. `output` is given if it may read what we print."""
    found = diagnosed(snapshot, settings.out, owner)
    with suppress(OSError), output.skipping_our_own() if output else nullcontext():
        print(file=sys.stderr)
        print_verdict(found.verdict, found.snapshot, sys.stderr)
        print(file=sys.stderr, flush=True)
    path, news = save(found, settings.out, owner)
    say(news)
    return found.verdict, path


def diagnosed(snapshot: Snapshot, out: Path, owner: int) -> Diagnosis:
    snapshot.job.earlier.extend(earlier_incidents(out, owner, snapshot.job.id))
    return Diagnosis(snapshot)


def save(found: Diagnosis, out: Path, owner: int) -> tuple[Path | None, str]:
    """Writes the bundle under a new name. Returns its path, and what to tell the user."""
    stem = f"hvd-debug-{quote(found.snapshot.job.id, safe='')}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (out / f"{stem}{f'-{n}' if n else ''}.zip" for n in count())
    path = next(path for path in paths if not os.path.lexists(path))
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        return None, f"no bundle: cannot make {out} ({error.strerror}). Choose another --out."
    try:
        if owner == os.geteuid():
            found.save(path)
        else:
            _save_for(owner, found, path)
    except (HvdDebugError, OSError) as error:
        return None, f"no bundle: {error}"
    removed = f" (removed: {'; '.join(found.removed)})" if found.removed else ""
    return path, f"wrote {path}{removed}"


def _save_for(owner: int, found: Diagnosis, path: Path) -> None:
    """Through a private folder, so that root follows no link that a user has put at `path`."""
    with tempfile.TemporaryDirectory(prefix=".hvd-debug-", dir=path.parent) as folder:
        draft = Path(folder, "draft")
        found.save(draft)
        os.chown(draft, owner, -1, follow_symlinks=False)
        draft.rename(path)


def run_hook(hook: list[str], verdict: Verdict, bundle: Path | None) -> None:
    """Runs the --exec command. No shell is involved, so the job's text cannot become a command."""
    path = os.path.abspath(bundle) if bundle else ""
    told = {
        "HVD_DEBUG_BUNDLE": path,
        "HVD_DEBUG_STATUS": verdict.status,
        "HVD_DEBUG_SUMMARY": printable(verdict.summary)[:4096],
        "HVD_DEBUG_ACTION": verdict.action.kind if verdict.action else "",
        "HVD_DEBUG_ACTION_HOSTS": ",".join(verdict.action.hosts if verdict.action else ()),
    }
    try:
        done = subprocess.run(
            [*hook, *filter(None, [path])],
            input=json.dumps(verdict.to_dict()).encode(),
            stdout=sys.stderr,
            env={**user_environment(), **told},
            timeout=HOOK_S,
        )
    except subprocess.TimeoutExpired:
        say(f"--exec was ended after {HOOK_S:.0f} s")
    except OSError as error:
        say(f"--exec cannot start {hook[0]}: {error.strerror}")
    else:
        if done.returncode:
            say(f"--exec ended with status {done.returncode}")
