"""Puts our start-up folder on the job's PYTHONPATH, unless that would change what the job does.

Where the user has a PYTHONPATH, one more entry changes nothing. Where there is none, a launch
script would find ours in place of an empty value, and that matters in two ways:

- `PYTHONPATH=$PYTHONPATH:src` leaves an empty entry, which stands for the current folder. Our
  `sitecustomize` puts that folder where our entry was. If no script that we can find extends the
  variable, but something has, the folder goes last, where it can shadow no module.
- `${PYTHONPATH:-src}`, and any other use of the value, cannot be undone afterwards. So we leave
  the variable alone, and the ranks are read from outside.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress

from hvd_debug_daemon.inrank import attach, variables

from ..messages import say

_MAX_FILES, _MAX_FILE_BYTES = 64, 256 << 10

# How a shell, make or any language with strings gets at the variable's value.
_USE = re.compile(
    r"""\$[{(#]*PYTHONPATH\b | ["']PYTHONPATH["'](?!\s*(:|\]\s*=[^=]))
    | \b(v|ifn?def|printenv)\s+PYTHONPATH\b | \bPYTHONPATH\s*\?=""",
    re.VERBOSE,
)
_VALUE = r"(\$PYTHONPATH\b|\$\{PYTHONPATH(:?-)?\})"
# These add a colon only if there is a value, and so leave no empty entry.
_GUARDED = re.compile(rf"""\$\{{PYTHONPATH:?\+["':]*{_VALUE}["':]*\}}""")
_EXTENDED = re.compile(rf"""{_VALUE}"?:|:"?{_VALUE}|\bPYTHONPATH\+=""")
# A comment, an echo, and `PYTHONPATH=$PYTHONPATH`.
_HARMLESS = re.compile(
    rf"""^[ \t]*(#.*|echo\s[^;&|`(>\n]*)$|\bPYTHONPATH="?{_VALUE}"?(?!\S)""", re.MULTILINE
)
_SCRIPT_NAME = re.compile(r"(?:^|[\s;])(?:source|\.)\s+(.+)|([^\s\"'=;]+\.(?:sh|bash|py))\b")
_MODULE_NAME = re.compile(r"\s-m\s*([\w.]+)")


def job_environment(command: Sequence[str], environment: dict[str, str]) -> dict[str, str]:
    """The variables under which the command's Pythons get sidecars and recorders."""
    watched = attach.job_environment(environment)
    if attach.BOOTSTRAP in environment.get("PYTHONPATH", ""):  # as for `sidecar` under `run`
        return watched
    watched[variables.EMPTY_ENTRY] = ""
    if environment.get("PYTHONPATH"):
        return watched
    is_guarded = is_extended = False
    for name, script in _scripts(command, environment):
        rest, guarded = _GUARDED.subn("", _HARMLESS.sub("", script))
        rest, extended = _EXTENDED.subn("", rest)
        is_guarded, is_extended = is_guarded or guarded > 0, is_extended or extended > 0
        if _USE.search(rest):
            say(
                f"{name} uses the value of PYTHONPATH, so we leave that unset, and the ranks get "
                "no recorder. For the full evidence, export it before `hvd-debug`."
            )
            del watched["PYTHONPATH"]
            return environment | watched  # an empty value stays empty
    if is_extended == is_guarded:
        watched[variables.EMPTY_ENTRY] = "last"
    elif is_extended:
        watched[variables.EMPTY_ENTRY] = "here"
    return watched


def _scripts(command: Sequence[str], environment: dict[str, str]) -> Iterator[tuple[str, str]]:
    """The name and text of the command, of the files that it names, and of their scripts."""
    yield "the command", "\n".join(command)
    program = shutil.which(command[0], path=environment.get("PATH")) or ""
    makefiles = ["Makefile", "makefile"] if os.path.basename(program) == "make" else []
    names = [program, *makefiles, *command[1:], *_named_in(" ".join(command), ".", environment)]
    seen: set[str] = set()
    while names and len(seen) < _MAX_FILES:
        name = names.pop(0)
        if os.path.realpath(name) not in seen and (text := text_of(name)):
            seen.add(os.path.realpath(name))
            yield name, text
            names += _named_in(text, os.path.dirname(name), environment)


def _named_in(script: str, folder: str, environment: dict[str, str]) -> Iterator[str]:
    """Where the scripts may be that this one sources or calls."""
    for module in _MODULE_NAME.findall(script):
        path = module.replace(".", "/")
        yield from (f"{path}.py", f"{path}/__init__.py", f"{path}/__main__.py")
    for sourced, called in _SCRIPT_NAME.findall(script):
        for word in re.sub("[\"';]", "", sourced or called).split():
            path = re.sub(r"\$\{?(\w+)\}?", lambda name: environment.get(name[1], name[0]), word)
            yield os.path.expanduser(path)
            # What is left of `$(dirname $0)/env.sh` or `$HERE/env.sh` is likely beside the script.
            yield os.path.join(folder, re.sub(r"^.*[$)}`][^/]*/", "", path))


def text_of(name: str) -> str:
    """Empty for a compiled program, a pipe or a device, and for a file that cannot be read."""
    if os.path.isfile(name):
        with suppress(OSError), open(name, errors="replace") as file:
            text = file.read(_MAX_FILE_BYTES)
            return "" if "\0" in text else text
    return ""
