"""What NVML knows about the machine and a card. NVML is optional: a question that fails gets no answer."""

import contextlib
import ctypes
import math
import time
from collections.abc import Callable
from typing import Any

from kgauge.runtime.bounded import once
from kgauge.runtime.platform import Platform

# The nvmlClocksEventReasons that slow a busy card.
_THROTTLE_REASONS = {
    0x04: "the power limit",
    0x08: "a hardware slowdown",
    0x20: "temperature",
    0x40: "temperature",
    0x80: "the power brake",
}
_PROTECTED_PCIE = 1  # NVML_CC_SYSTEM_MULTIGPU_PROTECTED_PCIE; NVLink encryption alone is no confidential compute
_PROCESSES = "nvmlDeviceGetComputeRunningProcesses"
_THROTTLE_MAX_AGE_S, _PROCESSES_MAX_AGE_S = 0.02, 1.0


@once
def _nvml() -> Any:
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()  # if it fails, so does every later call
    return pynvml


def _ask(question: Callable[[Any], Any]) -> Any:
    try:
        return question(_nvml())
    except Exception:  # NVML's own errors, and those of a binding that is missing or too old to know the call
        return None


@once
def confidential_compute() -> bool:
    def is_on(nvml: Any) -> bool:
        try:
            settings = nvml.c_nvmlSystemConfComputeSettings_v1_t()
            if status := nvml.nvmlSystemGetConfComputeSettings(ctypes.byref(settings)):
                raise nvml.NVMLError(status)  # some releases of the binding return the status instead of raising
        except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound, AttributeError):
            return bool(nvml.nvmlSystemGetConfComputeState().ccFeature)
        return bool(settings.ccFeature or settings.multiGpuMode == _PROTECTED_PCIE)

    return bool(_ask(is_on))


def driver_version() -> str | None:
    return _ask(lambda nvml: str(nvml.nvmlSystemGetDriverVersion()))  # type: ignore[no-any-return]


class GpuMonitor:
    """Answers are kept for a moment, since a question can take longer than a whole batch of samples."""

    def __init__(self, platform: Platform) -> None:
        self._answers: dict[str, tuple[float, Any]] = {}
        bus = platform.bus_id  # since NVML ignores CUDA_VISIBLE_DEVICES
        self._handle = _ask(lambda nvml: nvml.nvmlDeviceGetHandleByPciBusId(bus)) if bus else None
        # Under MIG the clocks are the card's, but the processes of other slices take nothing from this one.
        self._slice = self._handle
        if self._handle is not None and _ask(lambda nvml: nvml.nvmlDeviceGetMigMode(self._handle)[0]):
            self._slice = _ask(lambda nvml: nvml.nvmlDeviceGetHandleByUUID(f"MIG-{platform.uuid()}"))

    def throttled_by(self) -> set[str]:
        mask = self._recent("nvmlDeviceGetCurrentClocksThrottleReasons", _THROTTLE_MAX_AGE_S) or 0
        return {reason for bit, reason in _THROTTLE_REASONS.items() if mask & bit}

    def other_processes(self) -> int:
        # A container hides which process id is ours, so count them.
        return max(0, len(self._recent(_PROCESSES, _PROCESSES_MAX_AGE_S) or ()) - 1)

    def clocks(self) -> dict[str, int | None]:
        sm, memory = 1, 2  # nvmlClockType_t
        return {
            "sm_mhz": self._query("nvmlDeviceGetClockInfo", sm),
            "max_sm_mhz": self._query("nvmlDeviceGetMaxClockInfo", sm),
            "memory_mhz": self._query("nvmlDeviceGetClockInfo", memory),
            "power_limit_mw": self._query("nvmlDeviceGetEnforcedPowerLimit"),
        }

    def _recent(self, function: str, max_age_s: float) -> Any:
        if time.monotonic() - self._answers.get(function, (-math.inf, None))[0] > max_age_s:
            answer = self._query(function)
            self._answers[function] = time.monotonic(), answer
        return self._answers[function][1]

    def _query(self, function: str, *args: int) -> Any:
        handle = self._slice if function == _PROCESSES else self._handle
        return None if handle is None else _ask(lambda nvml: getattr(nvml, function)(handle, *args))


@once
def monitor_of(platform: Platform) -> GpuMonitor:
    return GpuMonitor(platform)
