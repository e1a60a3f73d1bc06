import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from processes import ROOT, run_python

EXERCISE = Path(__file__).with_name("exercise_schedules.py")
OVERRUN = """
import numpy as np, kgauge as kg
kg.Kernel("__global__ void k(float* x) { x[threadIdx.x] = 1; }", "k").launch(1, 1001, np.zeros(1000, "f"))
"""


@pytest.fixture
def asan():
    library = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    if not Path(library).is_absolute():
        pytest.skip("g++ has no AddressSanitizer here")
    return {"LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0", "KGAUGE_SIM_ASAN": "1"}


def test_every_schedule_is_clean_under_address_sanitizer(asan):
    done = run_python(EXERCISE, "numpy", env=asan)
    assert (done.returncode, done.stdout) == (0, "all right\n"), done.stderr[-3000:]


def test_address_sanitizer_does_see_an_overrun(asan):
    assert "heap-buffer-overflow" in run_python("-c", OVERRUN, env=asan).stderr


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_every_schedule_is_clean_under_compute_sanitizer(tool, monkeypatch):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on PATH")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"))
    options = ["--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no", "--kernel-name", "kns=kg_"]
    done = subprocess.run(
        ["compute-sanitizer", *options, sys.executable, EXERCISE, "cupy"], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
    assert "all right" in done.stdout
