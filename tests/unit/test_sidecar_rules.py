"""Small pure parts of the sidecar."""

import pytest

from hvd_debug_daemon.probes.errors import explain_denial
from hvd_debug_daemon.probes.python_code import RawFrame
from hvd_debug_daemon.probes.source import own_flags
from hvd_debug_daemon.sidecar import threshold
from tests.builders import SITE


@pytest.mark.parametrize(
    ("variables", "seconds"),
    [
        ({}, 60),
        ({"HOROVOD_STALL_CHECK_TIME_SECONDS": "300"}, 300),
        ({"HOROVOD_STALL_CHECK_TIME_SECONDS": "soon"}, 60),
        ({"HOROVOD_CONTROLLER": "gloo"}, 20),
        ({"HOROVOD_CONTROLLER": "gloo", "HOROVOD_GLOO_TIMEOUT_SECONDS": "600"}, 60),
        ({"HOROVOD_CONTROLLER": "gloo", "HVD_DEBUG_STALL_AFTER": "45"}, 45),
    ],
)
def test_the_threshold_stays_below_a_time_out_unless_the_user_chose_it(variables, seconds):
    assert threshold.of(variables) == seconds


@pytest.mark.parametrize(
    ("files", "own"),
    [
        (["train.py", f"{SITE}/torch/nn.py", "/usr/lib/python3.9/queue.py"], [True, False, False]),
        (["<frozen runpy>", "/job/lib/data.py", "<string>"], [False, True, False]),
        (["/env/bin/dp", f"{SITE}/deepmd/run.py", f"{SITE}/tensorflow/s.py"], [False, True, False]),
        (["/usr/lib/python3.9/threading.py", f"{SITE}/torch/pin.py"], [False, False]),
    ],
)
def test_the_users_own_code(files, own):
    assert own_flags([RawFrame(file, 1, "f") for file in files]) == own


@pytest.mark.parametrize(
    ("situation", "words"),
    [
        ({"root": False, "others": True, "scope": 1}, "another user"),
        ({"root": False, "others": False, "scope": 1}, "ptrace_scope is 1 Use sudo, or start"),
        ({"root": True, "others": True, "scope": 1}, "SYS_PTRACE"),
        ({"root": True, "others": False, "scope": 3}, "reboot"),
    ],
)
def test_a_denial_names_its_cause_and_remedy(situation, words):
    denial = explain_denial(**situation)
    assert words in f"{denial.why} {denial.remedy}"
