"""One row for each kind of finding: its order, advice, action and abort policy."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from ..verdict import Action, Confidence, Kind


class Outlook(Enum):
    """Whether a hang can end by itself. The value says why, in words for the user."""

    IN_DEBUGGER = "a rank is in a debugger or at a prompt"
    SERVING = "a rank may be a server that waits for requests"
    NO_CULPRIT = "no rank is known to be at fault"
    ADVANCING = "a late rank moves data, or prints a number that rises"
    WORKING = "the delay comes from a rank that works"
    STUCK = "no rank waits for another or has ended, and --abort-after was not given"
    CANNOT_END = "the hang cannot end by itself"
    MAY_END = "the hang might end by itself"


class Traits(NamedTuple):
    topics: tuple[str, ...] = ()  # its rows in advice.py, unless the evidence suggests better ones
    outlooks: Mapping[Confidence, Outlook] = {}  # with any other confidence, the hang may end
    action: Action | None = None  # None if it may be the code or the machine
    is_late: bool = False  # its ranks wait for no other, so what they do instead is measured
    is_standstill: bool = False  # no wait shows it, so it must last for PATIENCE thresholds


_FINAL: Mapping[Confidence, Outlook] = {"certain": Outlook.CANNOT_END}
_GUESS: Mapping[Confidence, Outlook] = {"possible": Outlook.NO_CULPRIT}
_FIX_CALLS = Action("fix_code", [], "the ranks' calls do not fit each other")

# Of two findings that are equally sure, the one whose kind is first here comes first.
KINDS: dict[Kind, Traits] = {
    "crashed": Traits((), _FINAL),
    "stopped": Traits(action=Action("investigate", [], "somebody or something has stopped a rank")),
    "never_joined": Traits(("last_output", "all_started"), _GUESS, is_late=True),
    "lagging": Traits(("last_output", "uneven_steps"), _GUESS, is_late=True),
    "deadlock": Traits(("group_order",), _FINAL, _FIX_CALLS),
    "mismatch": Traits(("same_arguments",), _FINAL, _FIX_CALLS),
    "diverged": Traits(("same_path", "uneven_steps"), _FINAL, _FIX_CALLS),
    "transport": Traits(("nccl_debug",)),
    "unreachable": Traits(),
    "stuck": Traits(
        outlooks={"possible": Outlook.STUCK},
        action=Action("investigate", [], "no rank waits for another"),
        is_late=True,
        is_standstill=True,
    ),
}
