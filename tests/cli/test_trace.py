import json

import pytest

from processes import ROOT, run_kgauge, run_python

SCRIPT = """
import os, signal, sys, time
import kgauge as kg
import helper

with kg.zone(f"{__name__} {sys.argv[1:]}"):
    os.chdir("/")
    ENDING
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("pass", 0),
        ("1 / 0", 1),
        ("sys.exit(7)", 7),
        ("raise KeyboardInterrupt", 130),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(20)", 143),
    ],
)
def test_the_trace_is_saved_however_the_script_ends(tmp_path, ending, status):
    (tmp_path / "helper.py").touch()
    (tmp_path / "script.py").write_text(SCRIPT.replace("ENDING", ending))
    done = run_kgauge("trace", "script.py", "-o", "run.json", "--size", "3", "--", "-o", cwd=tmp_path)
    name = "__main__ ['--size', '3', '-o']"
    assert (done.returncode, name in done.stdout) == (status, True), done.stderr
    assert name in [event["name"] for event in json.loads((tmp_path / "run.json").read_text())["traceEvents"]]
    assert ("ZeroDivisionError" in done.stderr) == (status == 1) and "runpy" not in done.stderr


@pytest.mark.parametrize("arguments", [["missing.py"], ["s.py", "-o", "a.txt"], ["s.py", "--metrics", "live"]])
def test_bad_input_is_refused_before_the_script_runs(tmp_path, arguments):
    (tmp_path / "s.py").write_text("print('ran')")
    done = run_kgauge("trace", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "") and done.stderr.startswith("kgauge: error:")


def test_the_example_finds_the_slow_phase(tmp_path):
    pytest.importorskip("perfetto")
    done = run_python(ROOT / "examples/find_a_slow_phase.py", cwd=tmp_path)
    assert "The slow phase is 'sum'" in done.stdout, done.stderr
    assert (tmp_path / "slow_phase.pftrace").stat().st_size > 10_000
