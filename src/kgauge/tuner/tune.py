"""`kg.tune`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kgauge.measure.work import check_arguments
from kgauge.tuner.candidates.choice import tunable_for
from kgauge.tuner.options import gather_options
from kgauge.tuner.resolver import Policy, Resolver
from kgauge.tuner.search.spaces import SpaceLike
from kgauge.tuner.trials import TuneResult


def tune(
    candidate: Any,
    space: SpaceLike,
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    default: Any = None,
    constraint: Callable[..., object] | None = None,
    build: Callable[..., object] | None = None,
    writes: Any = None,
    reference: Any = None,
    check: Any = None,
    max_trials: int | None = None,
    max_time_s: float | None = None,
    isolate: bool = False,
    executor: str | None = None,
    **options: Any,
) -> TuneResult:
    """Find the config for which `candidate(*args, **kwargs, **config)` is right and fastest.

    `candidate` may also be a `kg.Kernel` or a Triton kernel, with `grid=`. The arguments are left as they were found.
    It always measures, and resumes a run that was interrupted. docs/tune.md lists all options.
    """
    check_arguments(args, kwargs)
    options |= {"default": default, "constraint": constraint, "build": build, "writes": writes, "check": check}
    options |= {"reference": reference, "max_trials": max_trials, "max_time_s": max_time_s}
    tunable = tunable_for(candidate, space, gather_options(options | {"isolate": isolate, "executor": executor}))
    return Resolver(tunable, Policy()).tune(tuple(args), dict(kwargs or {}))
