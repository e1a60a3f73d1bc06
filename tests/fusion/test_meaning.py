"""A fused function gives what the plain one gives: its values, its gradients and the changes to its arguments."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import kgauge as kg
from kgauge.runtime.registry import platform_on

from processes import run_python


def assert_as_eager(function, *args, fused=None):
    mine, theirs = ([x.clone() if torch.is_tensor(x) else x for x in args] for _ in range(2))
    torch.testing.assert_close(((fused or kg.fuse(function))(*mine), mine), (function(*theirs), theirs))


@pytest.mark.parametrize("alias", [torch.Tensor.float, torch.Tensor.contiguous, torch.Tensor.detach, F.dropout1d])
@pytest.mark.parametrize("of_input", [False, True])
def test_a_write_through_an_alias_is_seen(alias, of_input):
    def function(x):
        y = x if of_input else x * 2
        z = alias(y, training=False) if alias is F.dropout1d else alias(y)
        z += 1
        return y + 0

    assert_as_eager(function, torch.arange(8.0).view(2, 4))


def shift_rows(x, y):
    x[1:] = x[:-1].clone()
    x[0] = 0


def swap(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)


def masked(x, y):
    x[x > y] = -1
    torch.add(x, y, out=y)


@pytest.mark.parametrize("function", [shift_rows, swap, masked, lambda x, y: x.copy_((x + y).T)])
def test_writes_that_cross_their_own_reads(device, function):
    assert_as_eager(function, *torch.randn(2, 70, 70, generator=torch.Generator().manual_seed(0)).to(device))


def test_a_write_to_part_of_an_argument_touches_only_that_part():
    def append(cache, row, position):
        cache[:, position] = row * 2

    cache, row, fused = torch.zeros(3, 500, 8), torch.ones(3, 8), kg.fuse(append)
    for position in (0, 7, 499):
        assert_as_eager(append, cache, row, position, fused=fused)
    (plan,) = fused.plan(cache, row, 7).kernels
    assert plan._shape.layout.count == row.numel()


def test_a_changed_argument_is_returned_as_itself(backend):
    def step(x, y):
        x += y
        return x, x * 2

    x, y = backend.put(np.ones(4, "f")), backend.put(np.ones(4, "f"))
    same, doubled = kg.fuse(step)(x, y)
    assert same is x
    assert (backend.get(x).tolist(), backend.get(doubled).tolist()) == ([2] * 4, [4] * 4)


def test_arguments_that_share_memory_with_a_written_one():
    def function(x, y):
        x += 1
        return x * y

    fused, x = kg.fuse(function), torch.ones(4, 8)
    assert fused(x, x).unique().tolist() == [4]
    assert fused(x[:, :4], x[:, 4:]).unique().tolist() == [6]
    with pytest.raises(kg.InputError, match="argument 0 and argument 1 share memory"):
        fused(x[:, :4], x[:, 2:6])


def test_numpy_aliases_and_scalars():
    def function(x):
        view, first = x.astype(x.dtype, copy=False).reshape(2, -1).T, x[0]
        view[::2] += 1
        first += 10
        return np.concatenate([np.flip(x), x.reshape(2, -1).T.flatten() * first])

    mine, theirs = np.arange(8.0), np.arange(8.0)
    np.testing.assert_array_equal(kg.fuse(function)(mine), function(theirs))
    np.testing.assert_array_equal(mine, theirs)


class RoundThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


def by_a_constant(x):
    with torch.no_grad():
        scale = x.abs() + 1
    return x / scale


def hooked(x):
    y = x * 2
    y.register_hook(lambda gradient: gradient * 5)
    return y + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: RoundThrough.apply(x * 4) / 4,
        by_a_constant,
        hooked,
        lambda x: torch.atan2(x, x.detach()),
        lambda x: torch.xlogy(x, x.detach()),
        lambda x: x[[2, 0, 2]] * x,
        lambda x: F.pad(x[None], (2, 1), mode="reflect").lgamma(),
    ],
)
def test_gradients_are_eagers(device, function):
    x = torch.tensor([0.0, 1.0, 2.3], device=device, requires_grad=True)
    got, want = (torch.autograd.grad(f(x).sum(), x) for f in (kg.fuse(function), function))
    torch.testing.assert_close(got, want, equal_nan=True)


def test_a_function_may_turn_gradients_on():
    x = torch.ones(2, requires_grad=True)
    with torch.no_grad():
        y = kg.fuse(torch.enable_grad()(lambda x: x * 3))(x)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [3, 3]


def test_a_leaf_may_be_changed_only_without_gradients():
    step, x = kg.fuse(lambda x: x.mul_(2)), torch.ones(2, requires_grad=True)
    with pytest.raises(kg.FuseError, match="leaf"):
        step(x)
    with torch.no_grad():
        assert step(x).tolist() == [2, 2]
    assert x.is_leaf


def test_a_backward_pass_that_eager_refuses_fails_only_when_it_is_run():
    y = kg.fuse(lambda x: x.exp().add_(1))(torch.zeros(2, requires_grad=True))
    assert y.tolist() == [2, 2]
    with pytest.raises(kg.FuseError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("shape", [(5, 6, 2), (6, 5, 2), (5, 5, 4)])
@pytest.mark.parametrize("function", [lambda x, y: x.clone(), torch.add, lambda x, y: F.logsigmoid(x)])
def test_a_result_of_sliding_windows_has_eagers_layout(device, shape, function):
    x = torch.rand(64, device=device).as_strided(shape, (1, 1, 7))
    for y in (torch.rand(shape, device=device), torch.rand(shape[::-1], device=device).permute(2, 1, 0)):
        torch.testing.assert_close(kg.fuse(lambda x, y: function(x, y))(x, y), function(x, y), check_stride=True)


@pytest.mark.parametrize("operator", [torch._softmax_backward_data, torch._log_softmax_backward_data])
def test_a_softmax_and_its_gradient_need_one_dtype(operator):
    with pytest.raises(kg.KgaugeError, match="float32, but the result that it belongs to is float16"):
        kg.fuse(lambda g, y: operator(g, y, 0, torch.float16))(torch.ones(4), torch.ones(4).half())


def test_saved_tensors_may_come_back_with_other_strides(device):
    x = torch.arange(12.0, device=device).view(3, 4).T.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        y = kg.fuse(lambda x: x * x)(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * x)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x, k: x * k if type(k) is float else x + k, [5.0, 2, 3.0]),
        (lambda x, k: x * {"1": 10}.get(str(k), 0), [1, 2]),
        (lambda x, k: x * len(f"{k}"), [1, 100]),
        (lambda x, k: x.roll(k) * k, [1, 2]),
        (lambda x, k: x * torch.tensor(k), [1.5, 2.5]),
        (lambda x, k: x.add(x, alpha=k) ** k, [1, 3, 0, 2]),
        (lambda x, k: torch.lerp(x, x * 3, k), [0.25, 0.75]),
    ],
)
def test_what_a_function_does_with_a_number_is_followed(function, values):
    fused, x = kg.fuse(function), torch.tensor([0.5, 2.0, 3.0], requires_grad=True)
    for k in values:
        got, want = fused(x, k), function(x, k)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))


def test_arithmetic_on_a_number_is_not_traced_again():
    def step(x, g, rate):
        return x.mul(1 - rate * 0.1).addcmul(g, g, value=-rate).clamp(max=rate)

    fused, x = kg.fuse(step), torch.ones(4)
    for rate in (0.5, 0.25, 0.125):
        assert_as_eager(step, x, x * 2, rate, fused=fused)
    assert len(fused._runners) == 1


def test_the_identity_of_arguments_is_followed(backend):
    fused = kg.fuse(lambda x, other: x * 2 if x is other else x + other * 3)
    x, y = backend.put(np.ones(2, "f")), backend.put(np.ones(2, "f"))
    assert [backend.get(fused(x, other))[0] for other in (y, x, y, x)] == [4, 2, 4, 2]


def test_an_arguments_class_is_followed_or_refused():
    fused = kg.fuse(lambda x: x * (2 if isinstance(x, torch.nn.Parameter) else 3))
    assert [fused(x).item() for x in (torch.ones(1), torch.nn.Parameter(torch.ones(1), False))] == [3, 2]
    with pytest.raises(kg.FuseError, match="Use isinstance"):
        kg.fuse(lambda x: x * (2 if type(x) is torch.Tensor else 3))(torch.ones(1))


def test_autocast_and_inference_mode_take_torchs_own_paths(device):
    def function(x, w):
        return F.prelu(x.reshape(1, -1).contiguous(), w).to(torch.half).square()

    for mode in (torch.autocast(device, torch.bfloat16), torch.inference_mode()):
        with mode:
            assert_as_eager(function, -torch.ones(2, device=device), torch.full((2,), 0.5, device=device))


def test_tensors_that_come_from_numbers_alone_have_values():
    def function(x):
        scale = float(torch.full((), 4.0).sqrt()) + torch.tensor([1.0, 2.0]).sum().item()
        return x * scale + torch.tensor([1, 2, 3]) if torch.ones(1) else x

    assert_as_eager(function, torch.ones(3))


@pytest.mark.gpu
def test_a_0d_cpu_tensor_is_a_number_beside_gpu_tensors():
    def function(x, step):
        return x * (1 - 0.9**step) + step

    fused, x, step = kg.fuse(function), torch.ones(64, device="cuda", dtype=torch.half), torch.tensor(1.0)
    fused(x, step)
    compiled = len(platform_on(0)._functions)
    for _ in range(2):
        assert_as_eager(function, x, step.add_(1), fused=fused)
    assert len(platform_on(0)._functions) == compiled


@kg.fuse(schedule="strided")
def doubled(x):
    return x * 2


class Scale(torch.nn.Module):
    plain = kg.fuse(lambda x: x + 1)

    def __init__(self, factor):
        super().__init__()
        self.factor, self.weight = factor, torch.nn.Parameter(torch.ones(2))
        self.register_buffer("calls", torch.zeros(()))

    @kg.fuse
    def forward(self, x):
        self.calls += 1
        return RoundThrough.apply(self.weight) * x * self.factor


def test_a_method_has_its_modules_tensors_as_inputs(device):
    first, second, x = Scale(3.0).to(device), Scale(5.0).to(device), torch.ones(2, device=device)
    assert (first(x).tolist(), second(x).tolist(), first.plain(x).tolist()) == ([3, 3], [5, 5], [2, 2])
    first(x).sum().backward()
    assert (first.weight.grad.tolist(), first.calls.item(), second.weight.grad) == ([3, 3], 2, None)
    first.weight = torch.nn.Parameter(x * 2)
    assert first(x).tolist() == [6, 6]
    assert first.double()(x).dtype == torch.float64


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_and_pickles_work_on_their_own(duplicate):
    x, module = torch.ones(2), Scale(3.0)
    module(x)
    other = duplicate(module)
    other.factor = 7.0
    assert (other(x).tolist(), module(x).tolist()) == ([7, 7], [3, 3])
    assert (duplicate(doubled)(x).tolist(), duplicate(doubled).plan(x).schedule) == ([2, 2], "strided")
    assert duplicate(kg.fuse(torch.nn.PReLU(init=0.5)))(-x).tolist() == [-0.5, -0.5]


def test_modules_writes_and_dropout_inside_torch_compile(device):
    def residual(x, y):
        x += F.dropout(y * y, 0.5)

    def model(x):
        y = x * 1
        fused(y, layer(x))
        return y

    torch._dynamo.reset()
    layer, fused = kg.fuse(prelu := torch.nn.PReLU(init=2.0).to(device)), kg.fuse(residual)
    x = torch.full((400,), -1.0, device=device, requires_grad=True)
    y = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    y.sum().backward()
    kept = y.detach() != -1
    assert 140 < kept.sum() < 260
    assert torch.equal(y.detach(), torch.where(kept, 7.0, -1.0))
    assert torch.equal(x.grad, torch.where(kept, -15.0, 1.0))
    assert prelu.weight.grad.item() == 8 * kept.sum()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_mask_again(device, reentrant):
    fused, x = kg.fuse(lambda x: F.dropout(x * x, 0.5)), torch.ones(999, device=device, requires_grad=True)
    y = checkpoint(lambda x: fused(x) * 1, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y.detach())
    assert 400 < y.count_nonzero() < 600


def test_a_forward_call_loads_neither_dynamo_nor_sympy():
    code = """
import sys, torch, kgauge as kg
x = torch.ones(2, 4, requires_grad=True)
kg.fuse(lambda x, k: torch.cat(x.chunk(2, -1)).T.sin() * k)(x, 2.0)
print([name for name in ("torch._dynamo", "sympy") if name in sys.modules])
"""
    done = run_python("-c", code)
    assert done.stdout == "[]\n", done.stderr


def test_a_kernels_lines_are_the_users():
    def function(x):
        y = x.sin()
        return y * 3

    first, x = function.__code__.co_firstlineno, torch.ones(4)
    lines = kg.fuse(function).plan(x, target="H100").source.splitlines()
    before = {word: lines[next(k for k, line in enumerate(lines) if word in line) - 1] for word in ("= sin(", " * v")}
    assert before == {"= sin(": f'#line {first + 1} "{__file__}"', " * v": f'#line {first + 2} "{__file__}"'}
