"""A process's control groups, in version 1 or 2: the freezer, and the memory limit."""

from __future__ import annotations

from contextlib import suppress

from hvd_debug_proto.surroundings_pb2 import Usage

from ..inrank.headroom import cgroups

_NO_LIMIT = 1 << 62
# For each version: the files with the limits and the use, and the page cache's rows in memory.stat.
_MEMORY_FILES = (
    (("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file")),
    (
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
)


def is_frozen(pid: int) -> bool:
    """Asks the cgroup, since a frozen process itself shows as asleep or in state D."""
    return any(
        "FROZEN" in _text(group, "freezer.state") or "frozen 1" in _text(group, "cgroup.events")
        for group in cgroups(pid, "freezer")
    )


def memory(pid: int) -> Usage | None:
    """The use of the cgroup, or of its ancestor that is nearest to a limit, without page cache."""
    found = []
    for group in cgroups(pid, "memory"):
        for limit_files, use_file, cache_names in _MEMORY_FILES:
            texts = [_text(group, name).strip() for name in limit_files]
            limit = min((int(text) for text in texts if text.isdecimal()), default=_NO_LIMIT)
            if 0 < limit < _NO_LIMIT:
                stat = dict(map(str.split, _text(group, "memory.stat").splitlines()))
                cache = sum(int(stat.get(name, 0)) for name in cache_names)
                used = max(int(_text(group, use_file) or 0) - cache, 0)
                found.append(Usage(used_bytes=used, limit_bytes=limit))
    return max(found, key=lambda usage: usage.used_bytes / usage.limit_bytes, default=None)


def _text(group: str, name: str) -> str:
    with suppress(OSError), open(f"{group}/{name}", "rb", buffering=0) as file:
        return file.read().decode()
    return ""
