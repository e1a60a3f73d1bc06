"""What `fuse` promises about calls: scalars, views, out=, rounding, and when it compiles."""

import collections
import math
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import kgauge as kg
from kgauge.fusion.launch import specializer
from kgauge.runtime.registry import platform_on


def compiled_kernels(array):
    return len(platform_on(array.get_device())._functions)


def test_a_misaligned_view_is_right_and_takes_no_tma(device):
    x, add_one = torch.arange(1025.0, device=device), lambda x: x[1:] + 1
    assert torch.equal(kg.fuse(add_one)(x), x[1:] + 1)
    with pytest.raises(kg.ScheduleError, match="input 0 starts 4 bytes past a 16-byte boundary"):
        kg.fuse(add_one, schedule="tma")(x)


@pytest.mark.parametrize("schedule", ["auto", "tma"])
def test_an_empty_array_launches_nothing(backend, schedule):
    fused, x = kg.fuse(lambda x: x + 1, schedule=schedule), backend.put(np.zeros((1, 0, 3), "f"))
    assert tuple(fused(x).shape) == (1, 0, 3)
    assert fused.plan(x).grid == 0


def test_maximum_keeps_nan_and_integer_division_floors(device):
    nan, one = torch.tensor([math.nan], device=device), torch.tensor([1], device=device)
    assert kg.fuse(lambda x: torch.maximum(x, torch.tensor(1.0)))(nan).isnan()
    assert kg.fuse(lambda x: x // -2)(one) == -1


def test_a_cast_to_bfloat16_and_back_keeps_its_rounding(device):
    x = torch.linspace(1, 2, 100, device=device)
    assert torch.equal(kg.fuse(lambda x: x.bfloat16().float())(x), x.bfloat16().float())


def test_intermediates_round_once_unless_a_comparison_or_the_user_asks(device):
    a, b, c = torch.randn(3, 4096, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)

    def function(a, b, c):
        y = a * b + c
        return y, y > 0.3, (y * 9).floor(), y.float()

    once, eager = kg.fuse(function)(a, b, c), function(a, b, c)
    assert torch.equal(once[0], (a.float() * b.float() + c.float()).bfloat16())
    assert not torch.equal(once[0], eager[0])
    assert all(map(torch.equal, once[1:], eager[1:]))
    assert all(map(torch.equal, kg.fuse(function, rounding="eager")(a, b, c), eager))


def test_writing_over_a_transposed_input(backend):
    x = backend.put(np.arange(10000).reshape(100, 100))
    assert kg.fuse(lambda x: x + x.T)(x, out=x) is x
    assert backend.get(x).sum() == 99990000


@pytest.mark.parametrize("shift", [-5, 0, 1, 4096])
def test_out_may_overlap_an_input_anywhere(backend, shift):
    memory = backend.put(np.arange(9000, dtype="f"))
    kg.fuse(lambda x: x * 2)(memory[8 : 8 + 4096], out=memory[8 + shift : 8 + shift + 4096])
    np.testing.assert_array_equal(backend.get(memory)[8 + shift :][:4096], 2 * np.arange(8, 8 + 4096))


def test_outs_may_swap_inputs_and_differ_in_shape(backend):
    a, b, c = (backend.put(np.full(shape, value, "f")) for shape, value in (((3, 4), 1), ((3, 4), 2), (4, 3)))
    kg.fuse(lambda a, b, c: (c * 10, b + c, a))(a, b, c, out=(c, a, b))
    assert [backend.get(x).max() for x in (a, b, c)] == [5, 1, 30]


def test_the_other_half_of_a_row_needs_no_temporary(monkeypatch):
    from kgauge.fusion.launch.binding import Binding

    monkeypatch.delattr(Binding, "_detour")
    x = np.ones((4, 16), "f")
    kg.fuse(lambda x: x * 3)(x[:, :8], out=x[:, 8:])
    assert x.sum() == 4 * 8 * 4


def test_math_on_a_number_is_redone_without_a_new_trace(monkeypatch):
    root, traces = math.sqrt, []
    monkeypatch.setattr(
        specializer,
        "record",
        lambda *args, real=specializer.record, **kwargs: traces.append(1) or real(*args, **kwargs),
    )

    def corrected(x, step):
        return x / root(1 - 0.999**step) * math.cos(math.pi * step / 50)

    fused, x = kg.fuse(corrected), torch.linspace(-1, 1, 8)
    for step in range(2, 8):
        torch.testing.assert_close(fused(x, step), corrected(x, step))
    assert len(traces) == 1 and root is math.sqrt and math is sys.modules["math"]
    with pytest.raises(kg.FuseError, match="math domain error"):
        fused(x, -1)


def test_scalars_and_sizes_do_not_recompile(device):
    def step(x, rate, count, scale=None):
        return (x * (1 - rate**count) + torch.clamp(x, max=rate) / x.shape[0]).add(
            x, alpha=math.sqrt(rate) if scale else 2
        )

    fused, counts = kg.fuse(step), []
    for scale in (None, True):
        for size, rate, count in ((8, 0.5, 1), (1001, 0.25, 2), (1, 0.0, 3), (4096, 2.0, 2)):
            x = torch.linspace(-1, 1, size, device=device)
            torch.testing.assert_close(fused(x, rate, count=count, scale=scale), step(x, rate, count, scale))
            counts.append(compiled_kernels(x))
    assert len(set(counts[:4])) == len(set(counts[4:])) == 1


def test_a_branch_on_a_scalar_follows_its_value():
    fused, x = kg.fuse(lambda x, k: x + k if k > 0 else x * k), np.full(2, 3.0)
    assert [fused(x, k)[0] for k in (1.0, -2.0, 2.0)] == [4, -6, 5]


def test_a_scalar_past_the_dtypes_range_does_what_the_library_does():
    less, x = kg.fuse(lambda x, k: x < k), np.array([50], np.uint8)
    assert [less(x, k)[0] for k in (60, 300, -1)] == [True, True, False]
    add = kg.fuse(lambda x, k: x + k)
    assert add(x, 1) == 51
    with pytest.raises(kg.FuseError, match="out of bounds"):
        add(x, 300)
    assert add(torch.ones(1), 2.0) == 3
    assert add(torch.ones(1), 1e300) == math.inf


def test_numpy_scalars_keep_their_dtype():
    fused, x = kg.fuse(lambda x, k: x * k), np.ones(2, np.float32)
    assert [(y.dtype, y[0]) for y in (fused(x, np.float64(2)), fused(x, np.float64(3)), fused(x, 4.0))] == [
        ("d", 2),
        ("d", 3),
        ("f", 4),
    ]
    assert type(fused(np.array(2.0), 2)) is np.float64


GAIN = 2.0


def amplify(x):
    return x * GAIN


def test_values_read_from_outside_are_never_stale(monkeypatch):
    x, settings, slope = torch.full((2,), -1.0), {"shift": 1, "table": torch.ones(2)}, torch.nn.LeakyReLU(0.5)
    offset = 0
    fused = kg.fuse(lambda x: amplify(slope(x)) + settings["shift"] + offset)
    assert fused(x)[0] == 0
    monkeypatch.setitem(globals(), "GAIN", 4.0)
    assert fused(x)[0] == -1
    before = compiled_kernels(x)
    settings["shift"], slope.negative_slope, offset = 10, 0.25, 100
    assert fused(x)[0] == 109
    assert compiled_kernels(x) == before


def test_common_subexpressions_are_shared_and_dead_ones_dropped():
    def function(x, unused):
        torch.cos(unused)
        return x.exp() + x.exp()

    source = kg.fuse(function).plan(torch.ones(4), torch.ones(4)).source
    assert (source.count("exp("), source.count("cos("), "INPUTS = 1" in source) == (1, 0, True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.silu(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :],
        lambda x: torch.mul(*x.chunk(2, -1)),
        lambda x: torch.split(x, [1, 5], 1)[1] + x.split(5, dim=1)[1],
        lambda x: x.unsqueeze(0) * x[:, None, 1::3][..., :1],
        lambda x: (x * 2).T[1:] - x.t()[-1],
        lambda x: x[2].view(1, -1).expand(3, -1) + x.narrow(0, 1, 3),
        lambda x: x[0].to(x.double()) + 1,
        lambda x: F.prelu(x[None] - 1, x[:, 0]) + x.new_tensor(2.0) * x.new_ones(()),
        lambda x: F.glu(x).permute(1, 0),
        lambda x: torch.nn.SiLU(inplace=True)(x + 1).mul_(2),
    ],
)
def test_views_are_one_kernel(function):
    x = torch.arange(24.0).reshape(4, 6) / 9
    torch.testing.assert_close(kg.fuse(function)(x), function(x))
    assert len(kg.fuse(function).plan(x).kernels) == 1


def test_numpy_views():
    def function(x):
        first, second = np.split(x, 2, axis=-1)
        return np.expand_dims(first, 0)[:, ::-1] * second.T.transpose()

    x = np.arange(24.0).reshape(4, 6)
    np.testing.assert_array_equal(kg.fuse(function)(x), function(x), strict=True)


@pytest.mark.parametrize(
    "function", [lambda a, b: a + b, lambda a, b: b * a.T.T, lambda a, b: a.T + 1, lambda a, b: a[:, ::2] * 2]
)
def test_results_have_eagers_layout(backend, function):
    a, b = backend.put(np.ones((6, 4), "f")).T, backend.put(np.ones((4, 6), "f"))
    strides = [x.stride() if torch.is_tensor(x) else x.strides for x in (kg.fuse(function)(a, b), function(a, b))]
    assert strides[0] == strides[1]


def test_structures_decorators_and_nesting():
    Pair = collections.namedtuple("Pair", "low high")

    @kg.fuse(schedule="strided")
    def bounds(x):
        """One below and one above."""
        return Pair(x - 1, x + 1)

    x = np.zeros(2)
    assert (bounds(x).high[0], bounds.__doc__) == (1, "One below and one above.")
    assert kg.fuse(lambda x: {"width": bounds(x).high - bounds(x).low})(x)["width"][0] == 2


def test_a_functions_name_stays_out_of_the_code():
    def function(x):
        return x + 1

    function.__name__ = '"); */ évil\n#error'
    assert kg.fuse(function)(np.zeros(1))[0] == 1


def test_eight_dimensions_work_and_nine_are_refused():
    fused = kg.fuse(lambda a, b: a + b)
    a = np.arange(2.0**9).reshape((2,) * 9)
    np.testing.assert_array_equal(fused(a[0], a[0].T), a[0] + a[0].T)
    with pytest.raises(kg.FuseError, match="9 dimensions after merging; the limit is 8"):
        fused(a, a.T)


def test_offsets_past_32_bits():
    memory = np.zeros(2**32 + 64, np.uint8)  # only the touched pages take room
    rows = np.lib.stride_tricks.as_strided(memory, (3, 64), (2**31, 1))
    rows[:] = np.arange(3 * 64).reshape(3, 64)
    for schedule in ("vector", "strided", "tma"):
        np.testing.assert_array_equal(kg.fuse(lambda x: x + 1, schedule=schedule)(rows), rows + 1)


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", ["vector", "tma", "bulk", "strided", "transpose"])
def test_more_than_2_to_the_32_elements(schedule):
    a = torch.randint(0, 100, (2**16 + 1, 2**16), dtype=torch.int8, device="cuda")
    b = a.view(2**16, 2**16 + 1).T if schedule == "transpose" else a
    assert torch.equal(kg.fuse(lambda a, b: a + b + 1, schedule=schedule)(a, b), (a + b).add_(1))
    torch.cuda.empty_cache()


def test_a_repeated_call_notices_every_change_of_its_arguments(device):
    def function(a, b):
        return a / b

    fused, memory = kg.fuse(function), torch.arange(1.0, 130, device=device)
    a = memory[:64].view(8, 8)
    for b in (a.T, memory[1:65].view(8, 8), a.double(), a[0], a.int(), 2.0, torch._neg_view(a).resolve_neg()):
        for other in (a, a, b):
            torch.testing.assert_close(fused(a, other), function(a, other))
        fused._forget()
    fused(a, a)
    assert fused(a, a.clone().requires_grad_()).requires_grad
    fused._forget()
    fused(a, a)
    with pytest.raises(kg.InputError, match="negated view"):
        fused(a, torch._neg_view(a))


def test_stand_ins_pass_for_the_types_they_stand_for(backend):
    x = backend.put(np.ones(2, "f"))
    kind = type(x)

    def function(x, bias):
        return x + bias * 10 if isinstance(bias, kind) else x + bias if isinstance(bias, float) else x

    assert [backend.get(kg.fuse(function)(x, bias))[0] for bias in (x, 2.0, None)] == [11, 3, 1]
