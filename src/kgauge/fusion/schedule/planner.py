"""Picks a schedule: a pure function of the graph, the layout and the device."""

from kgauge.errors import FuseError, ScheduleError
from kgauge.fusion.ir.graph import APPROXIMATE, Graph
from kgauge.fusion.ir.layout import Access, Layout, simplify
from kgauge.fusion.ir.operators import OPERATORS
from kgauge.fusion.schedule import bulk, rows, strided, tma, transpose, vector
from kgauge.fusion.schedule.base import Ineligible, KernelShape, Knobs, Schedule
from kgauge.fusion.schedule.steps import KernelStep
from kgauge.runtime.device import DeviceInfo

SCHEDULES: dict[str, Schedule] = {
    "vector": vector.plan,
    "tma": tma.plan,
    "bulk": bulk.plan,
    "transpose": transpose.plan,
    "strided": strided.plan,
}
REDUCING = "rows"
"""The schedule under which tuning gives its knobs to the kernels that reduce, and to no others."""
_MAX_BLOCKS = 2**31 - 1
# Every lane is a copy of the graph's code, so past this size vectors cost seconds to compile and gain nothing.
_LARGE_GRAPH = 400
_CHEAP_GRAPH = 16


def choose(
    step: KernelStep, device: DeviceInfo, schedule: str, knobs: Knobs, one_size: bool
) -> tuple[KernelShape, str]:
    """The kernel's shape, and the reason for it."""
    if not step.nesting.row:
        chosen = ("auto", Knobs()) if schedule == REDUCING else (schedule, knobs)
        shape, reason = _pointwise(step.graph, simplify(step.layout), device, *chosen)
        # The text of `rows` depends on the rows' length, and a new size must not compile a pointwise function again.
        # One-hot rows are nearly always a reduction's gradient, whose forward pass depends on it already.
        may_follow_length = one_size or any(node.op == "checked_index" for node in step.graph.nodes)
        if may_follow_length and (chosen[0], chosen[1].tile, shape.schedule) == ("auto", None, "vector"):
            shape, reason = rows.with_wider_packs(step.graph, shape, device) or (shape, reason)
    elif schedule in SCHEDULES:
        raise ScheduleError(f'Cannot use schedule "{schedule}": it cannot reduce. Use schedule="auto".')
    else:
        shape, reason = rows.plan(
            step.graph, step.layout, step.nesting, device, knobs if schedule == REDUCING else Knobs()
        )
        if shape.blocks > _MAX_BLOCKS:
            raise _too_many_blocks(step.layout)
    return shape, " ".join((reason, *step.causes))


def _too_many_blocks(layout: Layout) -> FuseError:
    return FuseError(f"Cannot fuse arrays of {layout.count} elements: they need over 2³¹ blocks. Split them.")


def _pointwise(
    graph: Graph, layout: Layout, device: DeviceInfo, schedule: str, knobs: Knobs
) -> tuple[KernelShape, str]:
    def shape_for(name: str) -> KernelShape:
        one_pack = name == "vector" and knobs.tile is None and not _is_cheap(graph)
        return _checked(name, layout, device, knobs._replace(tile=1) if one_pack else knobs)

    if schedule != "auto" and layout.count:
        try:
            return shape_for(schedule), f'schedule="{schedule}" was asked for.'
        except Ineligible as objection:
            cure = 'Use schedule="auto"' + ("." if "sm_90" in str(objection) else ", or pass a contiguous copy.")
            raise ScheduleError(f'Cannot use schedule "{schedule}": {objection}. {cure}') from None
    if len(graph.nodes) > _LARGE_GRAPH:
        reason = f"With over {_LARGE_GRAPH} operations, arithmetic outweighs memory access."
        return _checked("strided", layout, device, knobs._replace(tile=1)), reason
    for name, reason in _preferences(layout):
        try:
            return shape_for(name), reason
        except Ineligible:
            continue
    raise _too_many_blocks(layout)


def _is_cheap(graph: Graph) -> bool:
    """Whether a second pack for each thread is worth compiling. With a math-library call it doubles the wait."""
    nodes = [node for node in graph.nodes if node.op in OPERATORS]
    return len(nodes) <= _CHEAP_GRAPH and all(not OPERATORS[x.op].ulps or x.value == APPROXIMATE for x in nodes)


def _checked(name: str, layout: Layout, device: DeviceInfo, knobs: Knobs) -> KernelShape:
    shape = SCHEDULES[name](layout, device, knobs)
    if shape.shared_bytes > device.shared_bytes_per_block:
        raise Ineligible(f"its tiles need {shape.shared_bytes} bytes of shared memory, more than a block can have")
    if shape.blocks > _MAX_BLOCKS:
        raise Ineligible(f"it needs {shape.blocks} blocks, more than a grid can have")
    return shape


def _preferences(layout: Layout) -> list[tuple[str, str]]:
    """What "auto" wants, best first. It never wants TMA, which is no faster for a single pass over memory."""
    accesses = {layout.access(index) for index in range(len(layout.operands))}
    fallback = ("strided", "Some operand has no long run of neighbouring elements, so each is addressed by itself.")
    if Access.SCATTERED in accesses:
        # A square tile is mostly empty when either of its axes is short.
        crossing = [
            n for x in layout.operands for n, stride in zip(layout.shape, x.strides, strict=True) if stride == 1
        ]
        if min(layout.shape[-1], max(crossing, default=0)) >= 16:
            return [
                ("transpose", "Operands differ in their fastest axis, so tiles turn in shared memory."),
                fallback,
            ]
        return [fallback]
    if len(layout.shape) > 1 and layout.shape[-1] < layout.vector_width:
        return [fallback]
    reason = "Every operand is contiguous or broadcast along the fastest axis, so plain vector loads reach the roof."
    return [("vector", reason), fallback]
