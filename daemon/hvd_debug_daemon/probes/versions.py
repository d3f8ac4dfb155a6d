"""The versions of the rank's own Python and packages, which need not be ours."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_SITE = re.compile(r"(.*/(?:site|dist)-packages)/")
_METADATA = re.compile(r"([^-]+)-([^-]+)(?:-py.*)?\.(?:dist|egg)-info")
_PYTHON = re.compile(r"/(?:lib)?python(\d\.\d+)[^/]*$")
_SHARED_LIBRARY = re.compile(r"/(lib(?:mpi|nccl|cudart|cudnn|cuda))\.so\.([\d.]+)$")


def read(pid: int, mapped_files: Iterable[str]) -> dict[str, str]:
    """Lists the packages in each site-packages from which the process has loaded an extension."""
    root = f"/proc/{pid}/root"
    versions = {"os": _operating_system(root)}
    sites: dict[str, None] = {}
    for path in mapped_files:
        if found := _SITE.match(path):
            sites[found[1]] = None
        if found := _PYTHON.search(path):
            versions["python"] = found[1]
        if found := _SHARED_LIBRARY.search(path):
            versions[found[1]] = found[2]
    for site in sites:
        with suppress(OSError):
            for name in sorted(os.listdir(root + site)):
                if found := _METADATA.fullmatch(name):
                    versions.setdefault(found[1].lower().replace("_", "-"), found[2])
    return versions


def _operating_system(root: str) -> str:
    kernel = f"Linux {os.uname().release} {os.uname().machine}"
    try:
        release = Path(root, "etc/os-release").read_text(errors="replace")
    except OSError:
        return kernel
    name = re.search(r'^PRETTY_NAME="?([^"\n]*)', release, re.MULTILINE)
    return f"{name[1]}, {kernel}" if name else kernel
