"""When and how a process that is not our child ended."""

import subprocess

from hvd_debug_daemon.inrank.procfs import stat
from hvd_debug_daemon.probes.death import Death
from tests.harness import PATIENCE_S


def test_one_who_comes_late_learns_what_the_first_has_seen(tmp_path):
    with subprocess.Popen(["sleep", "600"]) as rank:
        process = rank.pid, stat(rank.pid).started
        first = Death(*process, folder=tmp_path)
        rank.kill()
        assert first.happened.wait(PATIENCE_S)
    late, uninformed = Death(*process, folder=tmp_path), Death(*process)
    assert (late.at, late.status) == (first.at, 9)
    assert uninformed.at > first.at and uninformed.status is None
