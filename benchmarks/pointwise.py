"""kgauge's fused kernels beside torch eager, torch.compile and CuPy, on random data and a cold L2."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time

import cupy
import torch
from peers import inductor, timed
from pointwise_suite import (
    MIB,
    add,
    add_transposed,
    all_cases,
    as_tuple,
    back_to_back_us,
    bytes_moved,
    swiglu_of_halves,
)
from targets import target

import kgauge as kg

CASES = {case.name: case for case in all_cases()}
FORCED = ("vector", "tma", "bulk", "transpose", "strided")
CUPY_PREAMBLE = """
__device__ float wide(unsigned short x) { return __uint_as_float(x << 16); }
__device__ unsigned short narrow(float x) {
  unsigned short y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
}
__device__ unsigned char e4m3(float x) {
  unsigned short y; asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(y) : "f"(x)); return y;
}"""
FIRST_CALL = """
import time, torch, kgauge as kg
import torch.nn.functional as F
x = torch.randn(1024, 1024, device="cuda", dtype=torch.bfloat16)
bias = x[0].clone()
torch.cuda.synchronize()
before = time.perf_counter()
f = kg.fuse(lambda x, bias: F.gelu(x + bias))  # among the slowest of the suite to compile
start = time.perf_counter()
f(x, bias)
torch.cuda.synchronize()
print(start - before, time.perf_counter() - start)
"""
_BITS = {torch.bfloat16: torch.uint16, torch.float8_e4m3fn: torch.uint8, torch.float32: torch.float32}


def cupy_peer(case, expected):
    """cupy.ElementwiseKernel on the same tensors. 16- and 8-bit floats travel as their bits."""

    def declare(prefix, tensors):
        return ", ".join(f"{str(_BITS[x.dtype]).removeprefix('torch.')} {prefix}{k}" for k, x in enumerate(tensors))

    def borrow(x):
        memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(x.data_ptr(), x.nbytes, x, x.get_device()), 0)
        dtype = str(_BITS[x.dtype]).removeprefix("torch.")
        return cupy.ndarray(tuple(x.shape), dtype, memory, [stride * x.itemsize for stride in x.stride()])

    kernels = []

    def run(*args):
        if case.function is swiglu_of_halves:
            args = args[0].chunk(2, -1)
        elif case.function is add_transposed:
            args = args[0], args[1].T
        outputs = tuple(map(torch.empty_like, expected))
        if not kernels:
            signature = declare("x", args), declare("y", outputs)
            kernels.append(cupy.ElementwiseKernel(*signature, case.cupy_body, preamble=CUPY_PREAMBLE))
        with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
            kernels[0](*map(borrow, args), *map(borrow, outputs))
        return outputs

    return run


def check(name, results, expected):
    for result, wanted in zip(as_tuple(results), expected, strict=True):
        step = torch.finfo(wanted.dtype).eps  # peers differ in where they round
        torch.testing.assert_close(result.float(), wanted.float(), rtol=4 * step, atol=2 * step, msg=f"{name} is wrong")


def prepare(name):
    case = CASES[name]
    args = case.make()
    expected = as_tuple(case.function(*args))
    entries = {
        "eager": case.function,
        **inductor(case.function),
        "cupy": cupy_peer(case, expected),
        "auto": kg.fuse(case.function),
    }
    for schedule in FORCED:
        with contextlib.suppress(kg.ScheduleError):
            kg.fuse(case.function, schedule=schedule).plan(*args)
            entries[schedule] = kg.fuse(case.function, schedule=schedule)
    entries["no PDL"] = kg.fuse(case.function, pdl=False)
    for label, function in entries.items():
        check(f"{name}: {label}", function(*args), expected)
    return entries, case.argument_sets


def measure(entries, sets):
    lone = {"compile": entries["Inductor"], "auto": entries.pop("no PDL")}
    times = back_to_back_us(entries, sets)
    times["compile"] = min(times["Inductor"], times["Inductor, PDL"])
    times |= {f"lone {name}": kg.bench(function, sets[0], cache="cold").median_us for name, function in lone.items()}
    return times | {"bytes": bytes_moved(sets[0], entries["eager"](*sets[0]))}


def roof_bytes_per_us():
    sets = [(torch.empty(512 * MIB // 4, device="cuda"), torch.randn(512 * MIB // 4, device="cuda")) for _ in range(2)]
    copies = {"memcpy": lambda y, x: y.copy_(x), "kernel": lambda y, x: torch.mul(x, 1.0, out=y)}
    return 2 * 512 * MIB / min(back_to_back_us(copies, sets).values())


def host_us():
    a, b = torch.randn(1024, device="cuda"), torch.randn(1024, device="cuda")
    entries = {"eager": add, "compile": torch.compile(add), "kgauge": kg.fuse(add)}
    times = {name: [] for name in entries}
    for _ in range(30):
        for name, function in entries.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(300):
                function(a, b)
            times[name].append((time.perf_counter() - start) / 300 * 1e6)
    return {name: statistics.median(samples) for name, samples in times.items()}


def first_calls_s():
    with tempfile.TemporaryDirectory() as folder:
        command, environment = [sys.executable, "-c", FIRST_CALL], os.environ | {"KGAUGE_CACHE_DIR": folder}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        return [list(map(float, subprocess.check_output(command, env=environment).split())) for _ in ("cold", "warm")]


def extra_bytes():
    a = torch.randn(1 << 24, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = kg.fuse(lambda x: (x * 2).exp() + x.sin())(a)
    return torch.cuda.max_memory_allocated() - before - result.nbytes


def main():
    rows, roof = timed(prepare, list(CASES), 14, measure), roof_bytes_per_us()
    print(f"{torch.cuda.get_device_name()}; copy roof {roof / 1e6:.2f} TB/s; µs per call\n")
    columns = ("eager", "Inductor", "Inductor, PDL", "cupy", "auto", *FORCED, "lone compile", "lone auto")
    print(f"| case | {' | '.join(columns)} | speed-up | of roof |\n|---" + "|---:" * (len(columns) + 2) + "|")
    for case, row in rows.items():
        cells = " | ".join(f"{row[name]:.2f}" if name in row else "" for name in columns)
        row["share"] = row["bytes"] / row["auto"] / roof
        print(f"| {case} | {cells} | {row['compile'] / row['auto']:.2f}× | {row['share']:.0%} |", flush=True)

    print()
    target("every case ran, and is right", f"{len(rows)} of {len(CASES)}", len(rows) == len(CASES))
    speedups = {name: row["compile"] / row["auto"] for name, row in rows.items()}
    mean, worst = statistics.geometric_mean(speedups.values()), min(speedups, key=speedups.get)
    target("back to back against the better Inductor, geometric mean ≥ 1.10×", f"{mean:.3f}×", mean >= 1.10)
    target("worst case ≥ 0.97×", f"{speedups[worst]:.3f}× ({worst})", speedups[worst] >= 0.97)
    lone = statistics.geometric_mean(row["lone compile"] / row["lone auto"] for row in rows.values())
    target("lone kernels without dependent launch, geometric mean ≥ 1.0×", f"{lone:.3f}×", lone >= 1)
    for name in ("add f32, 512 MiB", "SwiGLU, 512 MiB"):
        target(f"{name} ≥ 97% of the roof", f"{rows[name]['share']:.1%}", rows[name]["share"] >= 0.97)
    gaps = {name: row["auto"] / min(row[s] for s in FORCED if s in row) - 1 for name, row in rows.items()}
    worst = max(gaps, key=gaps.get)
    target('"auto" within 3% of the best forced schedule', f"{gaps[worst]:.1%} ({worst})", gaps[worst] <= 0.03)
    host = host_us()
    figure = f"{host['kgauge'] / host['eager']:.2f}× (" + ", ".join(f"{k} {v:.1f} µs" for k, v in host.items()) + ")"
    target("host cost of a warm call ≤ 1.1× eager add", figure, host["kgauge"] <= 1.1 * host["eager"])
    (_, cold), (imports, warm) = first_calls_s()
    print(f"      a process's first kg.fuse(...), which imports the compiler: {imports * 1e3:.0f} ms")
    target("first call ≤ 0.4 s", f"{cold:.3f} s", cold <= 0.4)
    target("first call with a warm disk cache ≤ 30 ms", f"{warm * 1e3:.1f} ms", warm <= 0.03)
    extra = extra_bytes()
    target("no memory beyond the outputs", f"{extra} bytes", extra == 0)


if __name__ == "__main__":
    main()
