"""What `run` costs a healthy job: `overhead [empty] [start-up] [steps] [host]`."""

import os
import signal
import statistics
import subprocess
import sys
import time

import psutil

from benchmarks.common import cpu_seconds, interleaved, launch, spread, started
from tests.harness import HOROVOD, HVD_DEBUG, on_path

RUN = [HVD_DEBUG, "run", "--"]
CORES = len(os.sched_getaffinity(0))
STARTS = 14
RANKS = 2
TURNS = 60
TURN_S = 0.4
WATCHED_S = 20


def empty(code):
    """The whole of a job that ends at once, from the command to its exit."""

    def seconds(prefix):
        command = [*prefix, "mpirun", "-np", str(RANKS), "python", "-c", code]
        start = time.perf_counter()
        subprocess.run(command, env=os.environ | on_path(HOROVOD), capture_output=True, check=True)
        return time.perf_counter() - start

    found = interleaved(STARTS, ours=lambda: seconds(RUN), plain=lambda: seconds([]))
    more = [ours - plain for ours, plain in zip(found["ours"], found["plain"])]
    print(f"{RANKS} ranks of `{code}`: {spread(more)} more than {spread(found['plain'])}")


def seconds_to_start(prefix, ranks):
    start = time.monotonic()
    with started([*prefix, *launch(ranks, "starts")]) as job:
        assert job.wait() == 0, job.output
        return float((job.folder / "result0").read_text()) - start


def start_up(ranks):
    found = interleaved(
        STARTS, ours=lambda: seconds_to_start(RUN, ranks), plain=lambda: seconds_to_start([], ranks)
    )
    more = [ours - plain for ours, plain in zip(found["ours"], found["plain"])]
    print(f"start-up to the end of hvd.init(), {ranks} ranks on {CORES} cores: {spread(more)} more")
    print(f"  without us {spread(found['plain'])}", flush=True)


def steps(framework):
    """Two runs of one job differ by 10% and more. So in one run, our processes stop and go on.

    What they miss while stopped they catch up on, so this errs against us.
    """
    with started([*RUN, *launch(RANKS, "steps", framework)]) as job:
        count = job.armed().folder / "steps"
        time.sleep(3)
        ours = [psutil.Process(job.pid), job.supervisor(), *job.sidecars()]
        before = sum(map(cpu_seconds, ours))
        time.sleep(WATCHED_S)
        share = (sum(map(cpu_seconds, ours)) - before) / WATCHED_S

        def steps_per_s(number):
            for process in ours:
                process.send_signal(number)
            done, start = count.stat().st_size, time.perf_counter()
            time.sleep(TURN_S)
            return (count.stat().st_size - done) / (time.perf_counter() - start)

        found = interleaved(
            TURNS, on=lambda: steps_per_s(signal.SIGCONT), off=lambda: steps_per_s(signal.SIGSTOP)
        )
    usual = statistics.mean(found["off"])
    lost = [(off - on) / usual for on, off in zip(found["on"], found["off"])]
    error = 2 * statistics.stdev(lost) / len(lost) ** 0.5
    print(f"{framework} step of {1000 / usual:.0f} ms, 120 tensors:")
    print(f"  {statistics.mean(lost):+.1%} ± {error:.1%} (two standard errors)")
    print(f"  our {len(ours)} processes together take {share:.2%} of a core", flush=True)


def host(ranks=8):
    """Our memory and CPU time beside a job that fills the machine."""
    with started([*RUN, *launch(ranks, "steps", "torch")]) as job:
        job.armed()
        time.sleep(WATCHED_S)
        wrapper = psutil.Process(job.pid)
        ours = [
            wrapper,
            *(p for p in wrapper.children() if "mpirun" not in p.name()),
            *job.sidecars(),
        ]
        theirs = [process for process in job.processes() if "PMI_RANK" in process.environ()]
        before = [sum(map(cpu_seconds, group)) for group in (ours, theirs)]
        time.sleep(3 * WATCHED_S)
        used = [sum(map(cpu_seconds, group)) - at for group, at in zip((ours, theirs), before)]
        sizes = [round(process.memory_full_info().pss / 1e6) for process in ours]
    print(f"beside {ranks} ranks: {sum(sizes)} MB of proportional set size {sizes}")
    print(f"  {used[0] / (3 * WATCHED_S):.2%} of a core, {used[0] / used[1]:.2%} of the job's CPU")


if __name__ == "__main__":
    chosen = sys.argv[1:] or ["empty", "start-up", "steps", "host"]
    for code in ("pass", "from mpi4py import MPI") if "empty" in chosen else ():
        empty(code)
    for ranks in (max(CORES // 2, 1), CORES) if "start-up" in chosen else ():
        start_up(ranks)
    for framework in ("torch", "tensorflow") if "steps" in chosen else ():
        steps(framework)
    if "host" in chosen:
        host()
