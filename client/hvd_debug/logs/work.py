"""Joins the watchdog's lines into one record for each rank and process group."""

from __future__ import annotations

from hvd_debug_proto.output_pb2 import LoggedWork

MAX_RECORDS = 1 << 16


class WorkTable:
    def __init__(self) -> None:
        self._records: dict[tuple[int | None, int, str, int], LoggedWork] = {}
        self.is_cut = False

    def add(self, work: LoggedWork, attempt: int) -> None:
        """Merge a line into its record. A time-out gets its group from the counts that follow."""
        rank = work.rank if work.HasField("rank") else None
        for key in ((rank, work.group_rank, "", attempt), (rank, rank or 0, "", attempt)):
            timeout = self._records.get(key)
            if work.group and timeout and timeout.sequence == work.sequence:
                del self._records[key]
                work.operation, work.group_size = timeout.operation, timeout.group_size
                if timeout.HasField("input_elements"):
                    work.input_elements = timeout.input_elements
        if not work.operation:
            work.sequence = 0
        key = (rank, work.group_rank, work.group, attempt)
        if key in self._records:
            work.MergeFrom(self._records[key])  # the earlier values win: they are nearer the cause
        elif len(self._records) >= MAX_RECORDS:
            self.is_cut = True
            return
        self._records[key] = work

    def records(self, first_attempt: int) -> list[LoggedWork]:
        """The records from this attempt on, without time-outs that a rank repeated as it ended."""
        if self.is_cut:
            return []
        placed = {(key[0], work.sequence) for key, work in self._records.items() if work.group}
        return [
            work
            for key, work in self._records.items()
            if key[3] >= first_attempt and (work.group or (key[0], work.sequence) not in placed)
        ]
