"""`do_bench`, with the arguments and results of `triton.testing.do_bench`."""

import statistics
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from kgauge.errors import InputError, check_choice
from kgauge.measure.bench import bench

_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
    "all": list,
}
# A bare number cannot carry warnings, so those that change what it means become Python's.
_MISLEADING = ("synchronizes", "samples_dropped", "uneven", "other_thread", "no_gpu_work", "below_floor")


def do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """The time of `fn()` in milliseconds, with a cold L2.

    It loads the card for `warmup` ms, and samples for at most `rep` ms. The gradients of `grad_to_none` are reset
    before each call. The result is the list of `quantiles` if given, else the `return_mode` of the samples.
    """
    check_choice("return_mode", return_mode, _SUMMARIES)
    if quantiles is not None and not all(0 <= quantile <= 1 for quantile in quantiles):
        raise InputError(f"Quantiles lie from 0 to 1, but these are {list(quantiles)}.")
    leaves = [] if grad_to_none is None else list(grad_to_none)

    def reset_gradients() -> None:
        for leaf in leaves:
            leaf.grad = None

    measurement = bench(fn, setup=reset_gradients if leaves else None, max_time_s=rep / 1e3, sustain_s=warmup / 1e3)
    if measurement.platform == "sim":
        warnings.warn(f"kgauge.do_bench ran on {measurement.device}.", RuntimeWarning, stacklevel=2)
    for code, message in measurement.warnings:
        if code in _MISLEADING or (code == "other_stream" and measurement.timer != "cupti"):
            warnings.warn(f"kgauge.do_bench: {message}", RuntimeWarning, stacklevel=2)
    times_ms = [sample_us / 1e3 for sample_us in measurement.samples_us]
    if quantiles is None:
        return _SUMMARIES[return_mode](times_ms)
    found = np.quantile(times_ms, quantiles).tolist()
    return found[0] if len(found) == 1 else found
