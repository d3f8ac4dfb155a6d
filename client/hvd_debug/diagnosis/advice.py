"""What to try next: one table for live jobs and for logs, chosen by the job's libraries."""

from __future__ import annotations

import re
from collections.abc import Iterable

from hvd_debug_proto.flight import LIBRARY as TORCH

from .evidence import Evidence
from .graph import Wait

ANY = ""

# A row is a sentence, or a sentence for each library. The first library that the job uses is
# taken, or else ANY; without either, the row is left out. A key of two words needs both.
ADVICE: dict[str, str | dict[str, str]] = {
    # A rank that is stopped or late
    "debugger": "Continue or detach {cause} on {hosts}.",
    "frozen": "Thaw the cgroup of pid {pid} on {hosts}, or unpause its container.",
    "stopped": "Resume it with `kill -CONT {pid}` on {hosts}, then find out what stopped it.",
    "slow": {
        "horovod": "It is slow, not stuck. Share this work among all ranks, or raise --stall-after "
        "and HOROVOD_STALL_CHECK_TIME_SECONDS.",
        TORCH: "It is slow, not stuck. Share this work among all ranks, or raise --stall-after "
        "and the timeout of init_process_group().",
        ANY: "It is slow, not stuck. Share this work among all ranks, or raise --stall-after.",
    },
    "counter": "If that line counts work done, share the work or raise --stall-after. "
    "If it counts retries, check what keeps failing.",
    "prompt": "It waits for a person. Answer the prompt, or take out the breakpoint() or input().",
    "moving_data": "It is moving data, not stuck. Share or speed up this I/O, or raise "
    "--stall-after and the job's time-outs.",
    "busy_child": "Its child is working. Do that work, such as compiling, before the job starts, "
    "or raise --stall-after and the job's time-outs.",
    "server": "If it is a server, check whether a request is stuck in it. If the port only serves "
    "metrics, check what this line waits for.",
    "endless_loop": "Look for an endless loop on this line, or for input that makes it very slow.",
    "file_lock": "Find who holds the lock on {target}: run `lslocks` on {hosts}.",
    "file_read": "Check that {target} can be read on {hosts}.",
    "file_write": "Check that {target} can be written on {hosts}.",
    "kernel": "Look for a hung file system or driver in `dmesg` on {hosts}.",
    "pipe": "Check the process at the other end of that pipe or socket.",
    "peer": "Check {target} from {hosts}, and give the call a time-out.",
    "sleep": "It sleeps on this line. Check what it waits for, and why only this rank does.",
    "lock": "It waits for a lock, queue or event. Check the thread that should release it.",
    "child": "It waits for a child process. Check why that child does not end.",
    "forked_worker": "A forked worker can inherit a held lock: give the DataLoader "
    'multiprocessing_context="spawn", or try num_workers=0.',
    "late": "Check why this rank is on this line while the others have gone on.",
    "debug_information": "Build the program with -g to see the source line in place of an address.",
    "native_stack": "Its native stack would show whether it works or waits. While the job hangs, "
    "run `hvd-debug snapshot`, or `eu-stack -p {pid}` on {hosts}.",
    "unfinished_work": "Check whether what it waits for here depends on its unfinished work.",
    "at_exit": "Python exits only when all threads but daemons have ended. Stop this one when the "
    "work is done, or start it with daemon=True.",
    "start_first": "Call {operation} on every rank before anything that can block.",
    # Ranks that wait for each other
    "send_first": {
        "mpi": "Let one side send first, or use Sendrecv or non-blocking calls. "
        "Check that peers and tags agree.",
        ANY: "Let one side send first, or use non-blocking calls. Check that peers and tags agree.",
    },
    "group_order": "Call the operations of overlapping groups in the same order on every rank.",
    "same_groups": "Every rank must call new_group() for every group, also for those that it is "
    "not in, with the same ranks and in the same order.",
    "same_arguments": "Give the operation the same shape, type, device and root on every rank. "
    "Check the last, short batch.",
    "same_splits": "Check that what each rank sends to another is what that one expects from it.",
    "same_device": "Put the tensor on the same kind of device on every rank. Does each see a GPU?",
    "unnamed_tensors": {
        "horovod": "Unnamed tensors are matched by a counter, and one rank has made more calls "
        "than the rest. Pass an explicit name=, and look for a call that only it makes."
    },
    "same_names": {
        "horovod": "Pass a name= that is the same on every rank.",
        ANY: "Make this line call the same operation on every rank.",
    },
    "same_path": "Every rank must make the same collective calls in the same order. Look for one "
    "under a condition such as `if rank == 0`, or for a step that some ranks skip.",
    "uneven_steps": {
        "horovod": "If the ranks have unequal numbers of steps, even out the shards or use "
        "hvd.join().",
        TORCH: "If the ranks have unequal numbers of steps, even out the shards or use DDP's "
        "join() context.",
        ANY: "If the ranks have unequal numbers of steps, even out their shares of the data.",
    },
    # The causes that explain/causes.py tells apart
    "agree": {
        "horovod": "Have all ranks decide together: test the hvd.allreduce() of that condition.",
        TORCH: "Have all ranks decide together: put that condition in a tensor, all_reduce() it "
        "with ReduceOp.MAX, and test the result.",
        "mpi": "Have all ranks decide together: test `comm.allreduce(condition, op=MPI.LOR)`.",
        ANY: "Have all ranks decide together, as with an allreduce of that condition.",
    },
    "same_start": "Have every rank start this loop at the same point. Broadcast that from the rank "
    "that has read the checkpoint.",
    "agree_on_errors": "Let the error end the job, or have all ranks agree after each step on "
    "whether any has failed.",
    "out_of_condition": "Move the call out of that condition, so that every rank makes it.",
    "backward_everywhere": "The backward pass averages the gradients, so after each forward pass "
    "every rank must make it, or none.",
    "ddp_forward": "To run the model on some ranks only, call `model.module`, under no_grad().",
    "unused_parameters": "Use every parameter on every rank, or give DistributedDataParallel "
    "find_unused_parameters=True.",
    "wrap_optimizer": {
        "horovod": "Wrap the optimizer in hvd.DistributedOptimizer on every rank. Load a saved "
        "model with hvd.load_model(), which does so."
    },
    "same_optimizer": "Give every rank an optimizer with the same parameters and state before "
    "broadcast_optimizer_state(), as by loading the checkpoint on all of them.",
    "same_group": "Give the grouped call as many tensors on every rank. Pad the list with zeros.",
    "join_everywhere": {
        "horovod": "Call hvd.join() on every rank after its last batch, also on the one that "
        "has the most."
    },
    "async_save": "Give async_save a group of its own: "
    '`process_group=dist.new_group(backend="gloo")`.',
    "two_threads": "Give each thread a group or communicator of its own, or make all the calls on "
    "one thread.",
    "finalizer": "Make no collective call in `__del__`. Free the object in a close() that every "
    "rank calls at the same point.",
    "error_in_handler": "Fix this error. Make no collective call in an `except` or `finally` block "
    "that only some ranks may reach.",
    "error_first": "Look at this error first: the rank has not left the block that handles it.",
    "memory_grew": "It most likely ran out of memory: `dmesg` on {hosts} would show that. Look for "
    "what each step keeps, such as a list of losses or a cache.",
    "record_mpi": "Stacks show no peer, tag or communicator, so any of these calls may be wrong. "
    "Start the job with `hvd-debug run --record-mpi` to settle it.",
    # The network
    "no_groups": {
        **dict.fromkeys(
            ("mpi4py", TORCH, "horovod"),
            "Stacks do not show groups or arguments, so the calls may differ in those. "
            "Start the job with `hvd-debug run` to see them.",
        ),
        ANY: "Stacks do not show groups or arguments. Check that the ranks' calls agree in those.",
    },
    "interface": "Check the network between the hosts. Name the interface that joins them, and "
    "not docker0 or lo{interface_settings}.",
    "firewall": "Check that no firewall stands between the hosts.",
    "nccl_debug": {
        "nccl": "Run with NCCL_DEBUG=INFO and read the first WARN line. Try NCCL_P2P_DISABLE=1."
    },
    "nccl_system": {"nccl": "In a container, give NCCL a larger /dev/shm (--shm-size)."},
    "fabric": "Check the ports, cables and error counters of the hosts on both ends, and whether "
    "the peer's host or process went down at that time.",
    # A rank that failed
    "own_error": "Fix this error. The other ranks' errors and time-outs follow from it.",
    "still_exiting": {
        "mpi4py": "The rank is still exiting, which can wait for the others for ever. "
        "`python -m mpi4py` makes an exception end an MPI job.",
        ANY: "The rank is still exiting, which can wait for the others for ever.",
    },
    "gpu_memory": "Lower the batch size, and check that no two ranks share a GPU.",
    "host_memory": "Ask for more memory, or use less: fewer data workers, or a smaller cache.",
    "gpu_fault": "Check that GPU with `nvidia-smi -q` and the Xid lines of `dmesg` on {hosts}. "
    "If the fault comes again, take the host out of service.",
    "own_status": "The program chose this status, and left no rank waiting. Look at its output.",
    "left_early": "A rank may leave only when all do. Have them agree on it, as with an allreduce.",
    "unseen_error": {
        "mpi4py": "An uncaught error looks the same from outside, so first look for a traceback in "
        "its output. `python -m mpi4py` makes such an error end the job."
    },
    "crash_at_exit": "The rank crashed while it was exiting, so look at a library's clean-up: "
    "load the core file in gdb. If the others still had work to do, it also left too early.",
    "sigkill": "SIGKILL most often comes from the out-of-memory killer or the scheduler. "
    "Look at `dmesg` on {hosts}, and at the job's limits.",
    "native_crash": "Run with PYTHONFAULTHANDLER=1 to see the line on which it crashed.",
    "native_crash_here": "Native code crashed below this line. Check that its libraries were "
    "built for each other, or load the core file in gdb.",
    "lost_host": "Look for a preemption, a reboot or an out-of-memory kill on that host.",
    "earlier_error": "Look for an earlier error, and for a rank that printed none: it may have "
    "been killed, or have finished early with fewer steps.",
    # Only the job's output is known
    "last_output": "Read the last output of {ranks}: look for an error or a blocked read.",
    "silent_rank": "Look for a rank that reports no time-out, and read its last output.",
    "extra_call": "Check that every rank calls {operation}.",
    "rank_0_works": {
        "horovod": "If rank 0 alone evaluates or saves, share that work or raise "
        "HOROVOD_STALL_CHECK_TIME_SECONDS.",
        ANY: "If rank 0 alone evaluates or saves, share that work or raise the time-out.",
    },
    "all_started": "Check that every rank was started, and read the output of any that stopped.",
    "rendezvous": {
        "horovod": "If ranks are only slow to reach hvd.init(), raise horovodrun's "
        "--gloo-timeout-seconds or --start-timeout.",
        TORCH: "Check that all ranks have the same MASTER_ADDR, MASTER_PORT and WORLD_SIZE, "
        "and make the same new_group() calls.",
    },
    "stale_store": {
        TORCH: "Ranks of another run, or restarted ones, use the same store. End what is left of "
        "earlier runs, use a fresh MASTER_PORT, and call init_process_group() once."
    },
    "raise_timeout": {
        "horovod": "If a rank is only slow, raise horovodrun's --gloo-timeout-seconds.",
        TORCH: "If a rank is only slow, raise the timeout of init_process_group().",
        ANY: "If a rank is only slow, raise the time-out.",
    },
    "flight_recorder": {
        f"{TORCH} nccl": "Set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1, "
        "and give the files that PyTorch then writes to `hvd-debug logs`."
    },
    "serving": "The engine waits for its workers. Unless they are still compiling or loading, "
    "look for a worker's error, or take their stacks.",
    "all_stacks": "Take the stack of every rank. If all are in this call, check the network, and "
    "that they pass it the same group and arguments.",
    "tag_ranks": {
        "openmpi": "Tag the output with ranks: `mpirun --tag-output`.",
        "mpich": "Tag the output with ranks: `mpiexec -l`.",
        TORCH: "Tag the output with ranks: `torchrun --tee 3` or `srun --label`.",
        ANY: "Have the launcher tag the output with ranks, as `srun --label` does.",
    },
    "look_live": "Start the job with `hvd-debug run`, or call `hvd-debug snapshot` while it hangs, "
    "to see each rank's line.",
}
_INTERFACE_SETTINGS = {
    "horovod": "horovodrun --network-interface",
    "nccl": "NCCL_SOCKET_IFNAME",
    "gloo": "GLOO_SOCKET_IFNAME",
    "openmpi": "--mca btl_tcp_if_include",
    "mpich": "FI_TCP_IFACE",
}


def advise(evidence: Evidence | None, *topics: str, **values: object) -> list[str]:
    """The sentences of these rows that fit the job, with `values` filled in."""
    libraries = evidence.libraries if evidence else set()
    settings = ", ".join(text for name, text in _INTERFACE_SETTINGS.items() if name in libraries)
    values["interface_settings"] = f": {settings}" if settings else ""
    sentences = []
    for topic in topics:
        row = ADVICE[topic]
        choices = {ANY: row} if isinstance(row, str) else row
        sentences += [text for key, text in choices.items() if libraries >= set(key.split())][:1]
    # A dump or a log may give neither the host nor the pid.
    values["pid"] = values.get("pid") or "PID"
    if not values.get("hosts"):
        sentences = [re.sub(r" (on|from) \{hosts\}", "", sentence) for sentence in sentences]
    return [sentence.format(**values) for sentence in sentences]


def to_see_groups(waits: list[Wait]) -> str:
    """The topic that says how to record what these waits' stacks do not show."""
    return "record_mpi" if any(wait.ledger.library == "mpi" for wait in waits) else "no_groups"


def are_messages(operations: Iterable[str]) -> bool:
    return any(word in name.lower() for name in operations for word in ("send", "recv", "probe"))
