"""An address that the ranks of a job know on every host. The monitor on its host leads the rest."""

from __future__ import annotations

import re

from hvd_debug_daemon.inrank import procfs, rendezvous

from ..discovery import RankProcess
from ..hosts.shares import launch_name


def meeting_place(rank: RankProcess) -> str:
    """HOST:NUMBER, or an empty string. The number only tells this job from others there."""
    variables = rank.environment
    if own := rendezvous.of(variables, procfs.command(rank.root)):
        return own
    name = launch_name(rank) or ""
    if name.endswith(f"{variables.get('SLURM_JOB_ID')} {variables.get('SLURM_STEP_ID')}"):
        node = _first_node(variables.get("SLURM_STEP_NODELIST", ""))
        return f"{node}:{variables['SLURM_JOB_ID']}{variables['SLURM_STEP_ID']}"
    found = (re.search(pattern, name) for row in rank.launchers for pattern in row.address)
    return next((f"{one[1]}:{one[2]}" for one in found if one), "")


def _first_node(nodes: str) -> str:
    """gpu[01-04,07],cpu9 gives gpu01."""
    return re.sub(r"\[(\d+)[\d,-]*\]", r"\1", nodes).partition(",")[0]
