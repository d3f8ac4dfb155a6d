"""Fills NCCL's Flight Recorder in a CUDA wheel of PyTorch, with no GPU, and dumps it.

The wheels keep their local symbols, so the recorder's own methods can be called.
"""

import ctypes
import re
import subprocess
import time
from ctypes import c_bool, c_size_t, c_void_p
from pathlib import Path

import torch

c10d = torch._C._distributed_c10d
has_registry = hasattr(c10d, "ProcessGroupNCCL2") and torch.__version__ >= "2.15"
library = Path(torch.__file__).parent / "lib" / f"libtorch_{'cpu' if has_registry else 'cuda'}.so"
maps = Path("/proc/self/maps").read_text().splitlines()
base = next(int(row.split("-")[0], 16) for row in maps if str(library) in row)
symbols = subprocess.check_output(f"nm -p '{library}' | grep FlightRecorder", shell=True, text=True)


def address(pattern):
    (found,) = re.findall(rf"^(\w+) . {pattern}$", symbols, re.MULTILINE)
    return c_void_p(base + int(found, 16))


def dump():
    return c10d._dump_fr_trace(backend="nccl") if has_registry else c10d._dump_nccl_trace()


abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}"
source = Path(__file__).with_suffix(".cc")
subprocess.run(["g++", "-std=c++17", abi, "-shared", "-fPIC", "-o", "calls.so", source], check=True)
calls = ctypes.CDLL("./calls.so")
calls.recorder_of.restype = c_void_p

dump()  # makes the recorder
if has_registry:
    recorder = c_void_p(calls.recorder_of(address(r"_ZN4c10d17getFlightRecorder\w+"), b"nccl"))
else:
    recorder = c_void_p.from_address(address(r"_ZZN4c10d14Flight\w+3getEvE8instance").value)
METHOD = r"_ZN4c10d14FlightRecorder(?:I\w+EventEE)?"


def enqueue(collective, p2p, name, tensor=None, is_p2p=False):
    numbers, handle = map(c_size_t, (collective, p2p)), tensor is not None and tensor._cdata
    record, text = address(METHOD + r"6recordEm\w+"), f"nccl:{name}".encode()
    return calls.enqueue(record, recorder, *numbers, text, c_void_p(handle), c_bool(is_p2p))


def complete(entry):
    calls.complete(address(METHOD + "9retire_idESt8optionalImEb"), recorder, c_size_t(entry))


def batch(p2p):
    enqueue(60, p2p, "send 1->2", torch.ones(4), True)
    enqueue(60, p2p, "recv 1<-0", torch.ones(4), True)
    return enqueue(60, p2p, "coalesced", None, True)


calls.note_members(address(METHOD + r"15record_pg_ranks\w+"), recorder)
for number in range(1, 61):
    complete(enqueue(number, 0, "all_reduce", torch.ones(2, 3, dtype=torch.half)))
complete(batch(1))
batch(2)
enqueue(61, 2, "_all_gather_base", torch.ones(8))
Path("dump.pickle").write_bytes(dump())
Path("armed").touch()
time.sleep(1000)
