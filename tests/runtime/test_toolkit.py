"""Other installations than this one. Stand-ins for NVIDIA's wheels and for torch lie in front of the real ones."""

import ast
import subprocess

import pytest
from cuda.bindings import __version__ as bindings_version

import kgauge as kg
from kgauge.runtime.compile import toolkit
from kgauge.runtime.compile.cubin import compile_ptx
from kgauge.runtime.compile.program import Program
from kgauge.runtime.cuda import driver

from processes import ROOT, run_kgauge, run_python

INSTALLED = int(bindings_version.partition(".")[0])
OTHER = {12: 13, 13: 12}[INSTALLED]
CURE = f'pip install ".[cu{OTHER}]"'
HEADERS = {
    "cuda_runtime": "cuda_runtime.h",
    "cuda_cccl": "cuda/std/version",
    "cuda_nvcc": "crt/host_defines.h",
    "cuda_cupti": "cupti.h",
}


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def wheel(root, major, name):
    return root / "nvidia" / ("cu13" if major == 13 else name)


def add_library(root, major, name, code):
    put(path := wheel(root, major, f"cuda_{name}") / "lib" / f"lib{name}.so.{major}")
    build = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-x", "c", "-", "-o", path]
    subprocess.run(build, input=code, text=True, check=True)


def add_torch(root, cuda):
    put(root / "torch/__init__.py", "raise ImportError('finding the version must not import torch')")
    put(root / "torch/version.py", f"__version__ = '2.8.0'\ncuda: Optional[str] = '{cuda}'\nhip = None\n")


@pytest.fixture
def env(tmp_path):
    return {"PYTHONPATH": f"{tmp_path}:{ROOT / 'src'}"}


@pytest.fixture
def other_torch(tmp_path, env):
    """A torch for the other major version, with the wheels that torch itself brings."""
    add_torch(tmp_path, f"{OTHER}.8")
    add_library(tmp_path, OTHER, "nvrtc", f"void nvrtcVersion(int* a, int* b) {{ *a = {OTHER}, *b = 8; }}")
    add_library(tmp_path, OTHER, "cupti", "int cuptiGetVersion(int* version) { *version = 26; return 0; }")
    for name in ("cuda_runtime", "cuda_cupti"):
        put(wheel(tmp_path, OTHER, name) / "include" / HEADERS[name])
    put(wheel(tmp_path, OTHER, "cuda_cupti") / "include/cupti_version.h", "#define CUPTI_API_VERSION 26")
    return env


CHOSEN = """
from kgauge.cupti import library
from kgauge.runtime.compile import nvrtc, toolkit
print((nvrtc.nvrtc_version(), library.version(), toolkit.header_dirs(), library.include_dirs()))
"""


def test_libraries_and_headers_all_have_torchs_major_version(tmp_path, other_torch):
    for name, header in HEADERS.items():
        put(wheel(tmp_path, OTHER, name) / "include" / header)
    done = run_python("-c", CHOSEN, env=other_torch)
    assert done.returncode == 0, done.stderr
    nvrtc, cupti, for_kernels, for_callbacks = ast.literal_eval(done.stdout)
    assert (nvrtc, cupti) == (f"NVRTC {OTHER}.8", 26)
    assert set(for_kernels) <= set(for_callbacks) == {str(wheel(tmp_path, OTHER, n) / "include") for n in HEADERS}


@pytest.mark.skipif(OTHER != 12, reason="a toolkit of CUDA 13 on this machine would supply what is missing")
def test_a_missing_header_is_not_taken_from_the_other_major_version(other_torch):
    done = run_python("-c", CHOSEN, env=other_torch)
    assert "SetupError: CUDA 12's <crt/host_defines.h> was not found" in done.stderr and CURE in done.stderr


def test_doctor_names_the_mismatch_and_the_cure(other_torch):
    done = run_kgauge("doctor", env=other_torch)
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("MISMATCH"))
    assert done.returncode == 1
    assert all(part in line for part in (f"[cu{INSTALLED}]", f"torch is built for CUDA {OTHER}.8", CURE))


@pytest.mark.parametrize(("cuda", "status"), [(f"{INSTALLED}.1", 0), ("11.8", 1)])
def test_doctor_accepts_another_minor_version_and_no_unknown_major_one(tmp_path, env, cuda, status):
    add_torch(tmp_path, cuda)
    done = run_kgauge("doctor", env=env)
    assert (done.returncode, "MISMATCH" in done.stdout, f"NVRTC {INSTALLED}." in done.stdout) == (status, status, True)


def test_a_kernel_that_lacks_a_header_gets_the_cure(monkeypatch):
    monkeypatch.setattr(toolkit, "header_dir", lambda component: None)
    monkeypatch.setattr(toolkit, "header_dirs", toolkit.header_dirs.__wrapped__)
    with pytest.raises(kg.CompileError, match=rf"(?s)cuda/std/array.*\[cu{INSTALLED}\]"):
        compile_ptx(Program("#include <cuda/std/array>\n__global__ void lacking() {}", "lacking"), "sm_90")


@pytest.mark.skipif(driver.is_installed(), reason="needs a machine without a driver")
@pytest.mark.parametrize("version", [130200, 130501, None])
def test_a_cupti_that_needs_a_driver_is_never_called_without_one(tmp_path, env, version):
    add_torch(tmp_path, "13.2")
    names = ("GetVersion", "GetResultString", "ProfilerHostGetSupportedChips", "ActivityGetNextRecord")
    add_library(tmp_path, 13, "cupti", "".join(f"void cupti{name}(void) {{ __builtin_trap(); }}" for name in names))
    for header in HEADERS.values():
        put(tmp_path / "nvidia/cu13/include" / header)
    if version:
        put(tmp_path / "nvidia/cu13/include/cupti_version.h", f"#define CUPTI_API_VERSION {version}")
    doctor, metrics = run_kgauge("doctor", env=env), run_kgauge("metrics", "--chip", "GH100", env=env)
    assert "without an NVIDIA driver" in doctor.stdout and "timers were not tested" in doctor.stdout
    assert metrics.returncode == 2 and "without an NVIDIA driver" in metrics.stderr and "==13.0" in metrics.stderr
