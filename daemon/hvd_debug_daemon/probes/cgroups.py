"""A process's control groups, in version 1 or 2: the freezer, and the memory limit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hvd_debug_proto.surroundings_pb2 import Usage

from ..inrank.procfs import read_proc

_ROOT = Path("/sys/fs/cgroup")
_NO_LIMIT = 1 << 62
# The limits, the use, and the part of the use that is only cache.
_MEMORY_FILES = (
    (("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file")),
    (
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
)


def is_frozen(pid: int) -> bool:
    """A frozen process shows as asleep or in state D; only its cgroup tells."""
    return any(
        "FROZEN" in _text(group / "freezer.state") or "frozen 1" in _text(group / "cgroup.events")
        for group in _groups(pid, "freezer")
    )


def memory(pid: int) -> Usage | None:
    """Of the group, or of its ancestor that is nearest to a limit. Page cache does not count."""
    found = []
    for group in _groups(pid, "memory"):
        for folder in (
            group,
            *(parent for parent in group.parents if parent.is_relative_to(_ROOT)),
        ):
            for limit_files, use_file, cache_names in _MEMORY_FILES:
                texts = [_text(folder / name).strip() for name in limit_files]
                limit = min((int(text) for text in texts if text.isdecimal()), default=_NO_LIMIT)
                if 0 < limit < _NO_LIMIT:
                    stat = dict(map(str.split, _text(folder / "memory.stat").splitlines()))
                    cache = sum(int(stat.get(name, 0)) for name in cache_names)
                    used = max(int(_text(folder / use_file) or 0) - cache, 0)
                    found.append(Usage(used_bytes=used, limit_bytes=limit))
    return max(found, key=lambda usage: usage.used_bytes / usage.limit_bytes, default=None)


def _groups(pid: int, controller: str) -> Iterator[Path]:
    for line in read_proc(pid, "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            yield _ROOT / controller / group.lstrip("/")
        elif not controllers:
            yield from (root / group.lstrip("/") for root in (_ROOT, _ROOT / "unified"))


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text()
    return ""
