"""`fuse(tune=True)`: the tuner races a binding's schedules and tiles."""

import contextlib
import hashlib
import re
from collections.abc import Sequence
from typing import Any

from kgauge.errors import ScheduleError
from kgauge.fusion.launch.binding import Binding
from kgauge.fusion.launch.calls import CallingFrontend
from kgauge.fusion.launch.launcher import ScalarMisfit
from kgauge.fusion.schedule.base import Knobs
from kgauge.fusion.schedule.planner import REDUCING
from kgauge.tuner.resolver import choose_config

_SPACE: dict[str, list[Knobs]] = {
    "vector": [Knobs(threads, unroll) for threads in (128, 256, 512) for unroll in (1, 2)],
    "bulk": [Knobs(128, elements) for elements in (None, 4096)],
    "tma": [Knobs(128, elements, tma_store) for elements in (None, 4096) for tma_store in (False, True)],
    "transpose": [Knobs(threads, side) for threads in (256, 512) for side in (32, 64, 128)],
    "strided": [Knobs(256, unroll) for unroll in (2, 4, 8)],
    REDUCING: [Knobs(threads, packs) for threads in (256, 512, 1024) for packs in (1, 2, 4, 8)],
}


def fastest(default: Binding, frontend: CallingFrontend, args: Sequence[Any]) -> tuple[Binding, bool]:
    """The fastest variant of `default`, and whether that is final rather than a stand-in until tuning is possible."""
    if not default.plan.grid:
        return default, True
    # Candidates write to arrays of their own, never to the caller's, and leave the generator alone.
    draws = default.recording.draws
    args = (*args[: len(default.arguments) - draws], *([frontend.seed(default.device, fresh=False)] if draws else []))
    try:
        default.check_scalars(args)
    except ScalarMisfit:  # this call will be traced with its values, and tuned then
        return default, False
    forced = default.options.schedule
    choices = [(forced, default.options.knobs)]
    choices += [(name, knobs) for name, space in _SPACE.items() for knobs in space if forced in ("auto", name)]
    variants, seen = {}, set()
    for schedule, knobs in choices:
        with contextlib.suppress(ScheduleError):
            variant = _variant(default, schedule, knobs, outs=False)
            kernels = tuple((plan.source, plan.grid, plan.block) for plan in variant.plan.kernels)
            if schedule != REDUCING or kernels not in seen:  # many of its knobs come to the same layout
                variants[schedule, knobs] = variant
            seen.add(kernels)
    if not variants:
        return default, True
    pointers = frontend.signature(args)[1]

    def chosen(schedule: str, **knobs: Any) -> Binding:
        return variants[schedule, Knobs(**knobs)]

    def candidate(*arrays: Any, **config: Any) -> Any:
        return chosen(**config).run(pointers, args)

    config, settled = choose_config(
        candidate,
        [{"schedule": schedule, **knobs._asdict()} for schedule, knobs in variants],
        tuple(arg for arg, view in zip(args, default.arguments, strict=True) if view),
        name=f"fuse {default.options.code.name.removeprefix('kg_')}",
        source=hashlib.sha256(
            re.sub(r"(?m)^#line .*", "", "".join(plan.source for plan in default.plan.kernels)).encode()
        ).hexdigest(),
        build=lambda config: chosen(**config).run,
        writes=(),
    )
    options = chosen(**config).options
    try:
        best = _variant(default, options.schedule, options.knobs, outs=True)
    except ScheduleError:  # the outs have a layout that the winner cannot write
        return default, settled
    if settled:
        best.plan._reason = f"Tuning found it the fastest of {len(variants)} variants."
    return best, settled


def _variant(binding: Binding, schedule: str, knobs: Knobs, *, outs: bool) -> Binding:
    options = binding.options._replace(schedule=schedule, knobs=knobs)
    return (
        binding.varied(None, options, outs=binding.outs)
        if outs
        else binding.varied(binding.recording.without_writes(), options)
    )
