"""Takes out of a snapshot what must not leave the host. See docs/privacy.md."""

from .redaction import for_another_host, redact, redact_command

__all__ = ["for_another_host", "redact", "redact_command"]
