"""`profile`."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from kgauge.counters.analysis.kernel_profile import analysed
from kgauge.counters.analysis.occupancy import limits_of
from kgauge.counters.analysis.profiles import Profile as Profile
from kgauge.counters.count import check_call, count_work
from kgauge.counters.metrics.catalog import gpu_with_counters
from kgauge.counters.metrics.units import PROFILE_METRICS
from kgauge.counters.replay import Replay
from kgauge.counters.source import recorder, unmeasured
from kgauge.counters.source.counting import InstructionCounter
from kgauge.counters.source.recording import KernelRecording
from kgauge.cupti import activity
from kgauge.cupti.profiler_calls import CountersUnavailable
from kgauge.errors import CuptiError, SetupError
from kgauge.runtime.arrays.nested import arrays_in
from kgauge.runtime.cuda.platform import CudaPlatform
from kgauge.runtime.selection import default_platform

_ON_SIM = (
    "The sim platform has no GPU, so there are no times, stalls, transactions or estimates. This is what each "
    "kg.Kernel and fused function shows once compiled for the {}."
)
_UNMEASURED = "There are no stalls, transactions or estimates, only what the compiled kernels show. {}"
_OWN_ONLY = "There are no times either, and only kg.Kernel and fused functions are seen."


def profile(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    setup: Callable[[], Any] | None = None,
    cache: str = "cold",
) -> Profile:
    """For each kernel that `fn(*args, **kwargs)` launches: which lines take its time, why, and what to try.

    `fn` is called 10 to 20 times, and must launch the same kernels each time. Before each call its arrays are
    restored, `setup()` runs, and L2 is emptied unless `cache` is "warm".
    """
    check_call("profile", fn, args, kwargs, setup, cache)
    platform = default_platform(arrays_in((args, kwargs)))
    with Replay(platform, fn, args, kwargs, setup=setup, cache=cache, who="kg.profile") as replay:
        recordings, notes = record(replay)
    platform, sm = replay.platform, limits_of(replay.platform)
    kernels = tuple(analysed(recording, sm, platform.info.sm_count) for recording in recordings)
    return Profile(kernels, platform.description, cache, tuple(notes))


def record(replay: Replay) -> tuple[list[KernelRecording], list[str]]:
    """The recordings, and notes on the whole call."""
    if isinstance(replay.platform, CudaPlatform):
        recordings, notes = _on_gpu(replay)
    else:
        recordings, notes = unmeasured.record_own(replay), [_ON_SIM.format(replay.platform.info.name)]
    return recordings, notes + replay.notes + ["The call launched no kernel."] * (not recordings)


def _on_gpu(replay: Replay) -> tuple[list[KernelRecording], list[str]]:
    replay.require_cupti_free()
    try:
        with activity.record("kg.profile"):
            pass
    except (SetupError, CuptiError) as error:  # no CUPTI, no C compiler, or confidential compute
        return unmeasured.record_own(replay), [_UNMEASURED.format(error), _OWN_ONLY]
    work = replay.survey()
    platform = cast(CudaPlatform, replay.platform)
    transfers = sum(item.kind != "kernel" for item in work)
    notes = [f"Copies and memsets are not kernels, and have no lines. The call made {transfers}."] * bool(transfers)
    if transfers == len(work):
        return [], notes
    try:
        with contextlib.closing(InstructionCounter(platform)) as counter:
            catalog = gpu_with_counters(platform)[1]
            schedule = catalog.schedule(tuple(filter(catalog.has, PROFILE_METRICS)))
            counted, _, _ = count_work(platform, replay, schedule, work)
            return recorder.record(platform, replay, work, counted, counter), notes
    except CountersUnavailable as error:
        return unmeasured.record_all(platform, replay, work), [_UNMEASURED.format(error), *notes]
