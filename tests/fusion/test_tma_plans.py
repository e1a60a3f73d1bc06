import math
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kgauge as kg
from kgauge.fusion.ir.layout import Layout, Operand, simplify
from kgauge.fusion.schedule import tma
from kgauge.fusion.schedule.base import Ineligible, Knobs
from kgauge.runtime import dtypes
from kgauge.runtime.arrays.view import contiguous_strides
from kgauge.runtime.device import H100, H200


def plan_of(*arrays):
    return kg.fuse(lambda *xs: math.prod(xs), schedule="tma").plan(*arrays, target="H100")


@pytest.mark.parametrize(
    ("count", "shape", "dtype", "domain", "tile", "block", "width"),
    [
        (1, (2048,), torch.float32, (4, 512), (4, 256), (32, 4), 4),
        (1, (17, 16), torch.float32, (2, 136), (2, 64), (32, 2), 4),
        (1, (17, 16), torch.bfloat16, (17, 16), (17, 8), (8, 16), 8),
        (2, (8192, 8192), torch.bfloat16, (131072, 512), (4, 256), (32, 4), 8),
        (1, (2**20 + 8,), torch.float32, (43691, 24), (85, 12), (12, 10), 4),
    ],
)
def test_worked_plans(count, shape, dtype, domain, tile, block, width):
    plan = plan_of(*(torch.empty(shape, dtype=dtype) for _ in range(count)))
    assert (plan.tma_domain_outer, plan.tma_domain_inner) == domain
    assert (plan.tma_tile_outer, plan.tma_tile_inner) == tile
    assert (plan.block, plan.vector_width) == (block, width)


def test_no_eligible_input_is_an_error_and_no_division_by_zero():
    with pytest.raises(kg.ScheduleError, match="input 0 is broadcast"):
        plan_of(torch.empty(64, 1), torch.empty(1, 64))


def test_the_outer_tile_is_never_zero():
    assert tma.tma_tile(tma.TmaDomain(4, 512), elements_per_block=100, narrowest_bytes=4) == (1, 256)


def test_a_box_row_is_a_multiple_of_16_bytes(device):
    x, bias = torch.randn(1024, 12, device=device), torch.randn(12, device=device)
    assert plan_of(x, bias).tma_tile_inner == 4
    assert torch.equal(kg.fuse(torch.add, schedule="tma")(x, bias), x + bias)


def test_a_misaligned_input_is_loaded_the_ordinary_way():
    assert plan_of(torch.empty(2049)[1:], torch.empty(2048))._shape.staged == (1,)


def test_auto_says_why():
    plan = kg.fuse(torch.neg).plan(torch.empty(4096), target="H100")
    assert (plan.schedule, plan.tma_tile_inner) == ("vector", None)
    assert "contiguous" in plan.reason


EXTENTS = st.sampled_from([1, 2, 3, 4, 8, 12, 16, 17, 24, 48, 250, 256, 512, 520, 4099, 2**16, 2**20 + 8, 2**31, 2**33])
DTYPES = st.sampled_from(list(dtypes.BY_NAME.values()))


@st.composite
def operands(draw, name, shape, plain):
    dtype = draw(DTYPES)
    padding = 0 if plain else draw(st.sampled_from([0, 0, 1, 16, 2**41]))
    strides = contiguous_strides((*shape[:-1], shape[-1] + padding))
    if not plain:
        strides = tuple(stride * draw(st.sampled_from([1, 1, 1, 1, 0, -1, 2])) for stride in strides)
    return Operand(name, dtype, strides, 0 if plain else draw(st.sampled_from([0, 0, 0, dtype.itemsize, 8])))


@st.composite
def layouts(draw):
    shape = tuple(draw(st.lists(EXTENTS, min_size=1, max_size=3)))
    inputs = tuple(draw(operands(f"input {k}", shape, draw(st.booleans()))) for k in range(draw(st.integers(1, 4))))
    return simplify(Layout(shape, inputs, (draw(operands("output", shape, True)),)))


@st.composite
def eligible_layouts(draw):
    """One input is aligned, with rows of two or more 32-byte tiles. The other operands are anything."""
    rows = draw(st.lists(st.sampled_from([1, 2, 3, 17, 250, 520, 4099]), max_size=2))
    shape = (*rows, 32 * draw(st.sampled_from([2, 3, 5, 8, 16, 17, 33, 2**11 + 1])))
    padded = (*rows, shape[-1] + draw(st.sampled_from([0, 0, 16, 4096])))
    inputs = [draw(operands(f"input {k}", shape, draw(st.booleans()))) for k in range(draw(st.integers(0, 3)))]
    inputs.insert(draw(st.integers(0, len(inputs))), Operand("input", draw(DTYPES), contiguous_strides(padded), 0))
    return simplify(Layout(shape, tuple(inputs), (draw(operands("output", shape, True)),)))


@settings(max_examples=600)
@given(eligible_layouts(), st.sampled_from([H100, H200]), st.booleans())
def test_an_eligible_layout_has_a_plan_within_the_hardwares_limits(layout, device, tma_store):
    assert_within_limits(tma.plan(layout, device, Knobs(tma_store=tma_store)), layout)


@settings(max_examples=600)
@given(layouts(), st.sampled_from([H100, H200]), st.booleans())
def test_any_layout_has_such_a_plan_or_a_refusal_that_is_true(layout, device, tma_store):
    try:
        plan = tma.plan(layout, device, Knobs(tma_store=tma_store))
    except Ineligible as refusal:
        assert is_true(str(refusal), layout), refusal
    else:
        assert_within_limits(plan, layout)


def is_true(refusal, layout):
    """A refusal is about the sizes, or about the first input."""
    first, quantum = layout.inputs[0], 32 // layout.narrowest_bytes
    if found := re.match(r"the element count, (\d+),", refusal):
        return int(found[1]) == layout.count and (layout.count % quantum != 0 or layout.count <= quantum)
    if found := re.match(r"a domain of (\d+) × (\d+) is past", refusal):
        outer, inner = map(int, found.groups())
        return outer * inner == layout.count and max(outer, inner) >= 2**31
    if found := re.match(r"the rows of input 0 are (\d+) bytes apart", refusal):
        pitch = int(found[1])
        return pitch == first.strides[-2] * first.dtype.itemsize and (pitch % 16 != 0 or pitch >= 2**40)
    if refusal == "the rows of input 0 do not follow one another at one pitch":
        pitch = first.strides[-2]
        evenly = tuple(pitch * stride for stride in contiguous_strides(layout.shape[:-1]))
        return pitch < layout.shape[-1] or first.strides[:-1] != evenly
    return {
        "input 0 is broadcast": 0 in first.strides,
        "input 0 is not contiguous along the output's fastest axis": first.strides[-1] != 1,
        f"input 0 starts {first.misalignment} bytes past a 16-byte boundary": first.misalignment > 0,
    }.get(refusal, False)


def assert_within_limits(plan, layout):
    assert plan.tensor_maps
    assert 1 <= math.prod(plan.block) <= 1024
    assert plan.tiling["tma_domain_outer"] * plan.tiling["tma_domain_inner"] == layout.count
    assert plan.tiling["tma_tile_inner"] % plan.vector_width == 0
    for index, spec in zip(plan.staged, plan.tensor_maps, strict=True):
        assert layout.operands[index].misalignment == 0
        assert all(1 <= extent < 2**31 for extent in spec.extents)
        assert all(stride % 16 == 0 and 0 < stride < 2**40 for stride in spec.stride_bytes)
        assert all(1 <= extent <= 256 for extent in spec.box)
        assert spec.box[0] * spec.itemsize % 16 == 0
        assert plan.tiling["slot_elements"] * spec.itemsize % 128 == 0
        assert spec.box_bytes <= plan.tiling["slot_elements"] * spec.itemsize
