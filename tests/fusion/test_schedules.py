from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import kgauge as kg
from kgauge.fusion.launch.calls import views_of
from kgauge.fusion.schedule.base import Knobs
from kgauge.runtime.arrays.view import ArrayView
from kgauge.runtime.dtypes import FLOAT32


def swiglu(a, b):
    return F.silu(a) * b


def mixed(a, b):
    return (a * 2 + b).float(), a > b


def halves(make):
    return make(37, 2 * 88).chunk(2, -1)


# Each layout, with the schedules that can take it. "auto" and "strided" take them all.
LAYOUTS = {
    "contiguous": (lambda make: (make(24, 512), make(24, 512)), "vector tma bulk"),
    "odd length": (lambda make: (make(4099), make(4099)), "vector bulk"),
    "tiny": (lambda make: (make(3), make(3)), "vector bulk"),
    "odd tile": (lambda make: (make(17, 16), make(17, 16)), "vector tma bulk"),
    "one offset": (lambda make: (make(4097)[1:], make(4096)), "vector tma bulk"),
    "both offset": (lambda make: (make(4101)[1:], make(4103)[3:]), "vector"),
    "bias": (lambda make: (make(70, 264), make(264)), "vector tma bulk"),
    "short bias": (lambda make: (make(1024, 24), make(24)), "vector tma bulk"),
    "odd bias": (lambda make: (make(32, 131), make(131)), "vector tma bulk"),
    "column": (lambda make: (make(33, 72), make(33, 1)), "vector tma bulk"),
    "0-d": (lambda make: (make(2048), make()), "vector tma bulk"),
    "halves": (halves, "vector tma"),
    "ragged rows": (lambda make: (make(19, 128)[:, :77], make(19, 77)), "vector tma bulk"),
    "channel bias": (lambda make: (make(3, 5, 48), make(5, 1)), "vector tma bulk"),
    "transposed": (lambda make: (make(136, 200), make(200, 136).T), "transpose tma bulk"),
    "batch transposed": (lambda make: (make(3, 67, 70), make(3, 70, 67).mT), "transpose bulk"),
    "channels last": (lambda make: (make(2, 9, 9, 40).permute(0, 3, 1, 2), make(2, 40, 9, 9)), "transpose tma bulk"),
    "every other": (lambda make: (make(40, 90)[::2, ::3], make(20, 1)), ""),
}
CASES = [(name, schedule) for name, (_, able) in LAYOUTS.items() for schedule in ("auto", "strided", *able.split())]


def maker(dtype, device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def assert_matches_eager(function, args, **options):
    fused = kg.fuse(function, rounding="eager", **options)
    results, expected = fused(*args), function(*args)
    torch.testing.assert_close(results, expected)
    for result, eager in zip(*([x] if torch.is_tensor(x) else x for x in (results, expected)), strict=True):
        assert result.stride() == eager.stride()


@pytest.mark.parametrize(("name", "schedule"), CASES)
def test_each_schedule_matches_eager_on_each_layout(device, name, schedule):
    assert_matches_eager(swiglu, LAYOUTS[name][0](maker(torch.bfloat16, device)), schedule=schedule)


@pytest.mark.parametrize(
    ("name", "schedule"), [case for case in CASES if case[1] != "strided" and case[0] != "odd tile"]
)
def test_mixed_dtypes_and_several_outputs(device, name, schedule):
    assert_matches_eager(mixed, LAYOUTS[name][0](maker(torch.float16, device)), schedule=schedule)


@pytest.mark.parametrize("packs", [2, 4])
@pytest.mark.parametrize("name", ["odd length", "bias", "odd bias", "halves"])
def test_a_thread_can_take_several_packs(device, name, packs):
    args = LAYOUTS[name][0](maker(torch.float32, device))
    fused = kg.Fused(swiglu, kg.fuse(swiglu, schedule="vector")._options._replace(knobs=Knobs(128, packs)))
    torch.testing.assert_close(fused(*args), swiglu(*args))


def test_light_work_takes_two_packs_where_that_makes_one_wave_of_the_same_kernel():
    sizes = [torch.empty(mib << 19, dtype=torch.bfloat16) for mib in (1, 4, 8, 16)]
    assert kg.fuse(torch.sin).plan(sizes[2], target="H100").grid == 2048
    plans = [kg.fuse(torch.sigmoid).plan(x, target="H100") for x in sizes]
    assert [(plan.block[0], plan.grid) for plan in plans] == [(128, 512), (256, 1024), (256, 1024), (256, 4096)]
    assert len({plan.source for plan in plans}) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("count", [(1 << 22) + 4099, (1 << 23) + 4099], ids=["two packs", "one pack"])
def test_light_work_is_right_at_each_size_of_launch(count):
    assert_matches_eager(torch.neg, (torch.randn(count, device="cuda", dtype=torch.bfloat16),))


@pytest.mark.parametrize("name", [name for name, schedule in CASES if schedule == "tma"])
def test_tma_can_store_too(device, name):
    assert_matches_eager(swiglu, LAYOUTS[name][0](maker(torch.float32, device)), schedule="tma", tma_store=True)


@pytest.mark.parametrize(
    ("name", "schedule", "reason"),
    [
        ("both offset", "bulk", "input 0 starts 4 bytes past a 16-byte boundary"),
        ("odd length", "tma", "4099, must be a multiple of 8"),
        ("contiguous", "transpose", "no input is contiguous along another axis"),
        ("transposed", "vector", "input 1 has a stride of 136"),
        ("halves", "bulk", "input 0 is not contiguous"),
    ],
)
def test_a_forced_schedule_that_cannot_apply_says_why(name, schedule, reason):
    with pytest.raises(kg.ScheduleError, match=f'Cannot use schedule "{schedule}": .*{reason}'):
        kg.fuse(swiglu, schedule=schedule)(*LAYOUTS[name][0](maker(torch.float32, "cpu")))


def off_boundary(dtype):
    """As weights are that were mapped from a file with a header of any length."""

    def make(*shape):
        values = maker(dtype, "cpu")(*shape)
        x = torch.frombuffer(bytearray(values.nbytes + 3), dtype=dtype, offset=3)
        assert x.data_ptr() % 2
        return x.view(shape).copy_(values)

    return make


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", ["odd length", "odd bias", "channel bias", "transposed", "every other"])
def test_host_arrays_may_start_inside_an_element(name, dtype):
    a, b = LAYOUTS[name][0](off_boundary(dtype))
    for schedule in ("auto", "strided"):
        assert_matches_eager(swiglu, (a, b), schedule=schedule)
        out = off_boundary(dtype)(*a.shape)
        assert torch.equal(kg.fuse(torch.add, schedule=schedule)(a, b, out=out), a + b)
    for axis in (0, -1):
        assert torch.equal(kg.fuse(lambda a, b, axis: (a + b).amax(axis))(a, b, axis), (a + b).amax(axis))


def test_a_gpu_array_that_starts_inside_an_element_is_refused():
    on_gpu = SimpleNamespace(name="cupy", view=lambda x: ArrayView(0x1002, (4,), (1,), FLOAT32, 0))
    with pytest.raises(kg.InputError, match=r"Argument 1 starts at 0x1002, .* 4 bytes"):
        views_of(SimpleNamespace(library=on_gpu), [2.0, np.ones(4)])


def test_negative_strides():
    a, b = np.arange(600, dtype="f").reshape(20, 30), np.arange(30, dtype="f")
    np.testing.assert_array_equal(kg.fuse(lambda a, b: a - b)(a[::-1], b[::-1]), a[::-1] - b[::-1])


def masked(x, scale, table, index):
    return (x / scale).to(x.dtype).tanh().tril(x.shape[-1] // 2) + table[index]


def masked_in_place(x, scale, table, index):
    return x.masked_fill_(torch.arange(x.shape[-1], device=x.device) % 3 == index[..., None], 0).mul_(scale)


@pytest.mark.parametrize("function", [masked, masked_in_place])
@pytest.mark.parametrize(("shape", "start"), [((3, 2048), 0), ((2, 3, 4099), 0), ((33, 2056), 1), ((2, 20_000), 8)])
def test_positions_do_not_narrow_the_packs_of_long_rows_or_change_a_bit(device, function, shape, start):
    def arguments():
        torch.manual_seed(0)
        x = torch.randn(*shape[:-1], start + shape[-1], device=device).bfloat16()[..., start:]
        table = torch.randn(3, shape[-1], device=device).bfloat16()
        return x, torch.rand(*shape[:-1], 1, device=device), table, torch.randint(3, shape[:-1], device=device)

    fused = kg.fuse(function)
    fused._options = fused._options._replace(one_size=True)
    plan = fused.plan(*arguments())
    assert (plan.schedule, plan.vector_width) == ("rows", 8)
    assert torch.equal(fused(*arguments()), kg.fuse(function, schedule="strided")(*arguments()))


@pytest.mark.parametrize("function", [lambda x, scale: (x * scale).to(x.dtype), lambda x, scale: x.tril()])
def test_longer_rows_do_not_compile_a_pointwise_function_again(function):
    fused, scale = kg.fuse(function), torch.empty(64, 1)
    arrays = (torch.empty(64, n, dtype=torch.bfloat16) for n in range(101, 40_000, 1010))
    assert len({fused.plan(x, scale, target="H100").source for x in arrays}) == 1
