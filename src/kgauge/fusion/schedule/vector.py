"""`vector`: loads and stores of up to 16 bytes, straight from and to global memory."""

from kgauge.fusion.ir.layout import Access, Layout
from kgauge.fusion.schedule.base import Ineligible, KernelShape, Knobs, ceil_div
from kgauge.runtime.device import DeviceInfo

_FEW_PACKS_PER_SM, _RESIDENT_THREADS = 512, 2048
_LIGHT_BYTES = 32  # what a thread moves with one pack of each operand, if there is one input and one output


def plan(layout: Layout, device: DeviceInfo, knobs: Knobs) -> KernelShape:
    for index, operand in enumerate(layout.operands):
        if layout.access(index) is Access.SCATTERED:
            raise Ineligible(f"{operand.name} has a stride of {operand.strides[-1]} along the output's fastest axis")
    width = layout.vector_width
    pack_bytes = sum(width * x.dtype.itemsize for x in layout.operands if 0 not in x.strides)
    # Asking in each thread whether its packs are aligned would add 10% to a GELU's instructions.
    aligned, packs_per_sm = layout.packs_are_aligned(width), layout.count / width / device.sm_count
    # The size only chooses among launches of one kernel, so that a new size needs no compile.
    most = knobs.tile or (2 if pack_bytes <= _LIGHT_BYTES else 1)
    constants = {"THREADS": knobs.threads or 256, "UNROLL": most, "EDGES": 1}
    threads = knobs.threads or (128 if packs_per_sm <= _FEW_PACKS_PER_SM else 256)  # small blocks spread more evenly
    wants_two = _wants_two_packs(packs_per_sm, pack_bytes, aligned and len(layout.shape) > 1)
    unroll = knobs.tile or (most if wants_two else 1)
    blocks = ceil_div(layout.count, threads * unroll * width)
    tiling = {"unroll": unroll, "aligned_count": layout.count if aligned else 0}
    return KernelShape("vector", "vector.cu", layout, width, (threads, 1, 1), blocks, constants, tiling)


def for_one_size(shape: KernelShape) -> KernelShape:
    """Without the code for short and misaligned packs, if it has none. That code takes most of the registers."""
    if shape.schedule != "vector" or shape.tiling["unroll"] > 2:
        return shape
    if shape.tiling["aligned_count"] != shape.layout.count or shape.layout.count % shape.vector_width:
        return shape
    return shape._replace(constants={**shape.constants, "UNROLL": shape.tiling["unroll"], "EDGES": 0})


def _wants_two_packs(packs_per_sm: float, pack_bytes: int, has_rows: bool) -> bool:
    """One pack for each thread is quickest, but for three cases of light work."""
    if packs_per_sm <= _RESIDENT_THREADS:
        return False
    fits_one_wave = packs_per_sm <= 2 * _RESIDENT_THREADS  # every load is then in flight from the start
    starting_blocks_is_the_limit = pack_bytes < _LIGHT_BYTES
    return fits_one_wave or starting_blocks_is_the_limit or has_rows  # two packs share some of a row's arithmetic
