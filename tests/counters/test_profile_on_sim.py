"""`profile` without a GPU, and its command."""

import json
from pathlib import Path

import numpy as np
import pytest
from recorded_kernels import kernel

import kgauge as kg
from kgauge.counters.profile import Profile
from kgauge.counters.source import disassembly
from kgauge.errors import InputError, SetupError
from kgauge.suite.profiles import profiles_json
from kgauge.suite.results import Row

from json_fields import fields

SOURCE = """extern "C" __global__ void table(float* x, int n) {
  float local[LENGTH];
  for (int i = 0; i < LENGTH; i++) local[i] = sinf(x[0] + i);
  if (blockIdx.x + threadIdx.x == 0) x[1] += local[n];
  if (n < 0) printf("%d", n);
}"""
SUITE = f"""
TABLE = kg.Kernel('''{SOURCE}''', "table", defines={{"LENGTH": 200}})

def bench_table():
    print("noise")
    return kg.Case({{"table": lambda x: TABLE.launch(4, 32, x, 0), "broken": lambda x: 1 / 0}}, args=(np.ones(2, "f"),))
"""


def launcher(length, grid=1, block=32, **options):
    table = kg.Kernel(SOURCE, "table", defines={"LENGTH": length})
    return lambda x: table.launch(grid, block, x, 0, **options)


def test_the_compiled_kernel_shows_and_no_time_does():
    x, launch = np.float32([np.pi / 2, 0]), launcher(200, shared_bytes=100_000)
    found = kg.profile(lambda x: [launch(x), launch(x)], (x,))
    (table,) = found
    assert (table.name, table.launches, table.duration_us, table.lines) == ("table", 2, None, ())
    assert table.local_bytes >= 800 and (table.occupancy, table.occupancy_limit) == (2 / 64, "shared memory")
    assert table.waves == 1 / 264 and x[1] == 2
    spills, small_grid = table.findings
    assert (spills.code, spills.line, spills.speedup, small_grid.code, small_grid.line) == (
        "spills",
        3,
        None,
        "small_grid",
        1,
    )
    assert "no times, stalls, transactions or estimates" in str(found) and "µs" not in str(found)


@pytest.mark.parametrize("grid, codes", [(132, []), (133, ["tail_wave"]), (1000, [])])
def test_a_librarys_small_stack_is_no_spill_and_waves_are_counted(grid, codes):
    (table,) = kg.profile(launcher(1, grid), (np.ones(2, np.float32),))
    assert [finding.code for finding in table.findings] == codes and table.local_bytes


def test_a_fused_function_and_a_call_without_kernels():
    x = np.ones(64, np.float32)
    assert kg.profile(kg.fuse(lambda x: x * 2 + 1), (x,))[0].registers > 0
    assert "launched no kernel" in str(kg.profile(np.sum, (x,)))


def test_without_nvdisasm_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_binary_utility", lambda name: None)
    monkeypatch.setattr(
        "shutil.which", lambda name, path=None, which=disassembly.shutil.which: None if path else which(name)
    )
    monkeypatch.setattr(disassembly, "nvdisasm", disassembly.nvdisasm.__wrapped__)
    with pytest.raises(SetupError):
        disassembly.nvdisasm()
    (table,) = kg.profile(launcher(200), (np.ones(2, np.float32),))
    assert "pip install nvidia-cuda-nvdisasm" in table.notes[0] and table.findings[0].code == "spills"


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: kg.profile(3), "profile takes a callable"),
        (lambda: kg.profile(np.sum, np.ones(2)), "args must be a tuple"),
        (lambda: kg.profile(print, cache="hot"), "Unknown cache 'hot'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_the_command_keeps_going_after_a_failure_and_its_json_is_clean(cli, write):
    done = cli("profile", write(SUITE), "--json", "-")
    assert done.status == 1 and "spills at kernel.cu:3" in done.err and "ZeroDivisionError" in done.err
    stored = json.loads(done.out)
    assert (stored["format"], stored["version"]) == ("kgauge-profile", 1)
    assert [(row["status"], len(row["kernels"])) for row in stored["rows"]] == [("ok", 1), ("failed", 0)]


@pytest.mark.parametrize("output, message", [("no/out.json", "does not exist"), ("a-benchmark.py", "path of its own")])
def test_the_command_refuses_a_bad_output_first(cli, write, output, message):
    done = cli("profile", write("raise SystemExit(7)"), "--json", output)
    assert done.status == 2 and message in done.err


def test_the_file_keeps_the_fields_of_version_1():
    rows = [(Row("b", {}, "fault", "ok"), Profile((kernel("cuda_uncoalesced fault"),), "NVIDIA H200", "cold"))]
    old = json.loads((Path(__file__).with_name("samples") / "profile_v1.json").read_text())
    assert ("rows", "kernels", "findings", "speedup") in fields(old)
    assert fields(old) <= fields(json.loads(profiles_json(rows, "NVIDIA H200", "cold")))
