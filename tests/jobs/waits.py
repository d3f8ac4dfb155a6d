"""Waits that can be followed. `python waits.py CASE` runs one alone, and `mpirun` on rank 1.

The line on which the chain leaves the user's code, or ends, is marked.
"""

import asyncio
import concurrent.futures
import fcntl
import http.server
import logging
import multiprocessing
import os
import pathlib
import queue
import socket
import subprocess
import sys
import threading
import time


def arm():
    pathlib.Path("armed").touch()


def start(work, name, *arguments, daemon=True):
    threading.Thread(target=work, name=name, args=arguments, daemon=daemon).start()


def bystander(other):
    """Has a lock and a queue too, but not those that are waited for."""
    lock = threading.Lock()
    with lock:
        threading.Event().wait()
        other.put(1)


def lock():
    class Cache:
        mutex = threading.Lock()

        def fill(self):
            with self.mutex:
                has_it.set()
                os.read(os.pipe()[0], 1)  # CULPRIT

    cache, has_it = Cache(), threading.Event()
    start(cache.fill, "holder")
    has_it.wait()
    arm()
    cache.mutex.acquire()


def log():
    class Shipper(logging.Handler):
        def emit(self, record):
            has_it.set()
            ours.sendall(b"x" * 10_000_000)  # CULPRIT

    (ours, _collector), has_it = socket.socketpair(), threading.Event()
    logging.root.addHandler(Shipper())
    start(logging.warning, "holder", "statistics")
    has_it.wait()
    arm()
    logging.warning("step")


def lock_order():
    def save():
        with second:
            both.wait()
            with first:  # CULPRIT
                pass

    first, second, both = threading.Lock(), threading.RLock(), threading.Barrier(2)
    start(save, "holder")
    with first:
        both.wait()
        arm()
        with second:
            pass


def module():
    pathlib.Path("slow.py").write_text("import time\nopen('begun', 'w')\ntime.sleep(1e6)\n")
    sys.path.insert(0, os.getcwd())
    start(__import__, "holder", "slow")
    while not os.path.exists("begun"):
        time.sleep(0.01)
    arm()
    __import__("slow")


def future():
    def upload():
        command = ["sh", "-c", "sleep 1000000; :", "--password", os.environ["PASSED"]]
        subprocess.run(command, capture_output=True)  # CULPRIT

    pool, never = concurrent.futures.ThreadPoolExecutor(2, "holder"), threading.Event()
    pool.submit(never.wait)
    arm()
    pool.submit(upload).result()


def producer():
    def produce(out):
        out.put(pathlib.Path("fifo").read_text())  # CULPRIT

    os.mkfifo("fifo")
    batches = queue.Queue()
    start(produce, "holder", batches)
    arm()
    batches.get()


def task():
    async def call(limit):
        await limit.acquire()  # CULPRIT

    async def calls():
        limit = asyncio.Semaphore(1)
        await asyncio.gather(asyncio.sleep(1e6), call(limit), call(limit))

    arm()
    asyncio.run(calls())


def die(_=None):
    os.kill(os.getpid(), 9)


def pool():
    workers = multiprocessing.get_context("fork").Pool(2)
    arm()
    workers.apply(die)  # CULPRIT


def dead_child():
    results = multiprocessing.get_context("fork").Queue()
    multiprocessing.get_context("fork").Process(target=die).start()
    arm()
    results.get()  # CULPRIT


def serve():
    class Engine(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            paused.wait()

    paused = threading.Event()
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Engine)
    start(server.serve_forever, "server")
    print(server.server_port, flush=True)
    arm()
    threading.Event().wait()


def server():
    os.mkdir("server")
    command = [sys.executable, os.path.abspath(__file__), "serve"]
    port = int(subprocess.Popen(command, stdout=subprocess.PIPE, cwd="server").stdout.readline())
    connection = socket.create_connection(("127.0.0.1", port))
    connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
    arm()
    connection.recv(1)  # CULPRIT


def file_lock():
    """The process that took the lock has ended. The one that inherited it has not."""
    subprocess.run("exec 9>data.lock; flock 9; sleep 1000000 &", shell=True)
    arm()
    fcntl.flock(os.open("data.lock", os.O_RDWR), fcntl.LOCK_EX)  # CULPRIT


def lock_file():
    folder = pathlib.Path("build")
    folder.mkdir(exist_ok=True)
    (folder / "lock").touch()
    arm()
    while (folder / "lock").exists():  # CULPRIT
        print("waiting for the lock", flush=True)  # CULPRIT
        time.sleep(0.2)  # CULPRIT


def missing_file():
    epoch = 3
    arm()
    while not os.path.exists(os.path.join("saved", f"epoch{epoch + 1}" + ".pt")):  # CULPRIT
        time.sleep(0.2)  # CULPRIT


def at_exit():
    def upload():
        queue.SimpleQueue().get()  # CULPRIT

    start(upload, "holder", daemon=False)
    arm()


def next_file():
    """Healthy: it always polls on the same line, each time for another file."""
    arm()
    for number in range(1_000_000):
        threading.Timer(0.3, pathlib.Path(f"part{number}").touch).start()
        while not os.path.exists(f"part{number}"):
            time.sleep(0.05)


def download():
    """Healthy: its child is nearly always asleep, but goes on."""
    arm()
    subprocess.run([sys.executable, "-c", "import time\nfor _ in range(10**6): time.sleep(0.1)"])


def locked_cycle(comm):
    """Rank 0 polls for the lock, and rank 2 blocks on it."""
    with open("cache.lock", "w") as file:
        if comm.rank == 1:
            fcntl.flock(file, fcntl.LOCK_EX)
        comm.Barrier()
        arm()
        while comm.rank == 0:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.1)
        fcntl.flock(file, fcntl.LOCK_EX)
        comm.Barrier()  # CULPRIT


if __name__ == "__main__":
    case = globals()[sys.argv[1]]
    if case not in (serve, next_file, download, locked_cycle):
        start(bystander, "bystander", queue.Queue())
    if "PMI_RANK" not in os.environ or case is serve:
        case()
    else:
        from mpi4py import MPI

        if case is locked_cycle:
            case(MPI.COMM_WORLD)
        elif case is lock_file or MPI.COMM_WORLD.rank == 1:
            case()
        MPI.COMM_WORLD.Barrier()
