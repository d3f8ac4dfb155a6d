"""Who may import whom: the table in docs/architecture.md."""

import ast
import subprocess
import sys
import sysconfig
from importlib.util import find_spec, resolve_name
from pathlib import Path

import pytest

from tests.harness import ROOT

# Nothing that touches a file, a process, the network or a clock.
PURE = {"__future__", "collections", "dataclasses", "enum", "functools", "ipaddress", "itertools"}
PURE |= {"re", "signal", "typing", "hvd_debug_proto"}


def imports(folder):
    """(file, absolute module name, is relative) for each import in the package at `folder`."""
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    for file in files:
        package = ".".join(file.relative_to(ROOT).parts[1:-1])
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file.name, alias.name, False) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((file.name, f"{module}.{a.name}", node.level > 0) for a in node.names)


def is_standard(name):
    origin = (spec := find_spec(name.partition(".")[0])) and spec.origin
    return origin in ("built-in", "frozen") or (
        bool(origin)
        and Path(origin).is_relative_to(sysconfig.get_path("stdlib"))
        and "site-packages" not in origin
    )


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [("proto", {"hvd_debug", "hvd_debug_daemon"}), ("daemon", {"hvd_debug"})],
)
def test_lower_packages_do_not_import_higher_ones(folder, forbidden):
    assert [(f, name) for f, name, _ in imports(folder) if name.split(".")[0] in forbidden] == []


def test_code_in_the_jobs_python_uses_the_standard_library_alone():
    assert [
        (file, name)
        for file, name, is_relative in imports("daemon/hvd_debug_daemon/inrank")
        if not (name.startswith("hvd_debug_daemon.inrank") if is_relative else is_standard(name))
    ] == []


def test_the_diagnosis_is_pure():
    ours = ("hvd_debug.diagnosis", "hvd_debug.ranks", "hvd_debug.verdict", "hvd_debug.wording")
    assert [
        (file, name)
        for file, name, _ in imports("client/hvd_debug/diagnosis")
        if not name.startswith(ours) and name.split(".")[0] not in PURE
    ] == []


@pytest.mark.parametrize("command", ["run", "sidecar"])
def test_the_commands_that_start_a_job_load_nothing_heavy(command):
    code = f"import sys, hvd_debug.commands.{command}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"grpc", "google.protobuf", "psutil", "rich"}.isdisjoint(loaded)
