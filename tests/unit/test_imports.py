"""Who may import whom: the table in docs/architecture.md."""

import ast
import functools
import graphlib
import subprocess
import sys
import sysconfig
from collections import defaultdict
from importlib.util import find_spec, resolve_name
from pathlib import Path

import pytest

from tests.harness import ROOT

# Nothing that touches a file, a process, the network or a clock.
PURE = {"__future__", "collections", "dataclasses", "enum", "functools", "ipaddress", "itertools"}
PURE |= {"math", "operator", "re", "signal", "statistics", "typing", "weakref", "hvd_debug_proto"}
PACKAGES = sorted(
    str(file.parent.relative_to(ROOT))
    for source in ("client", "daemon", "proto")
    for file in (ROOT / source).rglob("__init__.py")
)


def dotted(path):
    return ".".join(path.relative_to(ROOT).parts[1:])


@functools.cache
def imports_of(file):
    """(absolute name, is relative) for each import, even one inside a function."""
    found = []
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found += [(alias.name, False) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), dotted(file.parent))
            found += [(f"{module}.{alias.name}", node.level > 0) for alias in node.names]
    return found


def imports(folder):
    """(file within `folder`, absolute name, is relative) for each import in that package."""
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    return [(file.relative_to(ROOT / folder), *one) for file in files for one in imports_of(file)]


def cycle_in(folder):
    """A cycle of imports among the modules and subpackages directly in `folder`, or []."""
    prefix = dotted(ROOT / folder) + "."
    children = {path.stem for path in (ROOT / folder).iterdir()}
    uses = defaultdict(set)
    for file, name, _ in imports(folder):
        if name.startswith(prefix):
            user, used = Path(file.parts[0]).stem, name.removeprefix(prefix).partition(".")[0]
            uses[user] |= {used if used in children else "__init__"} - {user}
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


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


@pytest.mark.parametrize("folder", PACKAGES)
def test_a_package_has_no_import_cycle(folder):
    assert cycle_in(folder) == []


def test_reports_decide_nothing_so_they_import_none_of_the_diagnosis():
    found = imports("client/hvd_debug/reports")
    assert [(file, name) for file, name, _ in found if name.startswith("hvd_debug.diagnosis")] == []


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


@pytest.mark.parametrize("command", ["commands.run", "commands.sidecar", "thin_snapshot"])
def test_what_starts_a_job_or_only_asks_its_run_loads_nothing_heavy(command):
    code = f"import sys, hvd_debug.{command}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"grpc", "google.protobuf", "psutil", "rich"}.isdisjoint(loaded)
