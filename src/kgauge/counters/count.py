"""`count`."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from kgauge.counters.launches import Segment, Work, first_difference, segments_of
from kgauge.counters.metrics.catalog import gpu_with_counters, parse_names
from kgauge.counters.metrics.overview import label
from kgauge.counters.replay import Replay
from kgauge.counters.results import CountedKernel, CountReport
from kgauge.cupti import range_profiler, range_stream
from kgauge.cupti.profiler_host import PassSchedule
from kgauge.errors import CountersError, InputError, check_choice
from kgauge.measure.work import check_arguments
from kgauge.runtime.arrays.nested import arrays_in
from kgauge.runtime.cuda.platform import CudaPlatform
from kgauge.runtime.selection import default_platform

MAX_KERNELS = 1024
MAX_GRAPH_LAUNCHES = 32
_GAPS = (
    "A graph launch is one range, which includes the idle time at its edges. Totals such as bytes are the graph's "
    "own, but a share of peak over elapsed time reads low."
)
_UNSPLIT = (
    "The call mixes graph launches with other launches, and these could not be watched (torch.profiler keeps CUPTI's "
    "one launch callback). So the whole call is one range, and a share of peak over elapsed time reads low."
)
_PASSES_DISAGREE = (
    "Above 100%: {}. The two sides of such a ratio come from different passes, and a short kernel's traffic differs "
    "between them. Read it as close to 100%."
)


def count(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    metrics: str | Iterable[str] | None = None,
    setup: Callable[[], Any] | None = None,
    cache: str = "cold",
) -> CountReport:
    """Hardware counters for each kernel that `fn(*args, **kwargs)` launches: the overview, or `metrics`.

    `fn` is called once for each pass that the metrics need and a few times more, and must launch the same kernels each
    time. Before each call its arrays are restored, `setup()` runs, and L2 is emptied unless `cache` is "warm".
    """
    check_call("count", fn, args, kwargs, setup, cache)
    asked = None if metrics is None else parse_names(metrics)
    platform, catalog = gpu_with_counters(default_platform(arrays_in((args, kwargs))))
    catalog.schedule(asked or catalog.overview)  # a misspelt name fails before any call
    with Replay(platform, fn, args, kwargs, setup=setup, cache=cache) as replay:
        replay.require_cupti_free()
        work = replay.survey()
        platform, catalog = gpu_with_counters(replay.platform)
        names = asked or catalog.overview
        kernels, passes, notes = count_work(platform, replay, catalog.schedule(names), work)
    notes += replay.notes + ([] if asked else catalog.overview_notes())
    return CountReport(tuple(kernels), names, passes, platform.description, catalog.chip, cache, tuple(notes))


def check_call(name: str, fn: object, args: Any, kwargs: Any, setup: object, cache: str) -> None:
    if not callable(fn) or not (setup is None or callable(setup)):
        raise InputError(f"{name} takes a callable, and setup is one too. Pass the function, not its result.")
    check_arguments(args, kwargs)
    check_cache(cache)


def check_cache(cache: str) -> None:
    check_choice("cache", cache, ("cold", "warm"))


def count_work(
    platform: CudaPlatform, replay: Replay, schedule: PassSchedule, work: Sequence[Work]
) -> tuple[list[CountedKernel], int, list[str]]:
    """The ranges of a call that does `work`, the passes that they took, and notes."""
    graph_launches = {item.graph_launch for item in work} - {0}
    if sum(item.kind == "kernel" and not item.graph_launch for item in work) > MAX_KERNELS:
        raise CountersError(
            f'The call launches over {MAX_KERNELS:,} kernels. Count a part of it, or use kg.trace(metrics="live").'
        )
    if len(graph_launches) > MAX_GRAPH_LAUNCHES:
        raise CountersError(
            f"The call launches over {MAX_GRAPH_LAUNCHES} graphs, and each needs replays of its own. "
            'Count a part of it, or use kg.trace(metrics="live", ranges="zone").'
        )
    with platform.context.active(), range_stream.subscribed() as watched:
        # Without the launch callback a pass cannot be seen, and only the calls around the passes are compared.
        _require_same(first_difference(work, replay.observe()))
        usual = replay.run(range_stream.window(int(platform.context.handle))) if watched else None
        if usual is not None and len(usual) != sum(len(part.launches) for part in segments_of(work, can_split=True)):
            usual = None  # some launch took a way that the callback does not see
        segments = segments_of(work, can_split=usual is not None)
        ranges = [_read(platform, replay, schedule, part, usual, part is segments[-1]) for part in segments]
    _require_same(first_difference(work, replay.observe()))
    kernels = [k for part, rows in zip(segments, ranges, strict=True) for k in _named(part, rows, schedule.metrics)]
    kinds = {segment.kind for segment in segments}
    notes = [text for kind, text in (("graph", _GAPS), ("call", _UNSPLIT)) if kind in kinds]
    if schedule.passes > 1 and (impossible := _above_100_percent(kernels)):
        notes.append(_PASSES_DISAGREE.format(", ".join(impossible)))
    if not segments:
        notes.append("The call launched no kernel.")
    if transfers := sum(item.kind != "kernel" and not item.graph_launch for item in work):
        notes.append(f"Copies and memsets are not kernels, and have no counters. The call made {transfers}.")
    return kernels, schedule.passes * len(segments), notes


def _above_100_percent(kernels: Sequence[CountedKernel]) -> list[str]:
    found = (m for kernel in kernels for m, value in kernel.values.items() if ".pct" in m and value > 100.5)
    return [label(metric) for metric in dict.fromkeys(found)]


def _require_same(difference: str | None) -> None:
    if difference:
        raise CountersError(
            f"The callable's kernels differ between passes: {difference}. Counters from several passes only add up "
            "if each call does the same work. Restore its state with setup=, or fix its random seed."
        )


def _read(
    platform: CudaPlatform,
    replay: Replay,
    schedule: PassSchedule,
    segment: Segment,
    usual: list[int] | None,
    final: bool,
) -> list[list[float]]:
    """The values of a segment's ranges. `usual` holds the launches' signatures, if launches can be watched."""
    automatic = segment.kind == "kernel"
    first, last = segment.launches[0], None if final and automatic else segment.launches[-1]
    room = (len(segment.work) if automatic else 1) + 1  # so that a range too many shows
    with range_profiler.enabled(replay.who, platform, schedule, capacity=room, automatic=automatic) as profiler:
        for number in range(1, schedule.passes + 1):
            if usual is None:
                replay.run(profiler.one_pass())
                continue
            seen = replay.run(range_stream.window(profiler.context, profiler, first, last))
            odd = (n for n, (old, new) in enumerate(itertools.zip_longest(usual, seen), 1) if old != new)
            _require_same(next((f"launch {n} changed its kernel, grid or block in pass {number}" for n in odd), None))
        rows, dropped = profiler.read()
        return rows if profiler.stop.isAllPassSubmitted and not dropped else []


def _named(segment: Segment, rows: list[list[float]], metrics: Sequence[str]) -> list[CountedKernel]:
    automatic = segment.kind == "kernel"
    if len(rows) != (expected := len(segment.work) if automatic else 1):
        raise CountersError(
            f"CUPTI gave {len(rows)} ranges where {expected} were due, so no value can be trusted. "
            "Check that each call launches the same kernels, and that no other thread launches any meanwhile."
        )
    values = [dict(zip(metrics, row, strict=True)) for row in rows]
    if automatic:
        return [
            CountedKernel(k.name, row, "kernel", k.duration_us, k.grid, k.block, k.registers, k.shared_bytes)
            for k, row in zip(segment.work, values, strict=True)
        ]
    what = "graph launch" if segment.kind == "graph" else "whole call"
    kernels = sum(item.kind == "kernel" for item in segment.work)
    name = f"{what} of {kernels} kernel{'s' * (kernels != 1)}"
    return [CountedKernel(name, values[0], segment.kind, sum(item.duration_us for item in segment.work))]
