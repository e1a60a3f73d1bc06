"""`bulk`: 1-D bulk copies into shared memory. It needs no tensor map, and takes any length."""

from kgauge.fusion.ir.layout import Layout
from kgauge.fusion.schedule import base
from kgauge.fusion.schedule.base import Ineligible, KernelShape, Knobs
from kgauge.runtime.device import DeviceInfo


def plan(layout: Layout, device: DeviceInfo, knobs: Knobs) -> KernelShape:
    base.require_copy_engine(device)
    objections = [
        x.unlike_memory()
        or x.misaligned()
        or (None if layout.is_flat(x) else f"{x.name} is not contiguous in the output's order")
        for x in layout.inputs
    ]
    staged = tuple(index for index, objection in enumerate(objections) if not objection)[: base.MAX_STAGED]
    if not staged:
        raise Ineligible(objections[0] if objections else "there is no input to copy")
    staged_bytes = sum(layout.operands[index].dtype.itemsize for index in staged)
    tile = base.round_up(knobs.tile or base.elements_per_block(device, 8 * staged_bytes), 128)
    threads = knobs.threads or 128
    return KernelShape(
        "bulk",
        "bulk.cu",
        layout,
        layout.vector_width,
        block=(threads, 1, 1),
        blocks=base.ceil_div(layout.count, tile),
        constants={"THREADS": threads, "TILE": tile},
        staged=staged,
        shared_bytes=tile * staged_bytes + base.BARRIER_BYTES,
    )
