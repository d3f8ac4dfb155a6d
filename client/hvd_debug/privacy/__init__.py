"""Takes secrets, and on request identities, out of what is shown or shared."""

from .redaction import Redacted, redact, redact_verdict

__all__ = ["Redacted", "redact", "redact_verdict"]
