"""What PyTorch's torchfrtrace and hvd-debug each say about the same two hangs, on Gloo.

Usage: python -m benchmarks.torchfrtrace [ENVIRONMENT WITH PYTORCH]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness import ROOT, TORCH_ENV, Job, free_port, on_path

# torchfrtrace reads dump files, which a Gloo job writes only if a thread of its own does it.
WITH_DUMPS = """
import os, pickle, runpy, sys, threading, time, torch

def dump():
    while not os.path.exists("dump"):
        time.sleep(0.1)
    trace = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())
    if "" in trace["pg_config"]:  # Gloo leaves the default group's name out, and it then fails
        trace["pg_config"]["0"] = {**trace["pg_config"].pop(""), "name": "0"}
    with open(f"dumps/rank_{os.environ['RANK']}", "wb") as file:
        pickle.dump(trace, file)
    open(f"dumped{os.environ['RANK']}", "w").close()

threading.Thread(target=dump, daemon=True).start()
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0])
"""


def compare(environment, case, folder):
    (folder / "dumps").mkdir()
    (folder / "with_dumps.py").write_text(WITH_DUMPS)
    launcher = ["torchrun", "--nproc-per-node=3", "--master-addr=127.0.0.1"]
    script = ["with_dumps.py", ROOT / "tests/gpu/faults.py", "gloo", case]
    job = Job([*launcher, f"--master-port={free_port()}", *script], folder, on_path(environment))
    try:
        verdict = job.hang()
        (folder / "dump").touch()
        for rank in range(3):
            job.armed(f"dumped{rank}")
    finally:
        job.end()
    print(f"== {case}: hvd-debug snapshot")
    for finding in verdict["findings"]:
        place = finding["location"] or {}
        print(f"{finding['kind']} ({finding['confidence']}): {finding['summary']}")
        print(f"line {place.get('line')}: {place.get('source')}")
    print(f"== {case}: torchfrtrace", flush=True)
    command = [environment / "bin" / "torchfrtrace", folder / "dumps", "--prefix", "rank_"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(*done.stdout.splitlines()[-25:], f"exit status {done.returncode}", sep="\n", flush=True)


if __name__ == "__main__":
    for case in ("laggard", "other_collective"):
        with tempfile.TemporaryDirectory() as name:
            compare(Path(sys.argv[1]) if sys.argv[1:] else TORCH_ENV, case, Path(name))
