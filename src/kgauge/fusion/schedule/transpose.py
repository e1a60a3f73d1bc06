"""`transpose`: square tiles through shared memory, for operands whose fastest axis is not the first output's."""

import math

from kgauge.fusion.ir.layout import Layout
from kgauge.fusion.schedule.base import MAX_STAGED, Divisor, Ineligible, KernelShape, Knobs, ceil_div
from kgauge.runtime.device import DeviceInfo


def plan(layout: Layout, device: DeviceInfo, knobs: Knobs) -> KernelShape:
    if gathered := next((x for x in layout.inputs if x.gathers), None):
        raise Ineligible(gathered.unlike_memory())
    last = len(layout.shape) - 1
    fastest = {
        index: operand.strides.index(1)
        for index, operand in enumerate(layout.operands)
        if operand.strides[last] not in (0, 1) and 1 in operand.strides
    }
    if not fastest:
        raise Ineligible("no input is contiguous along another axis than the output's fastest")
    axes = list(fastest.values())
    row_axis = max(axes, key=axes.count)
    staged = tuple(index for index, axis in fastest.items() if axis == row_axis)[:MAX_STAGED]
    layout = layout.permuted([*(axis for axis in range(last) if axis != row_axis), row_axis, last])

    width = layout.vector_width
    # Eight packs make a line of 128 bytes, which is one cache line and one pass over the banks.
    side = knobs.tile or max(8 * width, 32)
    if side < width or side & (side - 1):
        raise Ineligible(f"a tile's side must be a power of two, and at least {width}")
    threads = min(knobs.threads or 256, side * side // width)
    row_tiles, column_tiles = (ceil_div(n, side) for n in layout.shape[-2:])
    return KernelShape(
        "transpose",
        "transpose.cu",
        layout,
        width,
        block=(threads, 1, 1),
        blocks=math.prod(layout.shape[:-2]) * row_tiles * column_tiles,
        constants={"THREADS": threads, "TILE": side},
        tiling={"row_tiles": Divisor(row_tiles), "column_tiles": Divisor(column_tiles)},
        staged=staged,
        shared_bytes=side * side * sum(layout.operands[index].dtype.itemsize for index in staged),
    )
