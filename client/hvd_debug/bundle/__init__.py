"""A snapshot saved as one zip file. docs/bundles.md describes the format."""

from .reader import read_bundle
from .writer import write_bundle

__all__ = ["read_bundle", "write_bundle"]
