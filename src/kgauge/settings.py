"""Every environment variable that kgauge reads. Each is read when it is needed, not at import."""

import os
from collections.abc import Sequence
from pathlib import Path

from kgauge.errors import InputError, check_choice

PLATFORMS = ("cuda", "sim")
ENVIRONMENT_TIMERS = ("globaltimer", "cuda_event")


def cache_dir() -> Path:
    """KGAUGE_CACHE_DIR: where compiled kernels and tuning entries go."""
    if chosen := os.environ.get("KGAUGE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "kgauge"


def platform() -> str | None:
    """KGAUGE_PLATFORM: the platform that timers must use."""
    return _choice("KGAUGE_PLATFORM", PLATFORMS)


def insist_on_platform(name: str) -> None:
    """What `--platform` does. It goes through the environment so that child processes follow."""
    check_choice("platform", name, PLATFORMS)
    os.environ["KGAUGE_PLATFORM"] = name


def timer() -> tuple[str, str] | None:
    """KGAUGE_TIMER, else TLLM_PROFILING_TIMER: the timer, and the variable that named it."""
    for variable in ("KGAUGE_TIMER", "TLLM_PROFILING_TIMER"):
        if name := _choice(variable, ENVIRONMENT_TIMERS):
            return name, variable
    return None


def dependent_launch() -> bool:
    """KGAUGE_PDL: whether fused kernels use programmatic dependent launch, unless `fuse` is told otherwise."""
    return _choice("KGAUGE_PDL", ("0", "1")) != "0"


def sanitize_sim() -> bool:
    """KGAUGE_SIM_ASAN: whether `sim` builds kernels with AddressSanitizer."""
    return _choice("KGAUGE_SIM_ASAN", ("0", "1")) == "1"


def counter_ranges() -> int:
    """KGAUGE_COUNTER_RANGES: how many counter ranges are buffered before they are decoded."""
    text = os.environ.get("KGAUGE_COUNTER_RANGES", "").strip() or "64"
    if not text.isdecimal() or not 1 <= int(text) <= 4096:
        raise InputError(f"KGAUGE_COUNTER_RANGES is {text!r}. Use a whole number from 1 to 4096.")
    return int(text)


def host_compiler(variable: str) -> str | None:
    """CXX: the host C++ compiler, for `sim`. CC: the host C compiler, for CUPTI's callbacks."""
    return os.environ.get(variable) or None


def nvtx_is_watched() -> bool:
    """NVTX_INJECTION64_PATH: set by a tool that listens to NVTX ranges, such as Nsight Systems."""
    return bool(os.environ.get("NVTX_INJECTION64_PATH"))


def _choice(variable: str, valid: Sequence[str]) -> str | None:
    value = os.environ.get(variable, "").strip().lower()
    if value and value not in valid:
        raise InputError(f"{variable} is {os.environ[variable]!r}. Use one of: {', '.join(valid)}.")
    return value or None
