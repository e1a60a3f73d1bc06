import json

import pytest

from processes import run_python

PLUGIN = "kgauge.integrations.pytest_plugin"
TESTS = """
import os
import pytest
from kgauge.measure.sampler import sampler
from kgauge.measure.timers import cupti_timer
from scripted_gpu import ScriptedGpu

gpu = cupti_timer.activity = ScriptedGpu()
sampler.default_platform = lambda arrays: gpu

def test_changing(kgauge_bench):
    kgauge_bench(gpu.run, (float(os.environ["US"]),))

def test_steady(kgauge_bench):
    assert kgauge_bench(gpu.run, (50,), cache="warm").cache == "warm"
    kgauge_bench(gpu.run, (60,), name="longer")
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "test_speed.py").write_text(TESTS)

    def run_pytest(*flags, us=100):
        # Loaded by name alone, so that it makes no difference whether the entry point is installed.
        environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "US": str(us)}
        return run_python("-m", "pytest", "-p", PLUGIN, *flags, env=environment, cwd=tmp_path)

    return run_pytest


def test_a_baseline_is_saved_compared_and_updated(run, tmp_path):
    def medians():
        return sorted(round(row["median_us"]) for row in json.loads((tmp_path / "base.json").read_text())["rows"])

    saved = run("--kgauge-save=base.json", "-p", "xdist", "-n", "1")
    assert saved.returncode == 0, saved.stdout + saved.stderr
    assert medians() == [51, 65, 105]
    slower = run("--kgauge-compare=base.json", us=120)
    assert "1 failed, 1 passed" in slower.stdout and "regressed: +19.1%" in slower.stdout
    flags = "--kgauge-compare=base.json", "--kgauge-fail-above=30%", "--kgauge-save=base.json", "-k", "changing"
    assert run(*flags, us=120).returncode == 0
    assert medians() == [51, 65, 125]


def test_a_damaged_baseline_stops_the_session_and_is_left_alone(run, tmp_path):
    (tmp_path / "base.json").write_text("{")
    done = run("--kgauge-save=base.json")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "not JSON" in done.stderr
    assert (tmp_path / "base.json").read_text() == "{"


def test_the_plugin_imports_nothing_heavy():
    done = run_python("-c", f"import sys, {PLUGIN}; print(*sys.modules)")
    assert PLUGIN in done.stdout.split()
    assert not {"numpy", "torch", "cuda", "rich", "kgauge.measure"} & set(done.stdout.split())
