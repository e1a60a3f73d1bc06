"""`bench`, and how long to go on drawing samples."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kgauge.measure.measurement import Measurement
from kgauge.measure.options import Options
from kgauge.measure.sampler.sampler import Sampler
from kgauge.measure.sampler.series import Series
from kgauge.stats.stopping import MIN_SAMPLES, is_tight, next_count

_SHORTEST_BUDGET_S, _LONGEST_BUDGET_S, _BUDGET_SAMPLES = 0.012, 0.5, 100
_TO_CONFIRM, _CONFIRM_S = 60, 0.25  # samples in all, and time on top of the default budget


def bench(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    timer: str = "auto",
    cache: str = "cold",
    mode: str = "auto",
    setup: Callable[[], Any] | None = None,
    max_time_s: float | None = None,
    sustain_s: float = 0.0,
    nbytes: float | None = None,
    flops: float | None = None,
    group: Any = None,
) -> Measurement:
    """Time the GPU work of `fn(*args, **kwargs)`.

    timer: "auto", "cuda_event", "globaltimer", "cupti" or "host".
    cache: "cold" empties L2 before each call, "warm" does not, and "rotate" calls back to back on copies of `args`.
    mode: "loop" launches, "graph" replays a captured graph, and "auto" chooses.
    setup: runs before each sample, outside the bracket.
    max_time_s: the budget for sampling, which ends sooner once the median is known to ±0.5%.
    sustain_s: how long to load the card first, so that power limits show.
    nbytes, flops: what one call moves and computes, to show rates.
    group: a `torch.distributed` group whose ranks all make this call. Each sample is the slowest rank's.
    """
    options = Options(
        timer=timer, cache=cache, mode=mode, setup=setup, max_time_s=max_time_s, sustain_s=sustain_s,
        nbytes=nbytes, flops=flops,
    )  # fmt: skip
    with Sampler(options, (args, kwargs), group=group) as sampler:
        entry = sampler.add(fn, args, kwargs)
        draw_until(sampler, [entry], all_tight)
        return sampler.measurement(entry)


def all_tight(entries: Sequence[Series]) -> bool:
    return all(is_tight(entry.samples_us, entry.resolution_us) for entry in entries)


def draw_until(
    sampler: Sampler,
    entries: Sequence[Series],
    enough: Callable[[Sequence[Series]], bool],
    *,
    budgets: float = 1.0,
    first_count: int = MIN_SAMPLES,
) -> None:
    """Draw until the entries that still work are `enough`, or `max_time_s`, else `budgets` default ones, is spent."""
    sampler.warm_up(entries)
    started, count = time.perf_counter(), first_count
    while count:
        sampler.draw(entries, count)
        if not (entries := [entry for entry in entries if entry.error is None]):
            return
        taken, spent_s = min(len(entry.samples_us) for entry in entries), time.perf_counter() - started
        in_doubt = taken < _TO_CONFIRM and any(entry.is_suspect for entry in entries)
        budget_s = sampler.options.max_time_s
        if budget_s is None:
            budget_s = budgets * sum(default_budget_s(entry.median_us * entry.calls_per_sample) for entry in entries)
            budget_s += _CONFIRM_S * in_doubt
        count = next_count(taken, spent_s, budget_s) if in_doubt or not enough(entries) else 0
        count = sampler.ranks.agreed(max(count, first_count - taken))


def default_budget_s(sample_us: float) -> float:
    return min(max(_BUDGET_SAMPLES * sample_us / 1e6, _SHORTEST_BUDGET_S), _LONGEST_BUDGET_S)
