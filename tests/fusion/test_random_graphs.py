"""Random graphs, shapes, strides, dtypes and schedules against eager, with operators that eager gives exactly."""

import operator
import random

import pytest
import torch

import kgauge as kg

DTYPES = [torch.int8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]
STEPS = [
    operator.add,
    operator.sub,
    operator.mul,
    torch.maximum,
    lambda a, b: torch.where(a > b, a, b * 2),
    lambda a, b: -a.abs(),
    lambda a, b: (a * 0.5).floor(),
    lambda a, b: a.clamp(-3, 4).to(b.dtype),
    lambda a, b: a + (b <= 1),
]


def random_array(rng, shape, device):
    own = [n if rng.random() < 0.85 else 1 for n in shape][rng.choice([0, 0, 0, 0, 1]) :]
    order = rng.sample(range(len(own)), len(own)) if rng.random() < 0.3 else list(range(len(own)))
    cuts = [(rng.choice([0, 0, 0, 1, 16]), rng.choice([1] * 7 + [2])) for _ in own]
    stored = [start + n * step for n, (start, step) in zip(own, cuts, strict=True)]
    values = torch.randn([stored[axis] for axis in order], generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    array = (values * 4).to(device, rng.choice(DTYPES)).permute([order.index(axis) for axis in range(len(own))])
    return array[tuple(slice(start, None, step) for start, step in cuts)]


def random_function(rng, count):
    steps = [(rng.choice(STEPS), rng.randrange(count + k), rng.randrange(count + k)) for k in range(rng.randint(2, 7))]
    other = count + rng.randrange(len(steps))

    def function(*values):
        values = list(values)
        for step, a, b in steps:
            values.append(step(values[a], values[b]))
        return sum(values[:count], values[-1]), values[other] * 1

    return function


@pytest.mark.parametrize("seed", range(40))
def test_a_random_call_matches_eager(device, seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 5]) for _ in range(rng.randint(0, 2))] + rng.choices([1, 7, 16, 33, 64, 96, 130], k=2)
    args = [random_array(rng, shape, device) for _ in range(rng.randint(1, 3))]
    function = random_function(rng, len(args))
    for schedule in [*rng.sample(["tma", "bulk", "transpose", "vector"], 4), "strided"]:
        try:
            results = kg.fuse(function, schedule=schedule, rounding="eager", tma_store=rng.random() < 0.5)(*args)
            break
        except kg.ScheduleError:
            continue
    for result, expected in zip(results, function(*args), strict=True):
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
        assert [s for s, n in zip(result.stride(), result.shape, strict=True) if n > 1] == [
            s for s, n in zip(expected.stride(), expected.shape, strict=True) if n > 1
        ]
