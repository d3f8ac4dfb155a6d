"""One frame of `watch`."""

from __future__ import annotations

import os

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..ranks import ranges
from ..verdict import RankState, Verdict
from ..wording import some
from .plain import printable
from .text import COLOURS

_MAX_ROWS = 18
_STATE_COLOURS = {"waiting": "yellow", "working": "green"}
_STATE_COLOURS |= dict.fromkeys(("ended", "unseen", "unknown"), "dim")


def live_table(verdict: Verdict, *_: object) -> RenderableType:
    headline = Text.assemble(
        (f"{verdict.status.upper()}: ", f"bold {COLOURS[verdict.status]}"),
        printable(verdict.summary),
    )
    table = Table(box=None, header_style="dim")
    for title in ("RANKS", "STATE", "AGE", "OPERATION", "LINE"):
        table.add_column(title, justify="right" if title == "AGE" else "left", overflow="fold")
    rows = verdict.rank_states
    for row in rows[:_MAX_ROWS]:
        table.add_row(*_cells(row))
    more = [Text(f" … {len(rows) - _MAX_ROWS} more rows")] if len(rows) > _MAX_ROWS else []
    return Group(headline, table, *more)


def _cells(row: RankState) -> list[Text]:
    """As `Text`, so that rich reads no markup in a name."""
    place = row.location
    line = f"{os.path.basename(place.file)}:{place.line}  {place.source[:60]}" if place else ""
    return [
        Text(ranges(row.ranks, most=4)),
        Text(row.state, _STATE_COLOURS.get(row.state, "bold red")),
        Text("" if row.seconds is None else f"{row.seconds:.1f} s"),
        Text(printable(some(row.operations, most=1))),
        Text(printable(line)),
    ]
