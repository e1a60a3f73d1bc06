"""`kg.tune`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kgauge.errors import TuneError
from kgauge.measure.work import check_arguments
from kgauge.tuner.candidates.choice import tunable_for
from kgauge.tuner.candidates.keys import KeyRule
from kgauge.tuner.candidates.sources import source_of
from kgauge.tuner.driver import TuningRun, one_at_a_time, open_executor
from kgauge.tuner.executors.distributed import DistributedExecutor
from kgauge.tuner.options import gather_options
from kgauge.tuner.race.evaluator import Task, platform_for
from kgauge.tuner.resolver import carry_out, compiler_of, is_capturing, name_among_ranks
from kgauge.tuner.search.spaces import SpaceLike
from kgauge.tuner.store.entries import Key
from kgauge.tuner.trials import TuneResult
from kgauge.tuner.values import digest_of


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
    task = Task(tunable, tuple(args), dict(kwargs or {}))
    tunable.refuse_conflicts(task.args, task.kwargs)
    platform = platform_for(task.arrays)
    if is_capturing(platform, task.arrays):
        raise TuneError("Nothing can be tuned while a graph is being captured. Tune before the capture.")
    source, rule = source_of(tunable.code()), KeyRule(tunable, None, None)
    layouts, sizes = rule.layouts(task.args, task.kwargs), rule.sizes(task.args, task.kwargs)
    key = Key(
        name=tunable.name,
        source=source.digest,
        compiler=compiler_of(source, platform),
        space=tunable.declared.digest,
        platform=platform.name,
        gpu=platform.description,
        arguments=layouts,
        key=sizes,
    )
    ranks = None
    if executor == "distributed":
        ranks = DistributedExecutor(digest_of([name_among_ranks(tunable.name), key.space]))
    with one_at_a_time(platform):
        run = TuningRun(task, digest_of([key.digest, tunable.options.sampling.timer]))
        return carry_out(run, open_executor(task, executor), ranks, key)
