"""The GPUs that a process uses, through NVIDIA's NVML. Without a driver there are none."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from hvd_debug_proto.surroundings_pb2 import Gpu, Usage

from .errors import Unreadable

T = TypeVar("T")


def read(pid: int, mapped_files: Iterable[str]) -> list[Gpu]:
    if not any(path.startswith("/dev/nvidia") for path in mapped_files):
        return []  # it has no CUDA context, and NVML need not even be loaded
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise Unreadable(f"NVML does not start ({error})", "Try `nvidia-smi` there.") from None
    try:
        devices = [_device(pynvml, index, pid) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()
    found = [gpu for gpu, is_ours in devices if is_ours or gpu.errors]
    if not found:
        raise Unreadable(
            "NVML does not list the rank on any GPU, as happens in a container",
            "Run `nvidia-smi` on the host.",
        )
    return found


def _device(nvml: Any, index: int, pid: int) -> tuple[Gpu, bool]:
    """A device that has failed cannot say who uses it, and is reported for every rank."""
    gpu = Gpu(index=index)
    harmless = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_NO_PERMISSION)

    def ask(query: Callable[..., T], *arguments: object) -> T | None:
        try:
            return query(*arguments)
        except nvml.NVMLError as error:
            if error.value not in harmless and str(error) not in gpu.errors:
                gpu.errors.append(str(error))
            return None

    handle = ask(nvml.nvmlDeviceGetHandleByIndex, index)
    if handle is None:
        return gpu, False
    users = ask(nvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    ours = [user for user in users if user.pid == pid]
    if not ours:
        return gpu, False
    gpu.rank_bytes = ours[0].usedGpuMemory or 0
    gpu.name = ask(nvml.nvmlDeviceGetName, handle) or ""
    gpu.uuid = ask(nvml.nvmlDeviceGetUUID, handle) or ""
    if rates := ask(nvml.nvmlDeviceGetUtilizationRates, handle):
        gpu.busy_percent = rates.gpu
    if memory := ask(nvml.nvmlDeviceGetMemoryInfo, handle):
        gpu.memory.CopyFrom(Usage(used_bytes=memory.used, limit_bytes=memory.total))
    uncorrected = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
    if count := ask(nvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected):
        gpu.errors.append(f"{count} uncorrected memory errors")
    return gpu, True
