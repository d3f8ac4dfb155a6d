"""How long a hang must last before --on-hang abort ends the job. docs/aborts.md has the table."""

from __future__ import annotations

import math

from ..diagnosis.kinds import Outlook
from ..diagnosis.thresholds import PATIENCE

NEVER = math.inf


def abort_limit_s(outlook: Outlook, stall_after_s: float, abort_after_s: float | None) -> float:
    """`abort_after_s` is None unless the user gave --abort-after."""
    patient_s = PATIENCE * stall_after_s
    if outlook is Outlook.CANNOT_END:
        return max(stall_after_s, abort_after_s or 0.0)
    if outlook is Outlook.MAY_END:
        return max(stall_after_s, abort_after_s or patient_s)
    if outlook is Outlook.WORKING:
        return max(patient_s, abort_after_s or 0.0)
    if outlook is Outlook.STUCK and abort_after_s is not None:
        return max(patient_s, abort_after_s)
    return NEVER
