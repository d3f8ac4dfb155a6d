"""Has Open MPI's mpirun pass our variables to other hosts, which by itself it does not."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile

from ..launcher_args import own_options
from .python_path import text_of

# Open MPI 4 ends the job if the first list meets the second, or `-x`. The second is where it
# keeps the `-x` lines of a --tune file, and so it goes well with `-x` and with horovodrun.
_LIST = "OMPI_MCA_mca_base_env_list"
_TUNED = "OMPI_MCA_mca_base_env_list_internal"
# Open MPI 5 ignores the second, and passes on whatever matches these patterns.
_PATTERNS = "PMIX_MCA_pmdl_ompi_include_envars"
_USUAL_PATTERNS = "OMPI_*,OPAL_*"
_IN_THE_WAY = re.compile(
    r"^[^#\n]*(mca_base_env_list|mca_base_envar_file_prefix|(?<!\w)-tune\b)", re.M
)


def forwarding(
    command: Sequence[str], environment: Mapping[str, str], more: Sequence[str] = ()
) -> dict[str, str]:
    """Variables to add to the job's, so that ours and `more` are passed on.

    The user's own `-x NAME=VALUE` wins over them.
    """
    ours = ["PYTHONPATH", "HVD_DEBUG_*", *more]
    patterns = [*environment.get(_PATTERNS, _USUAL_PATTERNS).split(","), *ours]
    names = [name for name in environment if any(fnmatchcase(name, one) for one in ours)]
    for_version_5 = {_PATTERNS: ",".join(dict.fromkeys(patterns))}
    return for_version_5 | _for_version_4(command, environment, names)


def _for_version_4(
    command: Sequence[str], environment: Mapping[str, str], names: list[str]
) -> dict[str, str]:
    """Nothing, where it could clash with the user's own settings."""
    names = [name for name in names if "=" not in environment.get(name, "")]  # it garbles those
    for variable in (_LIST, _TUNED):
        if variable in environment:
            joint = environment.get(f"{_LIST}_delimiter", ";") if variable == _LIST else ";"
            listed = [entry for entry in environment[variable].split(joint) if entry]
            taken = {entry.partition("=")[0] for entry in listed}
            return {variable: joint.join([*listed, *(n for n in names if n not in taken)])}
    if any(map(_IN_THE_WAY.search, _settings(command, environment))):
        return {}
    return {_TUNED: ";".join(names)}


def _settings(command: Sequence[str], environment: Mapping[str, str]) -> Iterator[str]:
    """The texts in which mpirun may be configured: the command, its scripts, Open MPI's files."""
    if (options := own_options(command)) is not None:  # the rest is the program's, not mpirun's
        words = [word for name, values in options for word in (f"-{name}", *values)]
        command = [*takewhile(lambda word: not word.startswith("-"), command), *words]
    yield from (*command, *environment)
    path = environment.get("PATH")
    prefix = os.path.dirname(
        os.path.dirname(os.path.realpath(shutil.which("mpirun", path=path) or "/"))
    )
    files = [
        *command,
        shutil.which(command[0], path=path) or "",
        os.path.expanduser("~/.openmpi/mca-params.conf"),
        "/etc/openmpi/openmpi-mca-params.conf",
        os.path.join(prefix, "etc/openmpi-mca-params.conf"),
        *environment.get("OMPI_MCA_mca_base_param_files", "").split(","),
    ]
    yield from map(text_of, files)
