"""Limits what a caller from another host can make the controller do. See docs/security.md."""

from __future__ import annotations

import time
from collections import defaultdict

from ...ranks import RankSet, named
from .connection import RankConnection
from .registry import is_elastic, world_size

# The least time for which a job with no rank on this host is watched before it is aborted, unless
# the user has set one. By then its own sidecars have called, and would contradict an impostor.
_LEAST_WATCH_S = 15.0


def stall_after_s(ranks: list[RankConnection]) -> float | None:
    """The threshold from the ranks' own settings. Another host cannot shorten it."""
    proven = [connection.hello.stall_after_s for connection in ranks if connection.is_proven]
    return min(proven, default=None) or max((m.hello.stall_after_s for m in ranks), default=None)


def dispute(connections: list[RankConnection]) -> str | None:
    """Describes two conflicting claims, if a caller from another host makes either."""
    present = [connection for connection in connections if not connection.has_left]
    if is_elastic(connections):
        present = [connection for connection in present if not connection.is_standing_by]
    size = world_size(present)
    is_size_proven = any(
        connection.is_proven and connection.identity.world_size for connection in present
    )
    claims: defaultdict[int, list[RankConnection]] = defaultdict(list)
    for connection in present:
        if connection.identity.world_size in (0, size):
            claims[connection.identity.rank].append(connection)
        elif not is_size_proven:
            claimed = connection.identity.world_size
            return f"{_who(connection)} claims {claimed} ranks, and others {size}"
    for rank, found in sorted(claims.items()):
        if len(found) > 1 and not all(connection.is_proven for connection in found):
            return f"{_who(found[0])} and {_who(found[-1])} both claim rank {rank}"
    return None


def doubt_about_abort(
    connections: list[RankConnection], threshold_s: float, is_chosen: bool
) -> str | None:
    """Why an impostor may have faked the hang. `is_chosen`: the user set the threshold."""
    if all(connection.is_proven for connection in connections):
        return None
    if doubt := dispute(connections):
        return doubt
    if any(connection.is_proven for connection in connections):
        return working_here(connections, threshold_s)
    watched_s = time.monotonic() - min(connection.joined_at for connection in connections)
    if watched_s < (threshold_s if is_chosen else max(threshold_s, _LEAST_WATCH_S)):
        return "its ranks have been watched only briefly"
    return None


def working_here(ranks: list[RankConnection], threshold_s: float) -> str | None:
    """Says so if every rank on this host was completing operations at its latest report."""
    here = [connection for connection in ranks if connection.is_proven and not connection.has_ended]
    if here and all(connection.idle_s < threshold_s / 2 for connection in here):
        working = RankSet(connection.identity.rank for connection in here)
        return f"operations are completing on this host ({named(working)})"
    return None


def _who(connection: RankConnection) -> str:
    where = f" ({connection.address})" if connection.address else ""
    return f"pid {connection.hello.root_pid} on {connection.identity.host}{where}"
