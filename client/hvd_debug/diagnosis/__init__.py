"""Pure functions from evidence to a verdict. Nothing here does I/O."""

from .live import diagnose

__all__ = ["diagnose"]
