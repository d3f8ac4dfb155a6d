"""How far the word of a sidecar on another host is taken. See docs/security.md."""

from __future__ import annotations

import time
from collections import defaultdict

from ...ranks import RankSet, named
from .connection import RankConnection
from .registry import is_elastic, world_size

# The least time for which a job with no rank on this host is watched before it is aborted, unless
# the user has set one. By then its own sidecars have called, and would contradict a stranger.
_PROBATION_S = 15.0


def stall_after_s(members: list[RankConnection]) -> float | None:
    """What the ranks' own settings say. No claim can shorten that."""
    proven = [member.hello.stall_after_s for member in members if member.is_proven]
    return min(proven, default=None) or max((m.hello.stall_after_s for m in members), default=None)


def dispute(everyone: list[RankConnection]) -> str | None:
    """Two claims that cannot both be true, if a caller from another host makes either."""
    present = [member for member in everyone if not member.has_left]
    if is_elastic(everyone):
        present = [member for member in present if not member.is_standing_by]
    size = world_size(present)
    is_size_proven = any(member.is_proven and member.identity.world_size for member in present)
    claimants: defaultdict[int, list[RankConnection]] = defaultdict(list)
    for member in present:
        if member.identity.world_size in (0, size):
            claimants[member.identity.rank].append(member)
        elif not is_size_proven:
            return f"{_who(member)} claims {member.identity.world_size} ranks, and others {size}"
    for rank, found in sorted(claimants.items()):
        if len(found) > 1 and not all(member.is_proven for member in found):
            return f"{_who(found[0])} and {_who(found[-1])} both claim rank {rank}"
    return None


def doubt_about_abort(
    everyone: list[RankConnection], threshold_s: float, is_chosen: bool
) -> str | None:
    """Why the hang may be a stranger's invention. `is_chosen`: the user set the threshold."""
    if all(member.is_proven for member in everyone):
        return None
    if doubt := dispute(everyone):
        return doubt
    if any(member.is_proven for member in everyone):
        return working_here(everyone, threshold_s)
    watched_s = time.monotonic() - min(member.joined_at for member in everyone)
    if watched_s < (threshold_s if is_chosen else max(threshold_s, _PROBATION_S)):
        return "its ranks have been watched only briefly"
    return None


def working_here(members: list[RankConnection], threshold_s: float) -> str | None:
    """The ranks on this host all completed operations just before their latest reports."""
    here = [member for member in members if member.is_proven and not member.has_ended]
    if here and all(member.idle_s < threshold_s / 2 for member in here):
        ranks = RankSet(member.identity.rank for member in here)
        return f"operations are completing on this host ({named(ranks)})"
    return None


def _who(member: RankConnection) -> str:
    where = f" ({member.address})" if member.address else ""
    return f"pid {member.hello.root_pid} on {member.identity.host}{where}"
