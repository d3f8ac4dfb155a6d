"""The private folder of each rank and each `run`: sockets, rings and identity."""

from __future__ import annotations

import os

from .isolation import PrivateImports
from .procfs import stat
from .variables import ADDRESSES, JOB, RUNTIME_DIR

PREFIX = "hvd-debug-"
SOCKET = "grpc.sock"
IDENTITY = "identity"  # "RANK WORLD_SIZE READER_PID"
JOB_MARK = "job-"  # an empty file, with the id of the rank's `run` after the dash


def base(variables: dict[str, str]) -> str:
    # In memory, so that a write to a ring never waits for a disk.
    return variables.get(RUNTIME_DIR) or "/dev/shm"


def folder_of(pid: int, variables: dict[str, str]) -> str:
    """The folder of the rank with this root process, or of the `run` with this pid."""
    return os.path.join(base(variables), f"{PREFIX}{pid}-{stat(pid).started}")


def process_of(folder: str) -> tuple[int, int]:
    """The pid and start time in a folder's name. Raises ValueError if it has none."""
    pid, started = map(int, folder.split("-")[-2:])
    return pid, started


def collector_folder(variables: dict[str, str]) -> str:
    """The folder of the job's collector on this host. Its pid reads 0, as another may take over."""
    job = job_id(variables.get(JOB, "") + variables.get(ADDRESSES, ""))
    return os.path.join(base(variables), f"{PREFIX}collector-{job}-0-0")


def belongs_to(folder: str, uid: int) -> bool:
    """Whether it is a folder that only `uid` can open. Anyone could have taken its name first."""
    try:
        status = os.lstat(folder)
    except OSError:
        return False
    return status.st_uid == uid and status.st_mode & 0o170077 == 0o040000


def read_identity(folder: str) -> tuple[int, int, int]:
    """The rank, the world size, and the pid that may read the rank. Raises OSError or ValueError.

    That is the pid of the sidecar, or of the supervisor that starts it.
    """
    with open(os.path.join(folder, IDENTITY), "rb") as file:
        rank, world_size, reader = map(int, file.read(64).split())
    return rank, world_size, reader


def job_id(key: str) -> str:
    """A short name for a job, from its `run`'s folder or whatever else sets it apart here."""
    with PrivateImports():
        from zlib import crc32

    return f"{crc32(ascii((os.uname().nodename, key)).encode()):08x}"


def log_file(folder: str, role: str) -> str:
    """This process's file in HVD_DEBUG_LOG, which several hosts may share."""
    return os.path.join(folder, f"{role}-{os.uname().nodename}-{os.getpid()}.log")
