"""A call's steps as things to run: planned kernels, of one part or several, and library calls."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kgauge.fusion.codegen.emit import MAX_PARAMETER_BYTES, Part, parameter_bytes
from kgauge.fusion.frontends.recording import Recording
from kgauge.fusion.ir.layout import simplify
from kgauge.fusion.launch.launcher import scalar_packer
from kgauge.fusion.plan import FuseOptions, Plan
from kgauge.fusion.schedule import planner
from kgauge.fusion.schedule.steps import CallStep, KernelStep
from kgauge.runtime.device import DeviceInfo

_MAX_PARTS, _THREADS_OF_PARTS = 8, 256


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
        parts: list[tuple[Part, PartValues]] = []
        for step in members:
            if isinstance(step, CallStep):
                yield step
                continue
            shape, reason = planner.choose(step.graph, simplify(step.layout), info, options.schedule, knobs)
            getters = [recording.scalars[index] for index in step.scalars]
            values = PartValues(step.places, scalar_packer(step.graph.sources("scalar"), getters) if getters else None)
            if not together or shape.kernel_file != "vector.cu":
                yield PlannedKernel(Plan([(step.graph, shape)], reason, info, options), [values])
                continue
            size = sum(parameter_bytes(*part) + 8 for part in ((step.graph, shape), *(part for part, _ in parts)))
            if parts and (len(parts) == _MAX_PARTS or size > MAX_PARAMETER_BYTES):
                yield _joined(parts, info, options)
                parts = []
            parts.append(((step.graph, shape), values))
        if parts:
            yield _joined(parts, info, options)


def _joined(parts: Sequence[tuple[Part, PartValues]], info: DeviceInfo, options: FuseOptions) -> PlannedKernel:
    reason = f"The results fall into {len(parts)} parts of different shapes, and each part has blocks of its own."
    return PlannedKernel(Plan([part for part, _ in parts], reason, info, options), [values for _, values in parts])
