"""Model code as it is normally written: RoPE, dropout, FP8, gathers and optimisers."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats

import kgauge as kg
from kgauge.runtime.registry import platform_on


def random(device, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def rope_halves(x, cos, sin):
    a, b = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * cos + torch.cat((-b, a), -1) * sin


def rope_pairs(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def rope_partial(x, cos, sin):
    return torch.cat((rope_halves(x[..., :16], cos[..., :16], sin[..., :16]), x[..., 16:]), -1)


def rope_grouped(x, cos, sin):
    q, k = x.split((3, 1), 1)
    return rope_halves(q, cos, sin), rope_halves(k, cos, sin)


def rope_of_two_layouts(x, cos, sin):
    return x * cos + torch.cat((-x[..., 32:], x[..., :32].contiguous()), -1) * sin


@pytest.mark.parametrize("rope", [rope_halves, rope_pairs, rope_of_two_layouts, rope_partial, rope_grouped])
def test_rope_is_one_kernel_in_each_direction(device, rope, launches):
    x = random(device, 2, 5, 4, 64, dtype=torch.bfloat16).transpose(1, 2).requires_grad_()
    cos, sin = random(device, 2, 5, 64, dtype=torch.bfloat16)
    found = []
    for function in (kg.fuse(rope, rounding="eager"), rope):
        ys = ys if isinstance(ys := function(x, cos, sin), tuple) else (ys,)
        found.append((ys, [y.stride() for y in ys], torch.autograd.grad(ys, x, [y.detach() for y in ys])))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert launches == [f"kg_{rope.__name__}_vector", f"kg_{rope.__name__}_backward_vector"]


def test_interleaved_columns_move_as_whole_packs():
    x = torch.zeros(64, 128, dtype=torch.bfloat16)
    layout = kg.fuse(rope_pairs).plan(x, x[0], x[1], target="H100")._shape.layout
    assert [(operand.dtype.name, operand.strides[-1]) for operand in layout.operands] == [("uint32", 1)] * 4


def test_new_sizes_of_pieces_do_not_compile_again(device):
    fused, counts = kg.fuse(lambda x, c, s: F.pad(rope_halves(x, c, s), (8, 40))), []
    for rows, width in ((3, 32), (50, 128), (7, 48)):
        x, (cos, sin) = random(device, rows, width), random(device, 2, width)
        torch.testing.assert_close(fused(x, cos, sin), F.pad(rope_halves(x, cos, sin), (8, 40)))
        counts.append(len(platform_on(x.get_device())._functions))
    assert len(set(counts)) == 1


@pytest.mark.parametrize("shape", [(128, 192), (70, 33)])
def test_a_cast_to_fp8_with_its_transpose_reads_once(device, shape):
    def cast(x, scale):
        y = (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return y, y.t().contiguous()

    x, scale = random(device, *shape, dtype=torch.bfloat16), torch.tensor(90.0, device=device)
    for got, want in zip(kg.fuse(cast)(x, scale), cast(x, scale), strict=True):
        assert torch.equal(got.view(torch.uint8), want.view(torch.uint8)) and got.stride() == want.stride()
    (plan,) = kg.fuse(cast).plan(x, scale).kernels
    assert (plan.schedule, plan.vector_width, len(plan._shape.layout.inputs)) == ("transpose", 8, 2)


@pytest.mark.parametrize("columns", [64, 36])
def test_a_scale_for_each_row_does_not_narrow_the_packs_where_rows_are_whole(device, columns):
    x, scale = random(device, 9, columns, dtype=torch.half), random(device, 9, 1)
    fused = kg.fuse(lambda x, scale: (x * scale).half())
    assert torch.equal(fused(x, scale), (x * scale).half())
    assert fused.plan(x, scale).vector_width == (8 if columns == 64 else 4)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_a_gather_is_part_of_the_kernel(device, index_dtype):
    def function(x, cos, sin, positions):
        return rope_halves(x, cos[positions].unsqueeze(1), sin[positions].unsqueeze(1))

    args = random(device, 4, 3, 32), *random(device, 2, 9, 32), torch.tensor([8, 0, -2, 8]).to(device, index_dtype)
    torch.testing.assert_close(kg.fuse(function)(*args), function(*args))
    (plan,) = kg.fuse(function).plan(*args).kernels
    assert (plan.schedule, len(plan._shape.layout.indexes)) == ("vector", 1)


@pytest.mark.parametrize(("rows", "schedules"), [(8, ["strided"]), (1024, ["strided", "vector"])])
def test_what_a_large_mask_picks_for_each_column_is_picked_once(device, rows, schedules):
    def function(documents, queries, keys):
        return documents[queries][:, None] == documents[keys]

    documents, keys = torch.arange(1024, device=device) // 100, torch.randperm(1024, device=device)
    args = documents, keys[:rows].flip(0), keys
    assert torch.equal(kg.fuse(function)(*args), function(*args))
    assert [plan.schedule for plan in kg.fuse(function).plan(*args).kernels] == schedules


@pytest.mark.parametrize(("pick", "index"), [(lambda x, i: x[i], 3), (lambda x, i: x[i], -4), (F.embedding, -1)])
def test_an_index_out_of_range_is_an_error(pick, index):
    args = (torch.ones(3, 4), torch.tensor([0, index]))
    with pytest.raises(kg.DeviceError, match="index_is_in_range"):
        kg.fuse(pick)(*(args[::-1] if pick is F.embedding else args))


def test_a_reshape_that_strides_cannot_follow_goes_through_memory():
    def function(x):
        return (x.T * 2).contiguous().view(31, 37).T + 1

    x = random("cpu", 31, 37)
    assert torch.equal(kg.fuse(function)(x), function(x))
    assert len(kg.fuse(function).plan(x).kernels) == 2


def test_a_cat_of_many_arrays_takes_few_launches(device, launches):
    parts = [random(device, 3, 8 * n) for n in range(1, 13)]
    assert torch.equal(kg.fuse(lambda *xs: torch.cat(xs, 1) * 2)(*parts), torch.cat(parts, 1) * 2)
    assert len(launches) == 2


def test_philox_gives_the_published_bits(device):
    source = """#include <kgauge/pointwise/elements.cuh>
    __global__ void draw(int* out) { const kg::Pack bits = kg::philox(0, 0);
      for (int k = 0; k < 4; ++k) out[k] = bits.word[k]; }"""
    kg.Kernel(source, "draw").launch(1, 1, out := torch.zeros(4, dtype=torch.int32, device=device))
    # The first known answer of Random123's test vectors for Philox4x32-10.
    assert [word % 2**32 for word in out.tolist()] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_random_numbers_follow_the_seed_and_their_distributions(device):
    def draw(x):
        return (
            torch.rand_like(x),
            torch.rand_like(x),
            torch.randn_like(x),
            torch.randint_like(x, 3, 8),
            torch.rand_like(x, dtype=torch.bfloat16),
        )

    fused, x = kg.fuse(draw), torch.zeros(20_001, device=device)
    torch.manual_seed(1)
    first, second = fused(x), fused(x)
    torch.manual_seed(1)
    assert all(map(torch.equal, first, fused(x))) and not any(map(torch.equal, first, second))
    uniform, other, normal, whole, narrow = (values.cpu().double().numpy() for values in first)
    assert min(stats.kstest(uniform, "uniform").pvalue, stats.kstest(normal, "norm").pvalue) > 1e-4
    assert max(abs(np.corrcoef(a, b)[0, 1]) for a, b in ((uniform, other), (uniform[1:], uniform[:-1]))) < 0.035
    assert stats.chisquare(np.bincount(whole.astype(int))[3:]).pvalue > 1e-4 and set(whole) == {3, 4, 5, 6, 7}
    assert (narrow.min(), narrow.max()) == (0, 255 / 256)


def test_dropout_has_one_mask_whatever_reads_it(device, launches):
    def function(x, bias, residual):
        y = F.dropout(x + bias, 0.25)
        return y + residual, y.T[1:].contiguous()

    x, bias = torch.ones(101, 67, device=device, requires_grad=True), torch.full((67,), 2.0, device=device)
    total, turned = kg.fuse(function)(x, bias, torch.ones_like(x))
    assert torch.equal(total.T[1:] - 1, turned) and total.unique().tolist() == [1, 5]
    assert abs((total == 1).float().mean() - 0.25) < 0.025
    torch.testing.assert_close(torch.autograd.grad(total.sum(), x)[0], (total.detach() - 1) / 3)


def test_reseeding_inside_is_refused():
    with pytest.raises(kg.FuseError, match="manual_seed"):
        kg.fuse(lambda x: (torch.manual_seed(0), torch.rand_like(x))[1])(torch.ones(2))


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_afresh():
    fused, x, graph = kg.fuse(lambda x: F.dropout(x, 0.5)), torch.ones(4096, device="cuda"), torch.cuda.CUDAGraph()
    fused(x)
    with torch.cuda.graph(graph):
        y = fused(x)
    masks = [(graph.replay(), y.clone())[1] for _ in range(2)]
    assert 1800 < (masks[0] != masks[1]).sum() < 2300


def adamw(p, g, m, v, rate, step, beta1=0.9, beta2=0.999):
    p.mul_(1 - rate * 0.01)
    m.lerp_(g, 1 - beta1)
    v.mul_(beta2).addcmul_(g, g, value=1 - beta2)
    p.addcdiv_(m, (v.sqrt() / math.sqrt(1 - beta2**step)).add_(1e-8), value=-rate / (1 - beta1**step))


def test_foreach_is_torchs_adamw_in_few_launches(device, launches):
    shapes = [(n % 7 + 1, 3 * n + 1) for n in range(150)] + [(5000,)]
    params = [torch.nn.Parameter(random(device, *shape)) for shape in shapes]
    theirs = [torch.nn.Parameter(p.detach().clone()) for p in params]
    means, variances = ([torch.zeros_like(p) for p in params] for _ in range(2))
    fused, optimiser = kg.fuse(adamw), torch.optim.AdamW(theirs, 0.1)
    for step in (1, 2, 3):
        for p in theirs:
            p.grad = p.detach().cos() * step
        with torch.no_grad():
            assert fused.foreach(params, [p.grad for p in theirs], means, variances, 0.1, step=step) is None
        optimiser.step()
    torch.testing.assert_close(params, theirs)
    assert launches == ["kg_adamw_foreach"] * 9  # a launch has room for 74 items


def test_foreach_takes_any_items(device):
    memory = random(device, 200)
    xs = [
        memory[:64],
        memory[1:9],
        memory[::2],
        memory.view(10, 20).T,
        memory[:0],
        memory[0],
        memory.half(),
        memory[:8],
    ]
    for function in (lambda x, k: (x * k, x > 0), lambda x, k: (x.flatten()[:1] * x.numel() * k,)):
        for k in (2.0, torch.tensor(3.0, device=device), list(range(len(xs)))):
            expected = [function(x, k[at] if isinstance(k, list) else k) for at, x in enumerate(xs)]
            torch.testing.assert_close(kg.fuse(function).foreach(xs, k), expected)


def test_foreach_keeps_the_order_of_items_that_share_memory(backend):
    def accumulate(total, x):
        total += x

    total, ones = backend.put(np.zeros(8, "f")), [backend.put(np.ones(8, "f")) for _ in range(3)]
    kg.fuse(accumulate).foreach([total] * 3, ones)
    assert backend.get(total).tolist() == [3] * 8


def test_foreach_gives_gradients_and_separate_random_numbers(device):
    xs = [torch.ones(64, device=device, requires_grad=True) for _ in range(2)]
    sum(y.sum() for y in kg.fuse(lambda x: x * 3).foreach(xs)).backward()
    assert [x.grad.unique().item() for x in xs] == [3, 3]
    drawn = kg.fuse(torch.rand_like).foreach([x.detach() for x in xs])
    assert torch.cat(drawn).unique().numel() == 128


@pytest.mark.parametrize(("args", "message"), [(([], [1]), "0 and 1 items"), ((np.ones(1),), "there is none")])
def test_foreach_needs_lists_of_one_length(args, message):
    with pytest.raises(kg.InputError, match=message):
        kg.fuse(np.add).foreach(*args)


def test_every_new_kind_of_kernel_compiles_for_the_gpu():
    def function(x, positions):
        return F.pad(F.dropout(x[positions], 0.1) + torch.arange(8), (8, 0)), x.half().T.contiguous()

    for plan in kg.fuse(function).plan(torch.ones(32, 8), torch.tensor([1, 2]), target="H100").kernels:
        assert plan.kernel_name in plan.ptx
