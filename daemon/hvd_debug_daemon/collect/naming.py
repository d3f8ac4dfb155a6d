"""Builds the `Identity` in a rank's reports."""

from __future__ import annotations

import os
import pwd

from hvd_debug_proto.report_pb2 import Identity


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def identify(rank: int, world_size: int, job: str, uid: int) -> Identity:
    host = os.uname().nodename
    return Identity(rank=rank, world_size=world_size, host=host, job=job, user=user_name(uid))
