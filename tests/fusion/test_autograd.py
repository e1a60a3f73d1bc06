import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import kgauge as kg

from torch_calls import CALLS


def leaves(device, *shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def gradients(function, args):
    results = function(*args)
    results = [x for x in (results if isinstance(results, tuple) else [results]) if x.requires_grad]
    weights = [torch.linspace(-1, 2, x.numel(), device=x.device).reshape(x.shape).to(x.dtype) for x in results]
    return torch.autograd.grad(
        results, [x for x in args if torch.is_tensor(x) and x.requires_grad], weights, allow_unused=True
    )


def differentiable_calls():
    found = {}
    for name, call in CALLS.items():
        with contextlib.suppress(RuntimeError, TypeError):
            gradients(call, leaves("cpu", 2, 2))
            if call(*leaves("cpu", 2, 2)).requires_grad:
                found[name] = call
    return found


DIFFERENTIABLE = differentiable_calls()
GROUPS = [list(DIFFERENTIABLE)[start::4] for start in range(4)]


def test_few_calls_are_left_out_as_having_no_gradient():
    assert len(DIFFERENTIABLE) > 0.7 * len(CALLS)


def on_own_rows(names):
    """One function for many operators. Each reads its own row, so that their gradients stay apart."""
    return lambda a, b: tuple(DIFFERENTIABLE[name](a[k], b[k]) for k, name in enumerate(names))


@pytest.mark.parametrize("names", GROUPS, ids=lambda names: names[0])
def test_every_gradient_matches_eager_and_finite_differences(device, names):
    function = on_own_rows(names)
    fused = kg.fuse(function, schedule="strided")

    # Kinks and ties, where only eager says which slope counts.
    a = torch.tensor([-3, -1, -0.5, 0.5, 1, 1, 2, 3, 6, 0.3, -7.5, 0], dtype=torch.float64, device=device)
    b = torch.tensor([2, -1, 0.7, 0.5, 1, 2, 2, -2, 1.5, 1.1, 0.4, 1.5], dtype=torch.float64, device=device)
    args = [x.repeat(len(names), 1).requires_grad_() for x in (a, b)]
    for got, want in zip(gradients(fused, args), gradients(function, args), strict=True):
        close = torch.isclose(got, want, rtol=1e-7, atol=1e-12) | ~torch.isfinite(want)
        assert close.all(), [
            (names[k], a[i].item(), b[i].item(), got[k, i].item(), want[k, i].item()) for k, i in (~close).nonzero()
        ]

    smooth = [torch.full((len(names), 12), value, dtype=torch.float64, device=device) for value in (0.37, 0.83)]
    smooth[0][[k for k, name in enumerate(names) if "cosh" in name]] += 1
    one_result = lambda a, b: torch.stack(fused(a, b))  # noqa: E731
    assert torch.autograd.gradcheck(
        one_result, [x.requires_grad_() for x in smooth], fast_mode=True, check_undefined_grad=False
    )


def gated(x):
    d = x.shape[-1] // 2
    return F.silu(x[..., :d]) * x[..., d:]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, bias, scale: F.gelu(x + bias) * scale, [(3, 5, 8), (8,), (5, 1)]),
        (gated, [(6, 16)]),
        (lambda x: x[1:] * x[:-1].tanh(), [(9,)]),
        (lambda x, y: (x[:, :3].exp() * y, y.sin()), [(4, 8), (3,)]),
        (lambda x, y: (x * x.T + y, x > 0, y.detach() * 2), [(5, 5), ()]),
        (lambda x, y: x.float().sin().double() + y.floor(), [(7,), (7,)]),
        (lambda x, unused: x * 2, [(0, 3), (3,)]),
    ],
)
def test_gradients_of_views_and_broadcasts(device, function, shapes):
    args = leaves(device, *shapes)
    torch.testing.assert_close(gradients(kg.fuse(function), args), gradients(function, args), rtol=1e-6, atol=1e-6)


def swiglu(a, b, scale=1.0):
    return F.silu(a) * b * scale


def test_bfloat16_gradients_with_a_scalar(device):
    a, b = leaves(device, (4, 64), (4, 64), dtype=torch.bfloat16)
    exact = gradients(swiglu, (a.double(), b.double(), 0.5))
    for got, want in zip(gradients(kg.fuse(swiglu), (a, b, 0.5)), exact, strict=True):
        torch.testing.assert_close(got.double(), want, rtol=1e-2, atol=1e-5)


def test_only_inputs_that_the_backward_pass_reads_are_saved(device):
    a, b = leaves(device, 8, 8)
    linear, gated = kg.fuse(lambda a, b: a + 2 * b)(a, b), kg.fuse(swiglu)(a, b)
    assert linear.grad_fn.saved_tensors == ()
    assert [x.data_ptr() for x in gated.grad_fn.saved_tensors] == [a.data_ptr(), b.data_ptr()]


def test_an_unused_result_with_an_infinite_derivative_leaves_no_nan(device):
    x = torch.zeros(3, device=device, requires_grad=True)
    kg.fuse(lambda x: (x * 2, x.sqrt()))(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_checkpointing(device):
    args, fused = leaves(device, 8, 8), kg.fuse(swiglu)
    torch.testing.assert_close(
        gradients(lambda *xs: checkpoint(fused, *xs, use_reentrant=False), args), gradients(swiglu, args)
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(device, mode):
    fused, (a, b) = kg.fuse(swiglu), leaves(device, 8, 8)
    assert fused(a, b).requires_grad
    with mode():
        result, expected = fused(a, b), swiglu(a, b)
    assert (result.requires_grad, result.is_inference()) == (False, expected.is_inference())


def test_autocast_gives_eagers_dtypes_and_gradients(device):
    def function(a, b):
        return a.exp() * b, F.softplus(a), a + a

    fused, args = kg.fuse(function, rounding="eager"), leaves(device, 8, 8, dtype=torch.bfloat16)
    fused(*args)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(fused(*args), function(*args))
        torch.testing.assert_close(gradients(fused, args), gradients(function, args), rtol=3e-2, atol=3e-2)


def test_an_in_place_write_is_seen_by_a_backward_pass_that_saved_the_tensor(device):
    (x,), weight = leaves(device, 8), torch.ones(8, dtype=torch.float64, device=device)
    loss = (x * weight).sum()
    kg.fuse(lambda w: w * 2)(weight, out=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_what_is_not_supported_is_an_error_and_never_a_lost_gradient():
    fused, (x,) = kg.fuse(torch.sin), leaves("cpu", 4)
    fused(x.detach())
    with pytest.raises(kg.FuseError, match="second derivative"):
        torch.autograd.grad(fused(x).sum(), x, create_graph=True)
    with pytest.raises(kg.FuseError, match="out= cannot record gradients"):
        fused(x, out=torch.empty_like(x))
    with forward_ad.dual_level(), pytest.raises(kg.FuseError, match="forward-mode"):
        fused(forward_ad.make_dual(x.detach(), torch.ones_like(x)))
    for transform in (torch.func.vmap, torch.func.jacrev):
        with pytest.raises(kg.KgaugeError):
            transform(fused)(x.detach())
