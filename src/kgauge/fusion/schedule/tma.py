"""`tma`: 2-D tiles through the tensor memory accelerator. The heuristic follows nvFuser's scheduler.

docs/fuse.md has a picture of the domain and the tile.
"""

from typing import NamedTuple

from kgauge.fusion.ir.layout import Layout, Operand
from kgauge.fusion.schedule import base
from kgauge.fusion.schedule.base import Divisor, Ineligible, KernelShape, Knobs
from kgauge.runtime.device import DeviceInfo
from kgauge.runtime.tma import GLOBAL_ALIGNMENT, MAX_BOX_EXTENT, TensorMapSpec

_PREFERRED_INNER = 512
_MAX_COORDINATE = 2**31 - 1
_SHARED_ALIGNMENT = 128


class TmaDomain(NamedTuple):
    outer: int
    inner: int


class TmaTile(NamedTuple):
    outer: int
    inner: int


def flat_domain(count: int, narrowest_bytes: int) -> TmaDomain:
    # A row holds two tiles, and a tile's row is a multiple of 16 bytes.
    quantum = 2 * GLOBAL_ALIGNMENT // narrowest_bytes
    if count % quantum or count <= quantum:
        raise Ineligible(f"the element count, {count}, must be a multiple of {quantum} and larger than {quantum}")
    # `quantum` itself is a candidate, so none beyond twice the preferred size can be nearer.
    candidates = (n for n in range(quantum, min(count, 2 * _PREFERRED_INNER), quantum) if count % n == 0)
    tma_domain_inner = min(candidates, key=lambda n: abs(n - _PREFERRED_INNER))
    return TmaDomain(count // tma_domain_inner, tma_domain_inner)


def tma_tile(domain: TmaDomain, elements_per_block: int, narrowest_bytes: int) -> TmaTile:
    # Two inner tiles at least, so that a tile never spans a whole row.
    ceiling = min(domain.inner // 2, MAX_BOX_EXTENT)
    tma_tile_inner = ceiling if ceiling < 32 else 1 << ceiling.bit_length() - 1
    # A row that comes from a broadcast can have any length, but a box's row must be a multiple of 16 bytes.
    step = GLOBAL_ALIGNMENT // narrowest_bytes
    tma_tile_inner = max(step, tma_tile_inner // step * step)
    tma_tile_outer = max(1, min(elements_per_block // tma_tile_inner, domain.outer, MAX_BOX_EXTENT))
    return TmaTile(tma_tile_outer, tma_tile_inner)


def plan(layout: Layout, device: DeviceInfo, knobs: Knobs) -> KernelShape:
    domain, pitches = may_use_tma(layout, device)
    loaded = [index for index in pitches if index < len(layout.inputs)][: base.MAX_STAGED]
    stored = [index for index in pitches if index >= len(layout.inputs) and knobs.tma_store]
    staged = (*loaded, *stored)[: base.MAX_STAGED]
    sizes = {index: layout.operands[index].dtype.itemsize for index in staged}

    elements = knobs.tile or base.elements_per_block(device, sum(8 * sizes[index] for index in loaded))
    tile = tma_tile(domain, elements, layout.narrowest_bytes)
    threads = knobs.threads or 128
    block_x = min(32, tile.inner)
    inner_tiles = base.ceil_div(domain.inner, tile.inner)
    slot_elements = base.round_up(tile.outer * tile.inner, _SHARED_ALIGNMENT)
    return KernelShape(
        "tma",
        "tma.cu",
        layout,
        layout.vector_width,
        block=(block_x, min(threads // block_x, tile.outer), 1),
        blocks=inner_tiles * base.ceil_div(domain.outer, tile.outer),
        constants={"THREADS": threads},
        tiling={
            "tma_domain_outer": domain.outer,
            "tma_domain_inner": domain.inner,
            "tma_tile_outer": tile.outer,
            "tma_tile_inner": tile.inner,
            "inner_tiles": Divisor(inner_tiles),
            "tile_row_elements": Divisor(tile.inner),
            "slot_elements": slot_elements,
        },
        staged=staged,
        shared_bytes=slot_elements * sum(sizes.values()) + base.BARRIER_BYTES,
        tensor_maps=tuple(
            TensorMapSpec(0, size, domain[::-1], (pitches[index] * size,), tile[::-1]) for index, size in sizes.items()
        ),
    )


def may_use_tma(layout: Layout, device: DeviceInfo) -> tuple[TmaDomain, dict[int, int]]:
    """What the hardware and the layout allow: the domain, and the row pitch of each operand that TMA can move."""
    base.require_copy_engine(device)
    if not layout.inputs:
        raise Ineligible("there is no input to copy")
    if len(layout.shape) == 1:
        return _eligible(layout, flat_domain(layout.count, layout.narrowest_bytes), split=False)
    try:
        # A broadcast or a row pitch kept these axes from merging, so the domain splits there.
        return _eligible(layout, TmaDomain(layout.count // layout.shape[-1], layout.shape[-1]), split=True)
    except Ineligible as first_objection:
        try:  # rows of an odd length, in an input that is contiguous as a whole
            return _eligible(layout, flat_domain(layout.count, layout.narrowest_bytes), split=False)
        except Ineligible:
            raise first_objection from None


def _eligible(layout: Layout, domain: TmaDomain, *, split: bool) -> tuple[TmaDomain, dict[int, int]]:
    if max(domain) > _MAX_COORDINATE:
        raise Ineligible(f"a domain of {domain.outer} × {domain.inner} is past TMA's signed 32-bit coordinates")
    pitches, objections = {}, []
    for index, operand in enumerate(layout.operands):
        pitch = operand.strides[-2] if split else domain.inner
        if objection := _objection(layout, operand, pitch, split, is_output=index >= len(layout.inputs)):
            objections.append(objection)
        else:
            pitches[index] = pitch
    if not any(index < len(layout.inputs) for index in pitches):
        raise Ineligible(objections[0])
    return domain, pitches


def _objection(layout: Layout, operand: Operand, pitch: int, split: bool, *, is_output: bool) -> str | None:
    size = operand.dtype.itemsize
    if objection := operand.unlike_memory():
        return objection
    if 0 in operand.strides:
        return f"{operand.name} is broadcast"
    if operand.strides[-1] != 1 or not (split or layout.is_flat(operand)):
        return f"{operand.name} is not contiguous along the output's fastest axis"
    if split:
        outer = zip(operand.strides[:-2], operand.strides[1:-1], layout.shape[1:-1], strict=True)
        if pitch < layout.shape[-1] or any(slow != fast * n for slow, fast, n in outer):
            return f"the rows of {operand.name} do not follow one another at one pitch"
        if is_output and layout.shape[-1] * size % GLOBAL_ALIGNMENT:  # a store clips in units of 16 bytes
            return f"the rows of {operand.name} are no multiple of 16 bytes"
    if TensorMapSpec(0, size, (1, 1), (pitch * size,), (GLOBAL_ALIGNMENT, 1)).broken_rule():
        return f"the rows of {operand.name} are {pitch * size} bytes apart, which is no multiple of 16 below 2⁴⁰"
    return operand.misaligned()
