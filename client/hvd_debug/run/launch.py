"""What the relay and the supervisor agree on."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ..errors import HvdDebugError

# They talk in lines of "WORD NUMBER". From the relay:
STARTED = "started"  # the launcher's pid
CANCELLED = "cancelled"  # by this signal
ENDED = "ended"  # the launcher's status
# From the supervisor:
STALLED = "stalled"  # 1 while there is evidence that a cancellation would destroy
SAVED = "saved"  # the signal may go on
ABORTING = "aborting"

EXIT_ABORTED = 3
HOOK_S = 60.0


@dataclass(frozen=True)
class Settings:
    command: list[str]
    stall_after_s: float | None
    abort: bool
    hook: list[str]
    out: Path


def cannot_start(program: str, error: OSError) -> HvdDebugError:
    if isinstance(error, FileNotFoundError):
        remedy = "Activate the job's environment, or give the full path."
        return HvdDebugError(f"The command {program} was not found.", remedy)
    return HvdDebugError(
        f"Cannot start {program}: {error.strerror}.", "Check that it is a program."
    )
