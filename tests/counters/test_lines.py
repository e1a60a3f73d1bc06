"""Which line an instruction is charged to, in cubins from the real compilers."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from kgauge.counters.analysis.stalls import causes
from kgauge.counters.launches import Work
from kgauge.counters.source import disassembly, elf, lines
from kgauge.counters.source.machine_code import with_code
from kgauge.counters.source.recording import KernelRecording
from kgauge.runtime.compile.cubin import compile_cubin
from kgauge.runtime.compile.nvrtc import run_nvrtc
from kgauge.runtime.compile.program import Program


def recorded(cubin, symbol="k", stalls=lambda text: {}):
    code = disassembly.disassemble(cubin, elf.read_function(cubin, symbol))
    samples = {each.offset: stalls(each.text) for each in code}
    return with_code(KernelRecording(Work(symbol)), code, lines.origin(cubin, symbol, code), samples, {})


def compiled(source):
    return compile_cubin(Program(source, "k"), "sm_90").code


def texts_of(recording, mnemonic):
    found = [each for each in recording.instructions if each.mnemonic.startswith(mnemonic)]
    return {recording.texts[each.file][each.line].strip() for each in found}


def test_a_kernel_needs_no_flag_and_library_code_goes_to_the_calling_line():
    found = recorded(
        compiled("""#include <cuda_fp16.h>
        __device__ float own(float v) { return __sinf(v); }
        extern "C" __global__ void k(__half* x, double* y) {
          float v = __half2float(x[threadIdx.x]);
          v = own(v);
          y[threadIdx.x] /= v;
        }""")
    )
    assert {each.file for each in found.instructions} == {"kernel.cu"} and found.instructions[0].line == 3
    assert texts_of(found, "HADD2") == {"float v = __half2float(x[threadIdx.x]);"}
    assert texts_of(found, "MUFU.SIN") == {"__device__ float own(float v) { return __sinf(v); }"}
    assert texts_of(found, "RET") == texts_of(found, "DFMA") == {"y[threadIdx.x] /= v;"}  # a slow division is a call


def test_line_directives_lead_to_a_python_file_also_through_inlined_calls(tmp_path):
    python = tmp_path / "model.py"
    python.write_text("def f(x):\n    y = x.sin()\n    return y.sqrt()\n")
    found = recorded(
        compiled(f"""#include <kgauge/pointwise/functions.cuh>
        __device__ float compute(float v) {{
        #line 2 "{python}"
          v = __sinf(v);
        #line 3 "{python}"
          return rsqrtf(v);
        #line 100 "kernel.cu"
        }}
        extern "C" __global__ void k(float* x) {{
          float v = x[threadIdx.x];
          x[threadIdx.x + 1] = compute(v);
        }}""")
    )
    assert (texts_of(found, "MUFU.SIN"), texts_of(found, "MUFU.RSQ")) == ({"y = x.sin()"}, {"return y.sqrt()"})
    assert texts_of(found, "LDG") == {"float v = x[threadIdx.x];"}
    assert {each.line for each in found.instructions if each.file == str(python)} == {2, 3}


def test_a_file_named_like_the_source_is_not_taken_for_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernel.cu").write_text("something else\n" * 9)
    source = 'extern "C" __global__ void k(int* x) { *x = 12345; }'
    assert texts_of(recorded(compiled(source)), "STG") == {source}


@triton.jit
def own_helper(v):
    return v / tl.sum(v)


@triton.jit
def softmax(x):
    v = tl.load(x + tl.arange(0, 128))
    v = tl.exp(v - tl.max(v))
    tl.store(x + tl.arange(0, 128), own_helper(v))


def test_tritons_helpers_go_to_the_calling_line_and_the_users_own_keep_theirs():
    kernel = triton.compile(triton.compiler.ASTSource(softmax, {"x": "*fp32"}), target=GPUTarget("cuda", 90, 32))
    found = recorded(kernel.asm["cubin"], "softmax")
    assert texts_of(found, "FMNMX") == {"v = tl.exp(v - tl.max(v))"}
    assert texts_of(found, "SHFL") == {"v = tl.exp(v - tl.max(v))", "return v / tl.sum(v)"}
    assert {each.file for each in found.instructions} == {__file__}


FOREIGN = 'extern "C" __global__ void k(float* x) {\n  x[threadIdx.x] = 7;\n}'


def foreign(file, *flags):
    return run_nvrtc(FOREIGN, str(file), ["-arch=sm_90", *flags], [], "CUBIN").code


def test_an_extensions_text_comes_from_its_file_and_cupys_from_its_kernel(tmp_path, monkeypatch):
    (tmp_path / "extension.cu").write_text(FOREIGN)
    assert texts_of(recorded(foreign(tmp_path / "extension.cu", "-lineinfo")), "STG") == {"x[threadIdx.x] = 7;"}
    cupy = SimpleNamespace(RawKernel=type("RawKernel", (), {"name": "k", "code": FOREIGN}))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    cubin, kernels = foreign(tmp_path / "deleted.cu", "-lineinfo"), [cupy.RawKernel()]
    assert texts_of(recorded(cubin), "STG") == {"x[threadIdx.x] = 7;"}
    kernels.append(cupy.RawKernel())
    kernels[1].code = "another text with a kernel of that name"
    assert recorded(cubin).texts == {}


def test_without_line_information_the_instructions_remain():
    found = recorded(foreign("gone.cu"))
    assert "STG" in [each.opcode for each in found.instructions] and "-lineinfo" in found.notes[0]
    assert {each.line for each in found.instructions} == {None}


@pytest.mark.parametrize(
    "sampled_at, reason, culprit",
    [
        ("FMUL", "long_scoreboard", "float a = x[i];"),
        ("FADD", "long_scoreboard", "float b = y[i * 3];"),
        ("STG", "short_scoreboard", "float c = tile[i ^ 1];"),
        ("LDS", "barrier", "__syncthreads();"),
        ("EXIT", "drain", "out[i] = c;"),
        ("FADD", "math_pipe_throttle", "tile[i] = a + b;"),
    ],
)
def test_a_wait_is_charged_to_what_it_is_for(sampled_at, reason, culprit):
    source = """extern "C" __global__ void k(const float* x, const float* y, float* out) {
      __shared__ float tile[64];
      int i = threadIdx.x;
      float a = x[i];
      float b = y[i * 3];
      a = __fmul_rn(a, 3);
      tile[i] = a + b;
      __syncthreads();
      float c = tile[i ^ 1];
      out[i] = c;
    }"""
    found = recorded(compiled(source), stalls=lambda text: {reason: 10} if text.startswith(sampled_at) else {})
    charged = {each.line: why for each, why in zip(found.instructions, causes(found.instructions), strict=True) if why}
    assert [(source.split("\n")[line - 1].strip(), why) for line, why in charged.items()] == [(culprit, {reason: 10})]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_a_cubins_resources(arch):
    source = """extern "C" __global__ void k(float* x, int n) {
      __shared__ float tile[128];
      float local[400];
      for (int i = 0; i < 400; i++) local[i] = x[i * n];
      tile[threadIdx.x] = local[n];
      __syncthreads();
      x[0] = tile[n];
    }"""
    cubin = compile_cubin(Program(source, "k", options=("-maxrregcount=64",)), arch).code
    found = elf.read_function(cubin, "k")
    assert (found.shared_bytes, found.local_bytes) == (512, 1600) and 8 < found.registers <= 64
    assert elf.read_function(cubin, "other") is None


def test_the_drivers_shared_memory_is_left_out_where_the_compiler_does_not_name_it():
    """NVRTC 12.6 compiled this from a kernel with `__shared__ float t[128]`."""
    cubin = (Path(__file__).parent / "samples" / "nvrtc_12_6_sm_90.cubin").read_bytes()
    assert elf.read_function(cubin, "k").shared_bytes == 512
