"""Runs each schedule's edge cases on arrays of exactly their own size, for a sanitizer to watch. It needs no torch."""

import importlib
import sys

import numpy as np

import kgauge as kg
from kgauge.fusion.schedule.base import Knobs

xp = importlib.import_module(sys.argv[1])
if sys.argv[1] == "cupy":
    xp.cuda.set_allocator(None)  # a pool would hide an overrun


CASES = [
    ({"schedule": "vector"}, (1029,), (1031,), lambda a, b: (a[1:], b[3:])),
    ({"schedule": "vector"}, (9, 131), (131,), None),
    # Rows that would be aligned but for their pitch, their start, or their length.
    ({"schedule": "vector"}, (9, 131), (128,), lambda a, b: (a[:, :128], b)),
    ({"schedule": "vector"}, (9, 136), (128,), lambda a, b: (a[:, 4:132], b)),
    ({"schedule": "vector"}, (9, 136), (132,), lambda a, b: (a[:, :132], b)),
    ({"schedule": "strided"}, (9, 131), (9, 1), None),
    ({"schedule": "bulk"}, (4099,), (4099,), None),
    ({"schedule": "tma"}, (1003, 16), (1003, 16), None),
    ({"schedule": "tma", "tma_store": True}, (70, 264), (264,), None),
    ({"schedule": "transpose"}, (67, 72), (72, 67), lambda a, b: (a, b.T)),
]

for options, first, second, view in CASES:
    host = [np.random.default_rng(0).integers(-99, 99, shape, np.int16) for shape in (first, second)]
    arrays = [xp.asarray(x) for x in host]
    if view:
        host, arrays = view(*host), view(*arrays)
    result = kg.fuse(lambda a, b: a * 3 + b, **options)(*arrays)
    assert result.tolist() == (host[0] * 3 + host[1]).tolist(), options

# Kernels for one size, whose last block ends among its first packs, and among its second ones.
for count, packs in ((8 * 300, 1), (8 * 600, 2), (8 * 900, 2)):
    fused, x = kg.fuse(lambda a: a * 3), np.arange(count, dtype=np.int16)
    fused._options = fused._options._replace(one_size=True, knobs=Knobs(256, packs))
    assert "EDGES = 0" in fused.plan(xp.asarray(x)).source and fused(xp.asarray(x)).tolist() == (x * 3).tolist()


def centred(x, axis):
    return x - (x - x.max(axis, keepdims=True)).min(axis, keepdims=True)


def in_groups(x, axis):
    return centred(x, axis).reshape(len(x), -1, 32).max(-1)


def with_column_sums(x, axis):
    return np.concatenate([(y := centred(x, axis)).reshape(-1), y.max(0)])


REDUCTIONS = [
    *((centred, shape, 1) for shape in ((33, 8), (3, 768), (3, 1001), (2, 20_001), (1, 300_000))),
    *((centred, shape, 0) for shape in ((33, 301), (1100, 72))),
    (in_groups, (3, 640), 1),
    (with_column_sums, (21, 520), 1),
]
for function, shape, axis in REDUCTIONS:
    x = np.random.default_rng(0).integers(-99, 99, shape, np.int16)
    assert kg.fuse(function)(xp.asarray(x), axis).tolist() == function(x, axis).tolist(), shape

# Long rows that are not reduced, beside a wider value for each.
x, limits = np.random.default_rng(0).integers(-99, 99, (3, 9001), np.int16), np.arange(3)[:, None]
fused, arrays = kg.fuse(lambda a, b: a * (a > b)), (xp.asarray(x), xp.asarray(limits))
fused._options = fused._options._replace(one_size=True)
assert fused.plan(*arrays).schedule == "rows" and fused(*arrays).tolist() == (x * (x > limits)).tolist()
print("all right")
