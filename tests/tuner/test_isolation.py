import ctypes
import os
import threading
import time

import numpy as np
import pytest
import torch

import kgauge as kg
from kgauge.runtime.arrays.libraries import view_of
from kgauge.tuner.candidates.tunables import Tunable
from kgauge.tuner.executors.serialization import pack, unpack
from kgauge.tuner.options import TuneOptions
from kgauge.tuner.race.evaluator import Task

from processes import run_python
from virtual_clock import pause, timing_out_only

HOSTILE = """
#include <kgauge/ptx.cuh>
extern "C" __global__ void increment(float* x, unsigned long long nowhere) {
  const unsigned long long start = kg::global_time_ns(), wait_ns = KIND == 0 ? 2e6 : KIND == 3 ? 8e9 : 0;
  while (threadIdx.x == 0 && kg::global_time_ns() - start < wait_ns) {}
  if (KIND == 2) *(volatile float*)nowhere = 1;
  x[threadIdx.x] += KIND == 1 ? 2 : 1;
}
"""


def test_a_segfault_an_exit_and_a_hang_each_cost_one_trial(monkeypatch):
    monkeypatch.setattr("kgauge.tuner.executors.remote._Line.call", timing_out_only({"how": "hang"}))

    def increment(x, how):
        pause(3 * (how == "slow"))
        {
            "segfault": lambda: ctypes.string_at(8),
            "exit": lambda: os._exit(3),
            "hang": lambda: time.sleep(600),
            "raise": lambda: 1 / 0,
        }.get(how, int)()
        x += 2 if how == "wrong" else 1

    x, space = np.zeros(8), {"how": ["slow", "segfault", "exit", "hang", "raise", "wrong", "quick"]}
    result = kg.tune(increment, space, (x,), isolate=True, timeout_s=2)
    assert result.best == {"how": "quick"}
    assert [trial.status for trial in result.trials] == ["ok", "crashed", "crashed", "timeout", "failed", "wrong", "ok"]
    assert "SIGSEGV" in result.trials[1].message
    assert not x.any()


@pytest.mark.gpu
def test_a_wrong_a_crashing_and_an_endless_kernel_leave_the_callers_context_working():
    import cupy

    x = cupy.zeros(32, np.float32)
    increment = kg.autotune({"KIND": range(5)}, grid=1, block=32, isolate=True, timeout_s=2)(
        kg.Kernel(HOSTILE, "increment")
    )
    increment(x, 8)
    assert [trial.status for trial in increment.last_result.trials] == ["ok", "wrong", "crashed", "timeout", "ok"]
    assert increment.best_config == {"KIND": 4}
    assert (x == 1).all()


@pytest.mark.gpu
def test_a_crash_without_isolation_is_explained():
    script = f"""
import cupy, kgauge as kg
kg.tune(kg.Kernel({HOSTILE!r}, "increment"), dict(KIND=[4, 2]), (cupy.zeros(32, "f4"), 8), grid=1, block=32)
"""
    assert "KIND=2 has crashed" in run_python("-c", script).stderr


def test_a_crash_in_a_build_or_late_in_the_race_costs_one_trial(tmp_path):
    calls, worn_out = [], tmp_path / "worn-out"

    def candidate(ms):
        calls.append(ms)
        if ms == 0 and (calls.count(0) > 8 or os.path.exists(worn_out)):
            open(worn_out, "w").close()
            os.abort()
        pause(ms)

    def build(config):
        if config["ms"] == 9:
            os._exit(1)

    result = kg.tune(candidate, {"ms": [1, 0, 9]}, build=build, isolate=True, check=False)
    assert [trial.status for trial in result.trials] == ["ok", "crashed", "crashed"]


def test_a_script_without_a_main_guard_can_isolate_its_decorated_function(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import numpy as np, kgauge as kg
print("started")
@kg.autotune({"n": [1, 2]}, isolate=True)
def increment(x, n):
    x += 1 if increment else 0
increment(x := np.zeros(2))
print(x)
""")
    done = run_python(script)
    assert done.stdout == "started\n[1. 1.]\n", done.stderr


def test_a_workers_arrays_keep_their_layouts_and_overlaps(backend):
    base = backend.put(np.arange(60, dtype=np.float32).reshape(6, 10))
    args = base[1:, 1:4], base.T, base[:0]
    part, whole, empty = unpack(pack(Task(Tunable(print, {}, TuneOptions()), args, {})), None).args
    for copy, original in zip((part, whole), args, strict=False):
        np.testing.assert_array_equal(backend.get(copy), backend.get(original))
        assert view_of(copy)[1:5] == view_of(original)[1:5]
        assert view_of(copy).pointer % 256 == view_of(original).pointer % 256
    part[0, 0] = -1
    assert (float(whole[1, 1]), float(base[1, 1]), len(empty)) == (-1, 11, 0)


def test_bfloat16_and_reversed_arrays_travel():
    args = torch.arange(4.0).bfloat16(), np.arange(4)[::-1]
    first, second = unpack(pack(Task(Tunable(print, {}, TuneOptions()), args, {})), None).args
    assert (first.tolist(), second.tolist()) == ([0, 1, 2, 3], [3, 2, 1, 0])


def test_what_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(kg.InputError, match="Cannot send"):
        kg.tune(lambda n: lock.locked(), {"n": [1]}, isolate=True)
