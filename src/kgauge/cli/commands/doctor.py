"""`kgauge doctor`."""

import importlib.metadata
import platform as host
from collections.abc import Callable, Iterator

import typer

from kgauge import __version__, settings
from kgauge.cli import CHECK_FAILED
from kgauge.cli.options import PlatformName, open_platform
from kgauge.cupti import activity, library
from kgauge.display.table import Table
from kgauge.display.text import show
from kgauge.errors import KgaugeError
from kgauge.measure.sampler.harness import borrow_harness
from kgauge.measure.self_test import try_timers
from kgauge.measure.timers.choice import choose_timer
from kgauge.measure.timers.clock_sync import read_clocks
from kgauge.measure.timers.kernels import kernels_on
from kgauge.runtime import nvml
from kgauge.runtime.compile import native, toolkit
from kgauge.runtime.compile.nvrtc import nvrtc_version
from kgauge.runtime.platform import Platform

_PACKAGES = ("numpy", "cuda-bindings", "cuda-core", "torch", "triton", "cupy-cuda13x", "cupy-cuda12x", "jax", "ray")


def command(platform: PlatformName = None) -> None:
    """Report the set-up and, on a GPU, test each timer. Exits 1 if one is off, or CUDA versions do not match."""
    for name, value in _software():
        show([f"{name:<22}{value}"])
    if mismatch := toolkit.mismatch():
        show([f"{'MISMATCH':<22}{mismatch}"])
    where = open_platform(platform)
    for name, value in _hardware(where):
        show([f"{name:<22}{value}"])
    if where.simulated:
        where.compiler_version()  # without a compiler sim cannot run, which is an error of the set-up
        show(["", "No GPU is in use, so the timers were not tested."])
    if not (where.simulated or _timers_pass(where)) or mismatch:
        raise typer.Exit(CHECK_FAILED)


def _timers_pass(where: Platform) -> bool:
    tests = list(try_timers(where))
    rows = [
        [t.timer, f"{t.expected_us:.2f}", "", "not available", t.error]
        if t.measured_us is None
        else [t.timer, f"{t.expected_us:.2f}", f"{t.measured_us:.2f}", "ok" if t.passed else "FAIL", ""]
        for t in tests
    ]
    show(["", Table(["timer", "expected µs", "measured µs", "result", "cause"], rows, (1, 2))])
    # CUPTI is optional, and events are known not to work under confidential compute.
    excused = {"cuda_event"} if nvml.confidential_compute() else set()
    return all(t.passed or t.timer in excused or (t.timer == "cupti" and t.error) for t in tests)


def _or_cause(question: Callable[[], object]) -> str:
    try:
        return str(question()).splitlines()[0]
    except KgaugeError as error:
        return f"not available. {error}"


def _software() -> Iterator[tuple[str, str]]:
    yield "kgauge", __version__
    yield "Python", f"{host.python_version()} on {host.system()} {host.machine()}"
    installed = (found for name in _PACKAGES for found in list(importlib.metadata.distributions(name=name))[:1])
    yield "packages", ", ".join(f"{found.name} {found.version}" for found in installed)
    yield "cache", str(settings.cache_dir())
    yield "CUDA", "{}, since {}".format(*toolkit.cuda_major())
    yield "CUDA headers", toolkit.missing_headers() or ", ".join(toolkit.header_dirs())
    yield "NVRTC", _or_cause(nvrtc_version)
    yield "C++ compiler", _or_cause(lambda: native.compiler_version(native.host_compiler("c++", "The sim platform")))
    yield "CUPTI", _or_cause(lambda: activity.callbacks() and library.version())


def _hardware(platform: Platform) -> Iterator[tuple[str, str]]:
    yield "platform", platform.name
    yield "device", platform.description
    timer = choose_timer("auto", platform)
    yield "timer", f"{timer.name}: {timer.reason}"
    if platform.simulated:
        return
    info, state = platform.info, nvml.monitor_of(platform)
    yield (
        "card",
        f"{info.arch}, {info.sm_count} SMs, {info.l2_bytes >> 20} MiB L2, {info.peak_bytes_per_s / 1e9:,.0f} GB/s",
    )
    yield "driver", nvml.driver_version() or "unknown, since NVML does not answer"
    yield "clocks", ", ".join(f"{name} {value}" for name, value in state.clocks().items())
    yield "throttled by", ", ".join(sorted(state.throttled_by())) or "nothing"
    yield "other processes", str(state.other_processes())
    yield "confidential compute", "on" if nvml.confidential_compute() else "off"
    with borrow_harness(platform) as harness:
        yield "gate", harness.gate.name
    yield "clock step", f"{kernels_on(platform).clock_step_ns} ns"
    yield "clock sync", f"within {read_clocks(platform).error_ns / 1e3:.1f} µs of the host's"
