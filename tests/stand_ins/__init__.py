"""Builds stand-ins for NVIDIA's libraries, so that the probes' own code runs without a GPU."""

import subprocess
from pathlib import Path

NAMES = {"nvml": "libnvidia-ml.so.1", "cuda": "libcuda.so.1"}


def build(name, folder, *flags):
    library, source = folder / NAMES[name], Path(__file__).with_name(f"{name}.c")
    subprocess.run(["gcc", "-shared", "-fPIC", *flags, "-o", library, source], check=True)
    return library
