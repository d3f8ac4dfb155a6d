"""The supervisor's copy of an output that goes to a file."""

import os

from hvd_debug.run.output import Output
from hvd_debug_proto.snapshot_pb2 import Snapshot


def kept(output):
    output.wait_for_end(60)
    snapshot = Snapshot()
    output.add_to(snapshot)
    return snapshot.output_head


def test_the_jobs_lines_are_kept_and_our_own_verdict_is_not(capfd):
    with open("/proc/self/fd/2", "rb") as file:
        output = Output([file.fileno()])
        os.write(2, b"step 1\n")
        with output.skipping_our_own():
            os.write(2, b"HUNG for 60 s\n")
        os.write(2, b"step 2\n")
        assert kept(output) == "step 1\nstep 2\n"


def test_a_file_that_is_truncated_is_read_from_its_start(tmp_path):
    log = tmp_path / "log"
    log.write_text("an earlier job's long line\n")
    with open(log, "rb") as file:
        file.seek(0, os.SEEK_END)
        output = Output([file.fileno()])
        log.write_text("step 9\n")
        assert kept(output) == "step 9\n"
