"""Random torch programs with aliases, writes, views, default arguments and modes, against eager.

The values are small whole numbers in float64, so that results and gradients must be equal whatever the order of sums.
"""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F

import kgauge as kg


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + 1)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def axis(rng, x):
    return rng.randrange(-x.ndim, x.ndim)


def part(rng, x):
    def piece(n):
        start = rng.randrange(n)
        return rng.choice(
            [slice(None), slice(None), slice(start, rng.randint(start + 1, n), rng.choice([1, 1, 2])), start]
        )

    return tuple(piece(n) for n in x.shape)


def refactored(rng, x):
    count, shape = x.numel(), []
    while count > 1 and len(shape) < 2:
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return [*shape, count]


def fitted(y, x):
    """Some of y's values, in x's shape."""
    return y if y.shape == x.shape else y.flatten().repeat(-(-x.numel() // y.numel()))[: x.numel()].view(x.shape)


VIEWS = [
    lambda rng, x, y: x[part(rng, x)],
    lambda rng, x, y: x.transpose(axis(rng, x), axis(rng, x)),
    lambda rng, x, y: x.reshape(refactored(rng, x)),
    lambda rng, x, y: x.flatten(),
    lambda rng, x, y: rng.choice(x.chunk(2, axis(rng, x))),
    lambda rng, x, y: x.diagonal(rng.choice([0, 1]), -1, -2),
    lambda rng, x, y: rng.choice([x.double, x.contiguous, x.detach, lambda: x.data, lambda: x.to(y)])(),
]
COMPUTED = [
    lambda rng, x, y: x * 2 - fitted(y, x),
    lambda rng, x, y: torch.add(x, fitted(y, x), **rng.choice([{}, {"alpha": 2}])),
    lambda rng, x, y: x.clamp(-4, 4) * y.flatten()[0].clamp(-2, 2),
    lambda rng, x, y: torch.where(x > 0, x, fitted(y, x).abs()),
    lambda rng, x, y: F.hardtanh(x, **rng.choice([{}, {"max_val": 5}])) + F.relu(x),
    lambda rng, x, y: torch.cat([x, fitted(y, x).flip(-1)], axis(rng, x)),
    lambda rng, x, y: torch.stack([-x, fitted(y, x)], rng.choice([0, -1])),
    lambda rng, x, y: x.roll(rng.randint(-3, 3), *rng.choice([[], [axis(rng, x)]])),
    lambda rng, x, y: F.pad(x, (rng.randint(0, 2), rng.randint(0, 2)), **rng.choice([{}, {"value": 3}])),
    lambda rng, x, y: x + torch.arange(x.shape[-1], device=x.device),
    lambda rng, x, y: x[None].expand(2, *x.shape) * 1,
    lambda rng, x, y: x[(y.flatten()[:3].detach().long() % len(x))],
    lambda rng, x, y: Doubling.apply(x),
]
WRITES = [
    lambda rng, x, y: x.add_(1),
    lambda rng, x, y: x.sub_(fitted(y, x) * 1),
    lambda rng, x, y: x.copy_(fitted(y, x).clone()),
    lambda rng, x, y: x.__setitem__(part(rng, x), 7) or x,
    lambda rng, x, y: F.relu(x, inplace=True),
    lambda rng, x, y: x.masked_fill_(x > 2, -1),
]
MODES = [contextlib.nullcontext] * 6 + [torch.no_grad, torch.enable_grad]


def run(steps, values):
    values = list(values)
    for step, seed, mode, first, second in steps:
        with mode():
            values.append(step(random.Random(seed), values[first], values[second]))
    return values


def inputs(seed, device):
    """The leaves, and the arguments that are made from them."""
    rng, found = random.Random(seed), []
    for _ in range(rng.randint(1, 2)):
        shape = [rng.choice([2, 3, 4, 6, 8]) for _ in range(rng.randint(1, 3))]
        values = torch.randint(-5, 6, shape, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
        leaf = values.to(device, torch.float64).requires_grad_(rng.random() < 0.7)
        found.append((leaf, rng.choice([lambda x: x, lambda x: x.transpose(0, -1), lambda x: x[..., 1:]])(leaf * 1)))
    return zip(*found, strict=True)


def observed(function, seed, device):
    """The results, the arguments afterwards, and the gradients of both."""
    leaves, args = inputs(seed, device)
    seen = [*function(*args), *args]
    flags, leaves = [x.requires_grad for x in seen], [x for x in leaves if x.requires_grad]
    total = sum((x * torch.arange(x.numel(), device=device).view(x.shape).remainder(5).add(1)).sum() for x in seen)
    found = torch.autograd.grad(total, leaves, allow_unused=True, materialize_grads=True) if any(flags) else ()
    return [x.detach() for x in seen], flags, found


def program(seed, device):
    """One that eager accepts, since steps that it rejects are left out."""
    rng, steps = random.Random(seed), []
    count = len(list(inputs(seed, device))[1])

    def function(*args):
        values = run(tuple(steps), args)
        return values[-1] * 1, values[len(values) // 2] * 1

    for _ in range(4 + seed % 7):
        known = count + len(steps)
        step = rng.choice(rng.choice([VIEWS, COMPUTED, COMPUTED, WRITES]))
        steps.append(
            (
                step,
                rng.getrandbits(32),
                rng.choice(MODES),
                rng.choice([known - 1, rng.randrange(known)]),
                rng.randrange(known),
            )
        )
        try:
            if not 0 < observed(function, seed, device)[0][0].numel() <= 2000:
                steps.pop()
        except (RuntimeError, IndexError, ValueError, TypeError):
            steps.pop()
    return function


@pytest.mark.parametrize("seed", range(24))
def test_a_random_program_matches_eager(device, seed):
    function = program(seed, device)
    torch.testing.assert_close(
        observed(kg.fuse(function), seed, device), observed(function, seed, device), rtol=0, atol=0
    )
