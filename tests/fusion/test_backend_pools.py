"""Max pools under `torch.compile(backend="kgauge")`, against eager."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import kgauge as kg
from kgauge.fusion.backend import pools

POOLS = pytest.mark.parametrize(
    ("layout", "pool"),
    [
        (torch.channels_last, nn.MaxPool2d(3, 2, 1)),
        (torch.contiguous_format, nn.MaxPool2d(3, 2, 1)),
        (torch.contiguous_format, nn.MaxPool2d(2)),
        (torch.contiguous_format, nn.MaxPool2d((1, 3), (3, 2), (0, 1), 2, ceil_mode=True)),
        (torch.channels_last, nn.MaxPool2d(1, 2)),
    ],
)
EXACTLY = {"rtol": 0, "atol": 0, "equal_nan": True, "check_stride": True}


pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def compiled(function):
    return torch.compile(function, backend=kg.torch_backend, fullgraph=True)


def hard_input(shape, device="cpu"):
    """Few values, so that most windows have a tie, and some hold NaNs or nothing but -inf."""
    x = torch.randint(3, shape, device=device).float()
    x[torch.rand_like(x) < 0.05] = math.nan
    x[torch.rand_like(x) < 0.1] = math.inf
    x[..., 0, :, :] = -math.inf
    return x


def with_gradient(function, x):
    """Whole numbers, whose sum is the same in any order."""
    y = function(x := x.detach().requires_grad_())
    g = torch.arange(y.numel(), device=x.device).view(y.shape) % 7 + 1
    return y, *torch.autograd.grad(y, x, g.to(y))


@POOLS
def test_inference_is_one_kernel(device, layout, pool, launches):
    x = hard_input((2, 8, 11, 10), device).contiguous(memory_format=layout)
    torch.testing.assert_close(compiled(lambda x: pool(-x) * 2)(x), pool(-x) * 2, **EXACTLY)
    assert len(launches) == 1


@POOLS
def test_the_gradient_goes_to_the_element_that_eager_picks(device, layout, pool):
    x = hard_input((2, 8, 11, 10), device).contiguous(memory_format=layout)
    found = with_gradient(compiled(lambda x: pool(x + 1) * 2), x)
    torch.testing.assert_close(found, with_gradient(lambda x: pool(x + 1) * 2, x.cpu()), check_device=False, **EXACTLY)


def test_training_keeps_one_byte_for_each_result(device):
    x, saved = torch.randn(2, 8, 12, 12, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = compiled(lambda x: F.max_pool2d(x, 3, 2, 1))(x)
    assert [(t.dtype, t.shape) for t in saved] == [(torch.int8, y.shape)]


def test_any_window_stride_padding_and_dilation():
    draw = random.Random(0)
    for _ in range(300):
        window, steps, gaps = ([draw.randint(1, 3) for _ in "hw"] for _ in range(3))
        pads, ceil = [draw.randint(0, n // 2) for n in window], draw.random() < 0.5
        x = hard_input((*draw.choice([(), (2,)]), 3, draw.randint(7, 11), draw.randint(7, 11)))
        y, expected = with_gradient(nn.MaxPool2d(window, steps, pads, gaps, ceil_mode=ceil), x)
        geometry = list(zip(x.shape[-2:], y.shape[-2:], window, steps, pads, gaps, strict=True))
        top, places = pools.max_pool(x, geometry)
        g = (torch.arange(y.numel()).view(y.shape) % 7 + 1).float()
        gradient = pools.max_pool_backward(g, places, geometry, x.ndim == 4 and draw.random() < 0.5)
        torch.testing.assert_close((top, gradient), (y, expected), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: F.max_pool2d(x, 2), (3, 7, 6)),
        (lambda x: F.max_pool2d(x, 2), (2, 1, 4, 4)),
        (lambda x: F.max_pool2d(x, 2), (0, 3, 4, 4)),
        (lambda x: F.max_pool2d(x, 5, 1, 2), (2, 3, 7, 6)),
        (lambda x: F.max_pool2d(x.transpose(1, 3), 2), (2, 4, 7, 6)),
        (lambda x: F.max_pool2d(F.max_pool2d(x, 2), 2), (2, 3, 9, 8)),
        (lambda x: F.max_pool2d(x.bfloat16(), 3, 2, 1).float(), (2, 3, 7, 6)),
        (lambda x: F.max_pool1d(x, 3, 2, 1), (2, 3, 9)),
        (lambda x: torch.add(*F.max_pool2d(x, 2, return_indices=True)), (2, 3, 7, 6)),
        (lambda x: F.max_pool2d(x.detach(), 2) + x[..., :3, :3], (2, 3, 7, 6)),
        (lambda x: checkpoint(lambda x: F.max_pool2d(x * 2, 3, 2, 1) * 3, x, use_reentrant=False), (2, 3, 7, 6)),
    ],
)
def test_other_uses(device, function, shape):
    x = torch.randperm(math.prod(shape), device=device).view(shape).float() % 200
    torch.testing.assert_close(with_gradient(compiled(function), x), with_gradient(function, x), rtol=0, atol=0)


def test_a_vectorised_jacobian():
    def function(x):
        return F.max_pool2d(x * 2, 3, 2, 1)

    x = torch.randn(1, 2, 4, 4)
    found, expected = (torch.autograd.functional.jacobian(f, x, vectorize=True) for f in (compiled(function), function))
    torch.testing.assert_close(found, expected)


def test_a_second_derivative():
    def function(x):
        return F.max_pool2d(x.sin(), 2) ** 3

    def curvature(f):
        (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    x = torch.randn(2, 3, 6, 6, requires_grad=True)
    torch.testing.assert_close(curvature(compiled(function)), curvature(function))
