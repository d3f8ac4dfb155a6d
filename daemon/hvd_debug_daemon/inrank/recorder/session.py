"""This process's recording: whether it belongs to a rank, its ring, and the off switch."""

from __future__ import annotations

import os

from .hide_frames import conceal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Optional

    from .ring import Ring

    Claim = Callable[..., Optional[str]]

_claim: Claim | None = None
_folder: str | None = None
_ring: Ring | None = None
_off = False


def begin(claim: Claim) -> None:
    global _claim
    _claim = claim
    os.register_at_fork(after_in_child=_leave_parent)
    guarded(folder)


def folder(*numbers: int) -> str | None:
    """The rank's private folder, given the rank and the world size if they are known."""
    global _folder
    if _claim is not None and (_folder is None or numbers):
        known, _folder = _folder, _claim(*numbers) or _folder
        if _folder is not None and known is None:
            from . import ending

            ending.watch(_folder)
    return _folder


def ring(*numbers: int) -> Ring | None:
    """The ring, made on first use. None outside a rank, and once the recorder is off."""
    global _ring
    if _off or (_ring is not None and not numbers):
        return _ring
    place = folder(*numbers)
    if place is not None and _ring is None:
        from .ring import Ring

        _ring = Ring(os.path.join(place, f"ring-{os.getpid()}"))
    return _ring


def current() -> Ring | None:
    return _ring


def guarded(action: Callable[..., Any], *arguments: Any) -> Any:
    """Run a step of our own. If it fails, the recorder stops and the job goes on."""
    try:
        return action(*arguments)
    except Exception as problem:  # noqa: BLE001
        switch_off(problem)
        return None


def switch_off(problem: Exception) -> None:
    """Say so in the ring, since half a recording would make a waiting rank look idle."""
    global _off, _ring
    abandoned, _ring, _off = _ring, None, True
    if abandoned is not None:
        try:  # noqa: SIM105
            abandoned.give_up(problem)
        except Exception:  # noqa: BLE001
            pass


def _leave_parent() -> None:
    global _folder, _ring
    inherited, _ring, _folder = _ring, None, None
    if inherited is not None:
        inherited.abandon()


conceal(globals())
