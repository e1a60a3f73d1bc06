"""What the header and the Triton helpers compile to. These need no GPU."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import kgauge as kg
from kgauge.runtime.compile.cubin import compile_cubin
from kgauge.timeline.scopes.variants import add_parameter, variants_of

EXAMPLE = Path(__file__).parents[2] / "examples/producer_consumer.cu"


def test_switched_off_the_machine_code_is_the_same_as_without_scopes():
    source = EXAMPLE.read_text()
    bare = re.sub(r"KG_(TRACE_KERNEL|SCOPE\w*|WARP_ROLE)\(.*\);|#include <kgauge/scope.cuh>", "", source)
    assert "KG_SCOPE" in source and "KG_SCOPE" not in bare
    programs = [kg.Kernel(text, "pipeline")._program for text in (source, bare)]
    programs.append(variants_of(programs[0], True, False)[0][0])
    off, without, on = (compile_cubin(program, "sm_90").code for program in programs)
    assert off == without != on


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
def test_nvcc_builds_the_header_without_a_warning(tmp_path):
    flags = [
        "-arch=sm_90",
        "-DKG_TRACE",
        f"-I{kg.include_dir()}",
        "-Werror",
        "all-warnings",
        "-Xcompiler",
        "-Wall,-Werror",
    ]
    done = subprocess.run(["nvcc", *flags, "-c", EXAMPLE, "-o", tmp_path / "a.o"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_producer_consumer_kernel_runs_on_sim():
    x, sums = np.random.default_rng(0).random((2, 6, 1024), np.float32), np.zeros((2, 128), np.float32)
    with kg.trace() as t:
        kg.Kernel(EXAMPLE.read_text(), "pipeline").launch(2, 160, x, sums, 6, 2, kg.scope_buffer(2, 160))
    np.testing.assert_allclose(sums, x.reshape(2, -1, 128).sum(1) / 2, rtol=1e-4)
    shares = t.summary().kernels["pipeline"].shares
    assert {role: set(scopes) for role, scopes in shares.items()} == {
        "producer": {"wait for room", "issue"},
        "consumer": {"wait for data", "compute"},
    }


def test_a_scope_in_a_function_that_is_not_inlined_names_the_cure():
    source = """#include <kgauge/scope.cuh>
        __device__ __noinline__ void far(int* x) { KG_SCOPE("far"); *x = 1; }
        __global__ void k(int* x) { KG_TRACE_KERNEL(); far(x); }"""
    with pytest.raises(kg.CompileError, match="kg_scopes_need_KG_TRACE_KERNEL_and_forceinline"):
        compile_cubin(variants_of(kg.Kernel(source, "k")._program, True, False)[0][0], "sm_90")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("__global__ void k(int a = f(1)) {}", "__global__ void k(P, int a = f(1)) {}"),
        ("__global__ void __launch_bounds__(1) k(void);", "__global__ void __launch_bounds__(1) k(P);"),
        ("template __global__ void k<(1 > 0)>(int);", "template __global__ void k<(1 > 0)>(P, int);"),
        (
            "// __global__\nvoid f(int); /* ( */ __global__ void k(\n) {}",
            "// __global__\nvoid f(int); /* ( */ __global__ void k(P\n) {}",
        ),
        (
            '#define G __global__\nvoid f(int) { g("__global__ (x);"); }',
            '#define G __global__\nvoid f(int) { g("__global__ (x);"); }',
        ),
    ],
)
def test_only_kernels_get_the_buffer_parameter(given, expected):
    assert add_parameter(given) == expected.replace("P", "const ::kg::trace::Launch kg_trace_launch")
