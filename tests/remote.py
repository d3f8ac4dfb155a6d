"""Asks one of the test hosts about a job."""

import json

from tests.harness import HVD_DEBUG, JOBS, until


def late(rank, library="mpi4py"):
    return ["python", JOBS / "late_rank.py", library, rank]


def ask(host, *options, command="snapshot", **more):
    return host.run(HVD_DEBUG, command, *options, check=False, **more)


def hang(host, *options, command="snapshot"):
    def look():
        done = ask(host, *options, "--json", "--stall-after", 1, command=command)
        assert done.returncode in (0, 3), done.stderr
        return done.returncode == 3 and json.loads(done.stdout)

    return until(look, "a hang")


def unseen(verdict):
    return [(gap["ranks"], gap["why"]) for gap in verdict["unseen"] if gap["what"] == "report"]
