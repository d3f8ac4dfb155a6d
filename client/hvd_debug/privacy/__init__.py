"""Removes secrets from snapshots and verdicts, and on request hosts, users and addresses."""

from .redaction import Redacted, redact, redact_verdict

__all__ = ["Redacted", "redact", "redact_verdict"]
