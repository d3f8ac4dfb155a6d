"""Find which rank holds up which operation in a hung distributed job.

The names in `__all__` are the public interface; every module is private.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api import Diagnosis, open_bundle
    from .errors import HvdDebugError
    from .live import take_snapshot
    from .verdict import Finding, Location, Straggler, Verdict

__all__ = [
    "Diagnosis",
    "Finding",
    "HvdDebugError",
    "Location",
    "Straggler",
    "Verdict",
    "open_bundle",
    "take_snapshot",
]


def __getattr__(name: str) -> object:
    """Loads on first use, since every command imports this package and most need none of it."""
    if name in __all__:
        for module in ("errors", "verdict", "api", "live"):
            if found := getattr(import_module(f"{__name__}.{module}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
