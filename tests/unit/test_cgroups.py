"""Memory limits and the freezer, in the files of both versions of cgroups."""

import pytest

from hvd_debug_daemon.inrank import headroom
from hvd_debug_daemon.probes import cgroups


@pytest.fixture
def tree(tmp_path, monkeypatch):
    def write(membership, files):
        monkeypatch.setattr(headroom, "CGROUP_ROOT", str(tmp_path))
        monkeypatch.setattr(headroom, "read_proc", lambda *_: membership)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def test_version_2_gives_the_ancestor_that_is_nearest_its_limit_without_page_cache(tree):
    files = {
        "job/step/memory.max": 4000,
        "job/step/memory.current": 900,
        "job/memory.max": "max",
        "job/memory.high": 1000,
        "job/memory.current": 990,
        "job/memory.stat": "anon 950\ninactive_file 30\nactive_file 10",
    }
    tree("0::/job/step", files)
    usage = cgroups.memory(1)
    assert (usage.used_bytes, usage.limit_bytes) == (950, 1000)


def test_version_1_counts_its_largest_number_as_no_limit(tree):
    files = {
        "memory/memory.limit_in_bytes": 9223372036854771712,
        "memory/job/memory.limit_in_bytes": 1000,
        "memory/job/memory.usage_in_bytes": 700,
        "memory/job/memory.stat": "total_inactive_file 200",
    }
    tree("4:memory:/job", files)
    assert cgroups.memory(1).used_bytes == 500
    tree("4:memory:/", {})
    assert cgroups.memory(1) is None


@pytest.mark.parametrize("frozen", [0, 1])
def test_version_2_tells_whether_it_is_frozen(tree, frozen):
    tree("0::/job", {"job/cgroup.events": f"populated 1\nfrozen {frozen}"})
    assert cgroups.is_frozen(1) == frozen
