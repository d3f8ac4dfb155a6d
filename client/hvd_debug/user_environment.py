"""The environment in which the user called us, which is the one that their programs must get."""

from __future__ import annotations

import os

# Set by the `hvd-debug` script: the names that it hid from our Python, and their values.
_SET_ASIDE = "HVD_DEBUG_SET_ASIDE"
_SAVED = "HVD_DEBUG_SAVED_"


def user_environment() -> dict[str, str]:
    """Read from /proc, because Python adds LC_CTYPE to `os.environ` under the C locale."""
    with open("/proc/self/environ", "rb") as file:
        entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    variables = {name: value for name, equals, value in entries if name and equals}
    for name in variables.pop(_SET_ASIDE, "").split():
        variables.pop(name, None)
        if _SAVED + name in variables:
            variables[name] = variables.pop(_SAVED + name)
    return variables


def drop_saved_variables() -> None:
    """Keeps them from our children, and from redaction, to which `SAVED_PWD` is a password."""
    for name in [name for name in os.environ if name.startswith((_SAVED, _SET_ASIDE))]:
        del os.environ[name]
