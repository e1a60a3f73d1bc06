"""The pointwise cases, and the back-to-back timing that the pointwise benchmarks share."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

MIB = 1 << 20
ROTATED_BYTES = 256 * MIB  # of each array; several times any L2
COLUMNS = 4096


class Case(NamedTuple):
    name: str
    function: Callable
    make: Callable[[], tuple]
    array_bytes: int
    cupy_body: str  # the same arithmetic for cupy.ElementwiseKernel: inputs x0, x1, …, outputs y0, y1, …

    def argument_sets(self):
        return [self.make() for _ in range(max(2, ROTATED_BYTES // self.array_bytes))]


def add(a, b):
    return a + b


def add_transposed(a, b):
    return a + b.T


def swiglu(a, b):
    return F.silu(a) * b


def swiglu_of_halves(x):
    a, b = x.chunk(2, -1)
    return F.silu(a) * b


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def bias_gelu(x, bias):
    return F.gelu(x + bias)


def quantize(x):
    return (x * 96.5).clamp(-448, 448).to(torch.float8_e4m3fn)


def adam(weight, gradient, mean, variance):
    mean = 0.9 * mean + 0.1 * gradient
    variance = 0.999 * variance + 0.001 * gradient * gradient
    return weight - 1e-3 * mean / (variance.sqrt() + 1e-8), mean, variance


def _random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


_SUM = "y0 = narrow(wide(x0) + wide(x1))"
_SWIGLU = "float a = wide(x0); y0 = narrow(a / (1 + expf(-a)) * wide(x1))"


def sized_cases(mib):
    def bf16():
        return _random(mib * MIB // 2 // COLUMNS, COLUMNS)

    def f32():
        return _random(mib * MIB // 4 // COLUMNS, COLUMNS, dtype=torch.float32)

    rows = [
        ("add f32", add, lambda: (f32(), f32()), "y0 = x0 + x1"),
        ("SwiGLU", swiglu, lambda: (bf16(), bf16()), _SWIGLU),
        (
            "tanh-GELU",
            tanh_gelu,
            lambda: (bf16(),),
            "float a = wide(x0); y0 = narrow(0.5f * a * (1 + tanhf(0.79788456f * (a + 0.044715f * a * a * a))))",
        ),
        (
            "bias + erf-GELU",
            bias_gelu,
            lambda: (bf16(), _random(COLUMNS)),
            "float a = wide(x0) + wide(x1); y0 = narrow(0.5f * a * (1 + erff(0.70710678f * a)))",
        ),
        ("to float8", quantize, lambda: (bf16(),), "y0 = e4m3(fminf(fmaxf(wide(x0) * 96.5f, -448), 448))"),
        (
            "Adam",
            adam,
            lambda: (f32(), f32(), f32(), f32().abs_()),
            "y1 = 0.9f * x2 + 0.1f * x1; y2 = 0.999f * x3 + 0.001f * x1 * x1;"
            "y0 = x0 - 1e-3f * y1 / (sqrtf(y2) + 1e-8f)",
        ),
    ]
    return [Case(f"{name}, {mib} MiB", function, make, mib * MIB, body) for name, function, make, body in rows]


def awkward_cases():
    n = 1 << 26
    return [
        Case("a + b.T", add_transposed, lambda: (_random(8192, 8192), _random(8192, 8192)), 2 * n, _SUM),
        Case("offsets 1 and 3", add, lambda: (_random(n + 1)[1:], _random(n + 3)[3:]), 2 * n, _SUM),
        Case("bias, 4099 columns", add, lambda: (_random(16384, 4099), _random(4099)), 2 * n, _SUM),
        Case("SwiGLU of halves", swiglu_of_halves, lambda: (_random(4096, 2 * 14336),), 2 * 4096 * 14336, _SWIGLU),
    ]


def all_cases(sizes=(1, 8, 64, 512)):
    return [case for mib in sizes for case in sized_cases(mib)] + awkward_cases()


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def bytes_moved(args, result):
    return sum(x.nbytes for x in (*args, *as_tuple(result)))


def back_to_back_us(functions, argument_sets, rounds=7):
    """Each function's time per call, from a graph that calls it on every set in turn. The graphs take turns."""
    graphs, kept, stream = {}, [], torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for name, function in functions.items():
            function(*argument_sets[0])
            graphs[name] = torch.cuda.CUDAGraph()
            graphs[name].capture_begin()
            kept.append([function(*args) for args in argument_sets])  # so that outputs rotate too
            graphs[name].capture_end()
        times = {name: [] for name in functions}
        for _ in range(rounds):
            for name, graph in graphs.items():
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                graph.replay()
                start.record()
                graph.replay()
                graph.replay()
                end.record()
                end.synchronize()
                times[name].append(start.elapsed_time(end) * 1e3 / 2 / len(argument_sets))
    return {name: statistics.median(samples) for name, samples in times.items()}
