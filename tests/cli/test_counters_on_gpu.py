"""The commands that read counters, as a user types them."""

import json
import re

import pytest

from kgauge.counters.metrics.overview import DRAM_READ, OVERVIEW

from processes import run_kgauge

pytestmark = pytest.mark.gpu
COPY_BYTES = 1 << 28
SUITE = f"""
import numpy as np, cupy, kgauge as kg

SOURCE = '''#include <kgauge/scope.cuh>
extern "C" __global__ void copy(const float4* from, float4* to) {{
  KG_TRACE_KERNEL();
  KG_SCOPE("move");
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  to[i] = from[i];
}}'''
COPY = kg.Kernel(SOURCE, "copy")

def bench_copy():
    a, b = cupy.zeros({COPY_BYTES}, np.uint8), cupy.empty({COPY_BYTES}, np.uint8)
    a.set(np.resize(np.arange(251, dtype=np.uint8), {COPY_BYTES}))
    return kg.Case({{"copy": lambda a, b: COPY.launch(a.size // 16384, 1024, a, b)}}, args=(a, b), nbytes=2 * a.nbytes)

if __name__ == "__main__":
    x = cupy.zeros(1 << 12, np.float32)
    for _ in range(3):
        COPY.launch(1, 1024, x, x)
"""


@pytest.fixture
def kgauge(tmp_path):
    pytest.importorskip("cupy")
    (tmp_path / "suite.py").write_text(SUITE)

    def run(*arguments):
        done = run_kgauge(*arguments, cwd=tmp_path, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_count(kgauge, tmp_path):
    assert "DRAM read" in kgauge("count", "suite.py", "--metrics", DRAM_READ, "--json", "counts.json")
    (row,) = json.loads((tmp_path / "counts.json").read_text())["rows"]
    assert [kernel["values"][DRAM_READ] for kernel in row["kernels"]] == [pytest.approx(COPY_BYTES, rel=0.02)]


def test_metrics_asks_the_card_for_its_chip(kgauge):
    assert re.fullmatch(r"\d+ passes on the G[A-Z]\d+\w*\n", kgauge("metrics", "--passes", ",".join(OVERVIEW)))


def test_explain(kgauge, tmp_path):
    printed = kgauge("explain", "suite.py", "-o", "page.html")
    assert "memory" in printed and "not available" not in printed
    assert "Scopes across SMs in <code>copy</code>" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("options", [(), ("--metrics", "live")], ids=["plain", "live"])
def test_trace_has_arrows_in_a_process_without_torch(kgauge, tmp_path, options):
    printed = kgauge("trace", "suite.py", *options, "-o", "run.json", "-o", "run.pftrace")
    phases = [event["ph"] for event in json.loads((tmp_path / "run.json").read_text())["traceEvents"]]
    assert "move" in printed and "kg_timer" not in printed
    assert phases.count("s") == phases.count("f") >= 3, printed
    assert ("C" in phases) == bool(options)
    assert (tmp_path / "run.pftrace").stat().st_size
