"""A call's steps as things to run: planned kernels, of one part or several, and library calls."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kgauge.fusion.codegen.emit import MAX_PARAMETER_BYTES, Part, parameter_bytes
from kgauge.fusion.frontends.recording import Recording
from kgauge.fusion.launch.launcher import scalar_packer
from kgauge.fusion.plan import FuseOptions, Plan
from kgauge.fusion.schedule import planner, vector
from kgauge.fusion.schedule.base import KernelShape
from kgauge.fusion.schedule.steps import CallStep, KernelStep
from kgauge.runtime.device import DeviceInfo

_MAX_PARTS, _THREADS_OF_PARTS = 8, 256
_MAX_COLUMN_PARTS = 2  # each has up to 16 KB of shared memory


class PartValues(NamedTuple):
    places: tuple[tuple[int, int], ...]
    pack_scalars: Callable[[Sequence[Any]], bytes] | None


class PlannedKernel(NamedTuple):
    plan: Plan
    parts: Sequence[PartValues]


def planned(
    steps: Sequence[KernelStep | CallStep], recording: Recording, info: DeviceInfo, options: FuseOptions
) -> Iterator[PlannedKernel | CallStep]:
    for batch, group in itertools.groupby(steps, lambda step: getattr(step, "batch", None)):
        members = list(group)
        # Scopes must stand in a kernel's own body.
        together = batch is not None and len(members) > 1 and not options.code.scopes
        knobs = (
            options.knobs._replace(threads=options.knobs.threads or _THREADS_OF_PARTS) if together else options.knobs
        )
        parts: list[tuple[Part, PartValues, str]] = []
        for step in members:
            if isinstance(step, CallStep):
                yield step
                continue
            shape, reason = planner.choose(step, info, options.schedule, knobs, options.one_size)
            shape = vector.for_one_size(shape) if options.one_size else shape
            getters = [recording.scalars[index] for index in step.scalars]
            values = PartValues(step.places, scalar_packer(step.graph.sources("scalar"), getters) if getters else None)
            if not (together and _can_join(shape, knobs.threads)):
                yield PlannedKernel(Plan([(step.graph, shape)], reason, info, options), [values])
                continue
            size = sum(parameter_bytes(*part) + 8 for part in ((step.graph, shape), *(part for part, *_ in parts)))
            sharing = sum(x.schedule == "columns" for x in (shape, *(x for (_, x), *_ in parts)))
            if parts and (len(parts) == _MAX_PARTS or size > MAX_PARAMETER_BYTES or sharing > _MAX_COLUMN_PARTS):
                yield _joined(parts, info, options)
                parts = []
            parts.append(((step.graph, shape), values, reason))
        if parts:
            yield _joined(parts, info, options)


def _can_join(shape: KernelShape, threads: int | None) -> bool:
    """A kernel that sums over its rows needs all of its blocks running at once, so it gets the card to itself."""
    alone = shape.constants.get("CLUSTER", 1) > 1 or shape.constants.get("OVER_ROWS")
    return shape.kernel_file in ("vector.cu", "reduce.cu") and shape.block[0] == threads and not alone


def _joined(parts: Sequence[tuple[Part, PartValues, str]], info: DeviceInfo, options: FuseOptions) -> PlannedKernel:
    kernels, values, reasons = zip(*parts, strict=True)
    if parts[1:]:
        reasons = (
            f"The results fall into {len(parts)} parts of different shapes, each with blocks of its own.",
            *reasons,
        )
    return PlannedKernel(Plan(kernels, " ".join(dict.fromkeys(reasons)), info, options), values)
