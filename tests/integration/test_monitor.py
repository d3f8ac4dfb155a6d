"""`hvd-debug monitor`, on jobs that know nothing of it.

A monitor sees every job on its host, so each test has a host of its own.
"""

import json
import zipfile

import pytest

from hvd_debug.monitor.monitored_job import MonitoredJob
from hvd_debug.monitor.watchers import unwatched_jobs
from hvd_debug.run.settings import Settings
from tests.harness import HVD_DEBUG, JOBS, causes, culprit_lines, until, verdict_of

pytestmark = pytest.mark.slow

LATE = ["python", JOBS / "late_rank.py", "mpi4py", 1]
NOBODY = 65534
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
GET = """
import sys, urllib.error, urllib.request
try:
    print(urllib.request.urlopen("http://127.0.0.1:9400" + sys.argv[1]).read().decode())
except urllib.error.HTTPError as error:
    print(error.code)
"""


def monitor(host, *options):
    return host.start([HVD_DEBUG, "monitor", "--stall-after", 3, *options]).says("watching")


def get(host, path):
    return host.run("python", "-c", GET, path).stdout.strip()


def test_a_later_job_is_reported_and_goes_on_untouched(cluster):
    host, _ = cluster
    hook = "sh -c 'echo $HVD_DEBUG_ACTION $0 > told'"
    watching = monitor(host, "--metrics", 9400, "--exec", hook)
    assert get(host, "/healthz") == "ok"
    job = host.start(["mpirun", "-np", 2, *LATE])
    told = watching.folder / "told"
    until(lambda: told.exists() and told.read_text(), "the hook")
    (bundle,) = watching.bundles
    verdict = verdict_of("show", bundle)
    assert causes(verdict) == [("lagging", [1])]
    assert [verdict["findings"][0]["location"]["line"]] == culprit_lines("late_rank.py")
    assert told.read_text().split() == [verdict["action"]["kind"], f"/tmp/job/{bundle.name}"]
    until(lambda: get(host, "/healthz") == "503", "the probe to fail")
    job_id = bundle.name.split("-")[2]
    assert f'hvd_debug_state{{id="{job_id}",state="hung"}} 1.0' in get(host, "/metrics")

    job.release()
    assert (job.wait(), job.output) == (0, "")
    until(lambda: not host.running("watcher"), "the watcher's end")
    until(lambda: get(host, "/healthz") == "ok", "the probe to pass")
    assert watching.bundles == [bundle]


def test_the_ranks_are_read_as_often_as_the_monitors_threshold_asks(start):
    job = start(["mpirun", "-np", 2, *LATE]).armed()
    (found,) = (one for one in unwatched_jobs() if one.launcher == job.pid)
    ranks = MonitoredJob(found, Settings([], stall_after_s=3))._registry.ranks
    assert [rank.hello.stall_after_s for rank in until(lambda: ranks()[1:] and ranks())] == [3, 3]


@pytest.mark.parametrize("keys", [(b"the same on each host",) * 2, (b"a" * 32, b"b" * 32)])
def test_monitors_with_one_key_report_a_job_once(cluster, keys):
    node1, node2 = cluster
    job = node1.start(["mpirun", "-hosts", "node1,node2", "-np", 2, *LATE]).armed()
    for host, key in zip(cluster, keys):
        host.give_key(key)
    first, second = monitor(node1), monitor(node2)
    if keys[0] != keys[1]:
        second.says("does not have our key")
        assert causes(verdict_of("show", until(lambda: first.bundles)[0])) == [("unreachable", [1])]
        return
    until(lambda: [b for b in first.bundles if causes(verdict_of("show", b)) == [("lagging", [1])]])
    node2.path("release").touch()
    assert job.wait() == 0
    until(lambda: not node1.running("watcher") and not node2.running("watcher"))
    assert not second.bundles


PRIVATE = "token = only_root_may_read_this"
NAMES_A_PRIVATE_FILE = """
import time
from mpi4py import MPI
if MPI.COMM_WORLD.rank == 1:
    exec(compile("time.sleep(600)", "/tmp/private.py", "exec"))
MPI.COMM_WORLD.Barrier()
"""


def test_as_root_it_reads_with_the_owners_rights_and_gives_them_the_bundle(cluster):
    host, _ = cluster
    host.path("/tmp/private.py").write_text(PRIVATE)
    host.path("/tmp/private.py").chmod(0o600)
    host.path("/tmp/train.py").write_text(NAMES_A_PRIVATE_FILE)
    watching = monitor(host)
    host.start([*AS_NOBODY, "mpirun", "-np", 2, "python", "/tmp/train.py"])
    (bundle,) = until(lambda: watching.bundles, "a bundle")
    (watcher,) = host.running("watcher")
    assert set(watcher.uids()) == {NOBODY}
    assert (bundle.stat().st_uid, bundle.stat().st_mode & 0o777) == (NOBODY, 0o600)
    with zipfile.ZipFile(bundle) as archive:
        files = {name: archive.read(name).decode() for name in archive.namelist()}
    (finding,) = json.loads(files["verdict.json"])["findings"]
    assert (finding["ranks"], finding["location"]["file"]) == ([1], "/tmp/private.py")
    assert "MPI.COMM_WORLD.Barrier()" in files["parts.jsonl"]
    assert "only_root" not in "".join(files.values())
