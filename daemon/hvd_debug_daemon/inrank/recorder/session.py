"""This process's recording: whether it belongs to a rank, its ring, and the off switch."""

from __future__ import annotations

from posix import getpid, register_at_fork

from .job_errors import interrupted_us, leave_traceback

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .ring import Ring

_claim: Callable[..., str | None]
_on_claimed: Callable[[str], None]
_folder: str | None = None
_ring: Ring | None = None
_off = False


def begin(claim: Callable[..., str | None], on_claimed: Callable[[str], None]) -> None:
    """`on_claimed` is given the rank's folder when this process first has one."""
    global _claim, _on_claimed
    _claim, _on_claimed = claim, on_claimed
    register_at_fork(after_in_child=_leave_parent)
    guarded(folder)


def folder(rank: object = None, world_size: object = None) -> str | None:
    """The rank's private folder. With these numbers, a process that is no rank yet becomes one."""
    global _folder
    known = _folder
    if isinstance(rank, int) and isinstance(world_size, int) and 0 <= rank < world_size:
        _folder = _claim(rank, world_size)
    _folder = _folder or _claim()
    if _folder is not None and known is None:
        _on_claimed(_folder)
    return _folder


def ring(*numbers: object) -> Ring | None:
    """The ring, made on first use. None outside a rank, and once the recorder is off."""
    global _ring
    place = None if _off else folder(*numbers)
    if place is not None and _ring is None:
        from .ring import Ring

        _ring = Ring(f"{place}/ring-{getpid()}")
    return _ring


def current() -> Ring | None:
    return _ring


def guarded(action: Callable[..., Any], *arguments: Any) -> Any:
    """Run a step of our own. If it fails, the recorder stops and the job goes on."""
    try:
        return action(*arguments)
    except BaseException as problem:
        if not switch_off(problem):
            return None
        leave_traceback()
        raise


def switch_off(problem: BaseException) -> bool:
    """Stop recording, after a step that did not finish. True if `problem` must reach the job.

    The ring is marked, because an incomplete recording would make a waiting rank look idle.
    """
    global _off, _ring
    is_the_jobs = interrupted_us(problem)
    abandoned, _ring, _off = _ring, None, True
    if abandoned is not None:
        why = f"the job's {type(problem).__name__} interrupted it" if is_the_jobs else problem
        guarded(abandoned.give_up, why)
    return is_the_jobs


def _leave_parent() -> None:
    global _folder, _ring
    inherited, _ring, _folder = _ring, None, None
    if inherited is not None:
        inherited.abandon()
