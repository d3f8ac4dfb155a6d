"""How near the limits on processes and threads are."""

import os

import pytest

from hvd_debug_daemon.inrank import headroom


@pytest.fixture
def limits(tmp_path, monkeypatch):
    """`limits(line of /proc/PID/cgroup, {folder: (pids.max, pids.current)}, ulimit)`."""

    def set_up(line, groups, ulimit="unlimited"):
        files = {"cgroup": line, "limits": f"Max processes   {ulimit}   unlimited   processes"}
        monkeypatch.setattr(headroom, "CGROUP_ROOT", str(tmp_path))
        monkeypatch.setattr(headroom, "read_proc", lambda _, name: files[name])
        for folder, (limit, used) in groups.items():
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / "pids.max").write_text(f"{limit}\n")
            (tmp_path / folder / "pids.current").write_text(f"{used}\n")

    return set_up


@pytest.mark.parametrize(
    ("line", "groups", "is_short"),
    [
        ("0::/job/step", {"job/step": ("max", 9), "job": (100, 9)}, True),
        ("8:pids:/job", {"pids/job": (100, 9)}, True),
        ("8:pids:/docker/abc", {"pids": (100, 9)}, True),
        ("0::/job", {"job": (1024, 700)}, False),
        ("0::/job", {"job": (8000, 6100)}, True),
        ("0::/job", {"job": ("max", 9), "other": (10, 9)}, False),
    ],
)
def test_a_pids_cgroup_or_its_ancestor_leaves_too_little(limits, line, groups, is_short):
    limits(line, groups)
    assert ("pids.max" in headroom.shortage()) == is_short


def test_a_short_task_needs_less_room_than_a_sidecar(limits):
    limits("0::/", {"": (48, 20)})
    assert headroom.shortage() and not headroom.shortage(16)


def test_ulimit_counts_the_tasks_of_this_user_alone(limits, monkeypatch):
    limits("0::/", {}, ulimit=1)
    assert "`ulimit -u` allows 1 " in headroom.shortage(1)
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    assert headroom.shortage(1) == ""
