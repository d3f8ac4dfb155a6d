"""Whether a launch may start ranks on other hosts, and on which, from its words and variables."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from hvd_debug_daemon.inrank import procfs

# These start ranks elsewhere only when an option or a variable below says so.
_KNOWN = {"horovodrun", "mpiexec", "mpiexec.hydra", "mpirun", "orterun", "prterun", "torchrun"}
_LISTS = {"H", "host", "hosts"}
_FILES = {"default-hostfile", "f", "hostfile", "machine", "machinefile"}
_OTHER_WAYS = re.compile(
    r"-+(app|config-?file|host-discovery-script|jsrun|rankfile|rf|nolocal)(=|$)"
    r"|.*(_hostfile|_dash_host|rankfile)"
)
_HOST_FILES = re.compile(
    r"(OMPI|PRTE)_MCA_\w*(hostfile|dash_host|rankfile)\w*|(I_MPI_)?HYDRA_HOST_FILE"
    r"|PBS_NODEFILE|PE_HOSTFILE|LSB_(MCPU_)?HOSTS"
)
_MAX_FILE_BYTES = 1 << 20


def is_one_host(command: Sequence[str], environment: Mapping[str, str]) -> bool:
    """True only where that is plain. A shell script, for one, may do anything."""
    words = _without_env(command)
    if not words:
        return True
    is_python = os.path.basename(words[0]).startswith("python")
    program = procfs.program(words)
    if program in ("torchrun", "torch.distributed.run", "torch.distributed.launch"):
        return True  # its other hosts have a `run` of their own: see leader_discovery.py
    if not (is_python or program in _KNOWN) or _is_allocated_elsewhere(environment):
        return False
    if any(_OTHER_WAYS.match(word) or _HOST_FILES.match(word) for word in command):
        return False
    return not other_hosts(command) and not any(name in _FILES for name, _ in _options(words))


def starts_every_rank(command: Sequence[str]) -> bool:
    """So there is no other `run` to meet, even if the ranks have a rendezvous."""
    words = _without_env(command)
    return bool(words) and procfs.program(words) in (_KNOWN | {"srun"}) - {"torchrun"}


def other_hosts(command: Sequence[str]) -> list[str]:
    """Those that the command names, itself or in a host file."""
    entries = []
    for name, value in _options(command):
        if name in _LISTS:
            entries += value.split(",")
        elif name in _FILES and os.path.isfile(value):
            with suppress(OSError), open(value, errors="replace") as file:
                entries += file.read(_MAX_FILE_BYTES).splitlines()
    names = (re.split(r"[\s:#]", entry.strip())[0] for entry in entries)
    own = socket.gethostname()
    here = {"", "localhost", "127.0.0.1", own, own.partition(".")[0]}
    return [name for name in dict.fromkeys(names) if name not in here]


def _options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    for word, following in zip(words, [*words[1:], ""]):
        if word.startswith("-"):
            name, equals, value = word.lstrip("-").partition("=")
            yield name, value if equals else following


def _without_env(command: Sequence[str]) -> list[str]:
    words = list(command)
    if os.path.basename(words[0]) == "env":
        del words[0]
        while words and "=" in words[0]:
            del words[0]
    return words


def _is_allocated_elsewhere(environment: Mapping[str, str]) -> bool:
    nodes = environment.get("SLURM_JOB_NODELIST")
    is_here = nodes in (None, environment.get("SLURMD_NODENAME"))
    return not is_here or any(map(_HOST_FILES.fullmatch, environment))
