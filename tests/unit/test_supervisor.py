"""What `run` does about a hang, a cancellation and a failure."""

import signal
from types import SimpleNamespace

import pytest

from hvd_debug import open_bundle
from hvd_debug.run import supervisor
from hvd_debug.run.launcher_state import LauncherState
from hvd_debug.run.output import Output
from hvd_debug.run.settings import Settings
from hvd_debug_proto.agent_pb2 import Notice, Status
from hvd_debug_proto.snapshot_pb2 import Job
from tests.unit.scripted_job import THRESHOLD_S, ScriptedJob

LAUNCHER = 4321


class Supervised(ScriptedJob):
    """Stands in for `LaunchedJob`."""

    threshold_s, has_ranks, lacks_key = THRESHOLD_S, True, False

    def __init__(self, out, **settings):
        super().__init__()
        self.description, self.output = Job(id="0badc0de"), Output([])
        self.launcher, self.notices, self._out = LauncherState(pid=LAUNCHER), [], out
        self.hosts = SimpleNamespace(
            peers=SimpleNamespace(finish=bool, is_following=False, endpoint=None),
            notify=self.notices.append,
            silent=list,
            hide_ranks_for_want_of_the_key=lambda: self.lacks_key,
        )
        self.refresh = self.expects_last_reports = self.tell_first_failure = list
        chosen = Settings(["train"], out=out, **settings)
        self.supervisor = supervisor.Supervisor(chosen, self, self.clock)

    @property
    def status(self):
        return Status(waiting_s=self.oldest_wait_s)

    def cancel(self):
        self.launcher.cancelled_by = signal.SIGTERM
        self.supervisor.step()

    def end(self, status):
        self.launcher.status, self.launcher.has_ended = status, True
        self.supervisor.finish()

    def run(self, seconds):
        for _ in range(seconds):
            self.clock.sleep(1)
            self.supervisor.step()

    def statuses(self):
        return [open_bundle(path).verdict.status for path in sorted(self._out.glob("*.zip"))]


@pytest.fixture
def aborted(monkeypatch):
    launchers = []
    monkeypatch.setattr(supervisor, "end_job", lambda launcher, _: launchers.append(launcher))
    return launchers


@pytest.mark.parametrize("abort", [False, True])
def test_a_hang_gives_one_bundle_and_ends_the_job_only_if_asked(tmp_path, aborted, abort):
    job = Supervised(tmp_path, abort=abort, abort_after_s=1)
    job.hang()
    job.run(60)
    job.end(-signal.SIGTERM)
    assert job.statuses() == ["hung"]
    assert (aborted, job.launcher.is_aborted) == ([LAUNCHER] * abort, abort)
    assert [notice.WhichOneof("body") for notice in job.notices][1:] == ["aborting"] * abort


def test_no_abort_while_the_evidence_is_in_doubt(tmp_path, aborted):
    job = Supervised(tmp_path, abort=True, abort_after_s=1)
    job.lacks_key = True
    job.hang()
    job.run(60)
    assert aborted == []
    job.lacks_key = False
    job.run(THRESHOLD_S)
    assert aborted == [LAUNCHER]


def test_a_cancelled_job_is_never_aborted_while_it_saves_its_checkpoint(tmp_path, aborted):
    job = Supervised(tmp_path, abort=True)
    job.cancel()
    job.hang()
    job.run(600)
    assert (aborted, job.statuses()) == ([], ["progressing"])


def test_cancelling_a_stall_below_the_threshold_leaves_its_verdict(tmp_path):
    job = Supervised(tmp_path)
    job.hang()
    job.run(7)
    job.cancel()
    job.end(-signal.SIGTERM)
    assert job.statuses() == ["hung"]


@pytest.mark.parametrize(("status", "bundles"), [(0, 0), (1, 1)])
def test_only_a_launcher_that_fails_leaves_a_bundle(tmp_path, status, bundles):
    job = Supervised(tmp_path)
    job.end(status)
    assert len(job.statuses()) == bundles


@pytest.mark.parametrize("abort", [False, True])
def test_a_follower_ends_its_ranks_only_if_it_may(tmp_path, aborted, abort):
    job = Supervised(tmp_path, abort=abort)
    job.supervisor.on_notice(Notice(aborting=True))
    job.end(0)
    assert (aborted, job.launcher.is_aborted) == ([LAUNCHER] * abort, abort)
