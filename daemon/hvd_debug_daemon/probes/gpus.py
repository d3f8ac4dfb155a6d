"""The GPUs that a process uses and their errors, through NVIDIA's NVML."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from hvd_debug_proto.surroundings_pb2 import Gpu, Usage

from . import memory, xids
from .errors import Unreadable

_log = logging.getLogger(__name__)

_DRIVER = re.compile(r"^/dev/nvidia|/libcuda\.so")
_DEVICE_FILE = re.compile(r"/dev/nvidia(\d+)")
# Other errors come from the driver's age, our permissions or the model, and say nothing of health.
_FAULTS = ("GPU_IS_LOST", "RESET_REQUIRED", "IRQ_ISSUE", "INSUFFICIENT_POWER", "UNKNOWN")
_MAX_EVENTS = 256  # at one read
# The bits of nvmlClocksThrottleReasons. The hardware also sets 0x8 with 0x40 and 0x80.
_THROTTLES = {"power cap": 0x4, "hardware slowdown": 0x8 | 0x80, "heat": 0x20 | 0x40}


class XidListener:
    """Tells the errors that come during the job from older ones.

    NVML delivers only the Xid events that come after it is asked, and counts memory errors from
    the time when the driver was loaded.
    """

    def __init__(self) -> None:
        self._has_tried = False
        self._sets: dict[int, Any] = {}  # by the device's index
        self._seen: dict[int, dict[xids.Xid, None]] = {}
        self.first_memory_errors: dict[int, int] = {}

    def is_due(self, mapped_files: Collection[str]) -> bool:
        """Whether to start, which is once, when the process has loaded the driver."""
        return not self._has_tried and any(map(_DRIVER.search, mapped_files))

    def start(self) -> None:
        """NVML stays open from now on."""
        self._has_tried = True
        import pynvml

        try:
            pynvml.nvmlInit()
            for device in (one for one in _devices(pynvml) if one.handle is not None):
                if (errors := device.memory_errors()) is not None:
                    self.first_memory_errors[device.gpu.index] = errors
                with suppress(pynvml.NVMLError):  # not every model gives them
                    events, kind = pynvml.nvmlEventSetCreate(), pynvml.nvmlEventTypeXidCriticalError
                    pynvml.nvmlDeviceRegisterEvents(device.handle, kind, events)
                    self._sets[device.gpu.index] = events
        except pynvml.NVMLError as error:
            _log.info("NVML gives no Xid events: %s", error)

    def events(self, nvml: Any, index: int) -> list[xids.Xid]:
        seen = self._seen.setdefault(index, {})
        with suppress(nvml.NVMLError):  # a time-out says that there are no more
            for _ in range(_MAX_EVENTS if index in self._sets else 0):
                seen[xids.Xid(nvml.nvmlEventSetWait_v2(self._sets[index], 0).eventData)] = None
        return list(seen)


def read(pid: int, mapped_files: Collection[str], listener: XidListener | None = None) -> list[Gpu]:
    if not any(map(_DRIVER.search, mapped_files)):
        return []
    # A CUDA context may be newer than the caller's list of files.
    files = [path for path in {*mapped_files, *memory.mapped_files(pid)} if _DRIVER.match(path)]
    if not any(path.startswith("/dev/") for path in files):
        return []
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            used, logged = _used_by(pid, files, _devices(pynvml)), xids.from_kernel_log(pid)
            return [device.describe(logged, listener or XidListener()) for device in used]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise Unreadable(f"NVML lists no GPUs ({error})", "Try `nvidia-smi` there.") from None


def _devices(nvml: Any) -> list[_Device]:
    return [_Device(nvml, index) for index in range(nvml.nvmlDeviceGetCount())]


def _used_by(pid: int, files: list[str], devices: list[_Device]) -> list[_Device]:
    """In a container NVML lists the host's pids, so the mapped device files must tell instead."""
    if listed := [device for device in devices if device.lists(pid)]:
        return listed
    minors = {int(found[1]) for path in files if (found := _DEVICE_FILE.fullmatch(path))}
    # A GPU that has failed cannot give its number, so it is among the rest.
    possible = [device for device in devices if device.ask("GetMinorNumber") in minors] or devices
    for device in possible:
        device.gpu.inferred = len(possible) > 1
    return possible


class _Device:
    def __init__(self, nvml: Any, index: int) -> None:
        self._nvml, self.gpu = nvml, Gpu(index=index)
        self.handle = self._call("GetHandleByIndex", index)

    def lists(self, pid: int) -> bool:
        # The name without a version raises an error of another class on an old driver.
        users = self.ask("GetComputeRunningProcesses_v3") or []
        ours = [user for user in users if user.pid == pid]
        self.gpu.rank_bytes = sum(user.usedGpuMemory or 0 for user in ours)
        return bool(ours)

    def memory_errors(self) -> int | None:
        nvml = self._nvml
        uncorrected = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
        count: int | None = self.ask("GetTotalEccErrors", *uncorrected)
        return count

    def describe(self, logged: dict[xids.Slot, list[xids.Xid]], listener: XidListener) -> Gpu:
        nvml, gpu = self._nvml, self.gpu
        gpu.name = self.ask("GetName") or ""
        if not gpu.inferred:  # the diagnosis takes these as the rank's own
            gpu.uuid = self.ask("GetUUID") or ""
            if rates := self.ask("GetUtilizationRates"):
                gpu.busy_percent = rates.gpu
            gpu.clock_mhz = self.ask("GetClockInfo", nvml.NVML_CLOCK_SM) or 0
            gpu.max_clock_mhz = self.ask("GetMaxClockInfo", nvml.NVML_CLOCK_SM) or 0
            reasons = self.ask("GetCurrentClocksThrottleReasons") or 0
            gpu.throttled.extend(name for name, bits in _THROTTLES.items() if reasons & bits)
        if usage := self.ask("GetMemoryInfo"):
            gpu.memory.CopyFrom(Usage(used_bytes=usage.used, limit_bytes=usage.total))
        count = self.memory_errors() or 0
        old = listener.first_memory_errors.get(gpu.index, count)
        if count > old:
            gpu.errors.append(f"{count - old} uncorrected memory errors")
        elif count:
            gpu.notices.append(f"{count} uncorrected memory errors, perhaps from before the job")
        events = listener.events(nvml, gpu.index)
        if pci := self.ask("GetPciInfo"):
            events += logged.get((pci.domain, pci.bus, pci.device), [])
        faults = {event.number for event in events if event.is_fault}
        gpu.errors.extend(xids.describe(one for one in events if one.number in faults))
        gpu.notices.extend(xids.describe(one for one in events if one.number not in faults))
        return gpu

    def ask(self, query: str, *arguments: object) -> Any:
        """Calls NVML's function of that name, less the "nvmlDevice" that it starts with."""
        return None if self.handle is None else self._call(query, self.handle, *arguments)

    def _call(self, query: str, *arguments: object) -> Any:
        """Returns None if the query fails, and notes a failure that the GPU is to blame for."""
        try:
            return getattr(self._nvml, f"nvmlDevice{query}")(*arguments)
        except self._nvml.NVMLError as error:
            _log.debug("%s of GPU %d: %s", query, self.gpu.index, error)
            is_fault = error.value in (getattr(self._nvml, f"NVML_ERROR_{n}") for n in _FAULTS)
            if is_fault and str(error) not in self.gpu.errors:
                self.gpu.errors.append(str(error))
            return None
