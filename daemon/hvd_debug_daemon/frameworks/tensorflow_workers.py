"""TensorFlow's MultiWorkerMirroredStrategy."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hvd_debug_proto.frames import file_and_function
from hvd_debug_proto.report_pb2 import COLLECTIVE, STARTUP, StackCall

from ..inrank import rendezvous
from . import Membership, Site

LIBRARY = re.compile(r"/libtensorflow_framework\.so[.\d]*$")
PACKAGE = "-packages/tensorflow/"
HOW_TO_NUMBER = "Set TF_CONFIG for each worker"
_EXECUTES = re.compile(
    r"/eager/execute\.py:quick_execute|/session\.py:_call_tf_sessionrun"
    r"|/gen_collective_ops\.py:|/framework/ops\.py:_numpy"
    r"|/eager/context\.py:(sync_executors|wait_at_barrier|get_config_key_value)"
)


def membership(variables: Mapping[str, str]) -> Membership | None:
    parsed = rendezvous.tf_workers(variables.get("TF_CONFIG", ""))
    return Membership(parsed[0], len(parsed[1]), tuple(parsed[1])) if parsed else None


def recognise(site: Site) -> StackCall | None:
    if "horovod" in site.loaded or not site.frames:
        return None
    if any(frame.function.endswith("_initialize_multi_worker") for frame in site.frames):
        return StackCall(library="tensorflow", name="MultiWorkerMirroredStrategy", kind=STARTUP)
    if any("/tensorflow/python/data/" in frame.file for frame in site.frames):
        return None  # it waits for its own input
    if _EXECUTES.search(file_and_function(site.frames[-1])):
        name = "a TensorFlow step"
        return StackCall(library="tensorflow", name=name, kind=COLLECTIVE, step=StackCall.IDLE)
    return None
