"""A rank's environment, split into what ranks should share and what launchers set for each."""

from __future__ import annotations

import re

from ..inrank import procfs

_PER_RANK = re.compile(
    r"""
    (HOROVOD_(RANK|SIZE|LOCAL_\w+|CROSS_\w+|HOSTNAME))
    | (LOCAL_|GROUP_|ROLE_|NODE_)?RANK | LOCAL_WORLD_SIZE | TORCHELASTIC_\w+ | TF_CONFIG
    | (PMI|PMIX|HYDRA|HYDI|PRTE|ORTE|SLURM|SLURMD|SSH|XDG|DBUS|HVD_DEBUG)_\w+
    | MPI_LOCAL\w+ | MPIR_CVAR_CH3_INTERFACE_HOSTNAME | GFORTRAN_UNBUFFERED_PRECONNECTED
    | OMPI_(?!MCA_(btl|pml|mtl|coll|osc|oob)) \w+
    | HOSTNAME | SHLVL | OLDPWD | _
    """,
    re.VERBOSE,
)


def read(pid: int) -> tuple[dict[str, str], dict[str, str]]:
    """The common variables and the launcher's, as they were when the process started."""
    common: dict[str, str] = {}
    launcher: dict[str, str] = {}
    for name, value in procfs.environment(pid).items():
        (launcher if _PER_RANK.fullmatch(name) else common)[name] = value
    return common, launcher
