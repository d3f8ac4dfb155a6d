"""Library callbacks that make collective calls, and so can make one on some ranks only.

The user's line is then just `model.fit(...)`, so the finding names the callback instead.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from hvd_debug_proto.frames import below_own_code, file_and_function
from hvd_debug_proto.report_pb2 import Frame


class Caller(NamedTuple):
    name: str
    advice: str


# By `file:function`. The first match counts.
_KNOWN = {
    r"/horovod/_?keras/callbacks\.py:.*(_average_metrics|_make_variable|on_epoch_end)": Caller(
        "MetricAverageCallback",
        "MetricAverageCallback averages each metric in the epoch's logs, so every rank needs the "
        "same ones. Validate on all ranks, or put the callbacks that add a metric after it.",
    ),
    r"/horovod/_?keras/callbacks\.py:.*on_batch_end": Caller(
        "BroadcastGlobalVariablesCallback",
        "Give every rank BroadcastGlobalVariablesCallback, and not the root alone.",
    ),
    r"/horovod/\w+/elastic(\.py|/\w+\.py):.*(commit|sync)$": Caller(
        "the elastic state", "Commit the elastic state on every rank, after the same batches."
    ),
    r"lightning[\w/]*/logger_connector/result\.py:": Caller(
        "self.log(sync_dist=True)",
        "Log a synchronised metric on every rank, or pass rank_zero_only=True without sync_dist.",
    ),
    r"lightning[\w/]*/callbacks/model_checkpoint\.py:": Caller(
        "ModelCheckpoint", "Give every rank ModelCheckpoint, and log its metric on all of them."
    ),
    r"lightning[\w/]*/callbacks/early_stopping\.py:": Caller(
        "EarlyStopping", "Give every rank EarlyStopping, and log its metric on all of them."
    ),
    r"lightning[\w/]*/(trainer|fabric)\.py:.*\bsave(_checkpoint)?$": Caller(
        "save_checkpoint", "Call save_checkpoint on every rank. Lightning writes on one by itself."
    ),
    r"/torchmetrics/metric\.py:.*\b_?sync": Caller(
        "a torchmetrics metric",
        "Call compute() on every rank, or make the metric with sync_on_compute=False.",
    ),
    r"/(_functions|sync_batch_norm)\.py:.*forward$": Caller(
        "SyncBatchNorm", "A model in training mode must run on every rank. Call eval() first."
    ),
}
_ANY_CALLBACK = re.compile(r"-packages/(\w+)/(?:.*/)?\w*callbacks?(?:/\w+)?\.py$")


def caller_of(frames: Sequence[Frame]) -> Caller | None:
    """Return the callback between the user's code and the collective, if there is one."""
    frames = below_own_code(frames)
    for pattern, caller in _KNOWN.items():
        if any(re.search(pattern, file_and_function(frame)) for frame in frames):
            return caller
    for frame in reversed(frames):
        if found := _ANY_CALLBACK.search(frame.file):
            name = f"{found[1]}'s callback {frame.function}"
            return Caller(name, f"Give every rank the same callbacks: {name} communicates.")
    return None
