import csv
import json
import os
import re
from pathlib import Path

import pytest

from kgauge.cli.commands import bench
from kgauge.runtime.cuda import driver

from processes import ROOT, run_kgauge, run_python

QUICK = ("--max-time", "0")
SWEEP = """
    @kg.cases([dict(hidden=8), dict(hidden=16)])
    @kg.axes(tokens=[1, 2])
    def bench_sum(hidden, tokens):
        return kg.Case({"sum": np.sum, "dot": lambda x: x @ x}, args=(np.ones(hidden),), nbytes=64, check=kg.close())

    def bench_bare():
        return time.time
"""


def saved(path="out.json"):
    return json.loads(Path(path).read_text())


def statuses(path="out.json"):
    return [(row["benchmark"], row["entry"], row["status"]) for row in saved(path)["rows"]]


def test_a_sweep_with_its_table_and_files(cli, write):
    done = cli("bench", write(SWEEP), *QUICK, "--json", "out.json", "--csv", "out.csv")
    assert done.status == 0
    assert "sum on sim (this CPU; not a GPU time)" in done.out and "bare on sim" in done.out
    assert "[5/5] bare" in done.err
    rows, table = saved()["rows"], list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [tuple(row["parameters"].values()) for row in rows[:8:2]] == [(8, 1), (8, 2), (16, 1), (16, 2)]
    assert [float(line["median_us"]) for line in table] == [row["median_us"] for row in rows]
    assert [line["param_hidden"] for line in table[-2:]] == ["16", ""]
    assert saved()["complete"] and saved()["environment"]["versions"]["numpy"]


def test_ratios_their_geometric_mean_and_the_worst_row(cli, write, scripted, monkeypatch):
    monkeypatch.setattr("builtins.gpu", scripted, raising=False)
    file = write("""
        @kg.axes(us=[25, 400, 12.5])
        def bench_run(us):
            return kg.Case({"old": lambda: gpu.run(99.1), "new": lambda: gpu.run(us - 0.9)}, nbytes=1e8, flops=1e9)
    """)
    out = cli("bench", file, "--cache", "warm", "--max-time", "5").out
    assert re.search(r"25 +new +25.00 +24.98 to 25.02 +4,000.0 GB/s \(119% of peak\) +40.0 TFLOP/s +4.00× +faster", out)
    assert "new: geometric mean 2.00× over 3 rows, worst 0.25× at us=400" in out
    assert "above_peak: The bandwidth" in out


def test_k_picks_rows_and_a_dash_is_standard_output(cli, write):
    done = cli("bench", write(SWEEP + "\n    print('chatter')"), *QUICK, "-k", "hidden=16, tokens=2", "--json", "-")
    assert [row["entry"] for row in json.loads(done.out)["rows"]] == ["sum", "dot"]
    assert "chatter" in done.err and "median µs" in done.err


def test_a_failure_costs_one_row(cli, write):
    file = write("""
        def bench_broken():
            raise ValueError("in set-up")

        def bench_exits():
            raise SystemExit(0)

        def bench_nothing():
            pass

        def bench_mixed():
            calls = iter(range(4))
            entries = {"fine": int, "huge": lambda: np.empty(1 << 60, "u1"), "late": lambda: next(calls)}
            return entries | {"skips": lambda: kg.skip("no fp8"), "last": int}
    """)
    done = cli("bench", file, *QUICK, "--json", "out.json")
    assert done.status == 1
    assert [status for *_, status in statuses()] == [*["failed"] * 3, "ok", "failed", "failed", "skipped", "ok"]
    for text in ("ValueError: in set-up", "must return a callable", "huge: failed: out of memory", "skipped: no fp8"):
        assert text in done.out


def test_a_skipped_row_is_no_failure(cli, write):
    assert cli("bench", write("def bench_a(): kg.skip('too big')"), "--json", "out.json").status == 0
    assert statuses() == [("a", "", "skipped")]


def test_checks_with_a_baseline_that_works_in_place_or_fails(cli, write):
    file = write("""
        def case(first):
            entries = {"first": first, "right": np.negative, "off": np.positive}
            return kg.Case(entries, args=(np.ones(4),), check=kg.close())

        def bench_in_place():
            return case(lambda x: np.negative(x, out=x))

        def bench_no_baseline():
            return case(lambda x: 1 / 0)
    """)
    done = cli("bench", file, *QUICK, "--json", "out.json")
    assert done.status == 1
    assert [status for *_, status in statuses()] == ["ok", "ok", "wrong", "failed", "ok", "ok"]
    assert "4 of 4 values differ" in done.out
    assert all("not checked" in row["message"] and "speedup" not in row for row in saved()["rows"][4:])


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
@pytest.mark.parametrize("repeat", [1, 2])
def test_an_interrupted_run_keeps_its_rows(write, tmp_path, name, repeat):
    file = write(f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @kg.axes(n=[1, 2, 3])
        def bench_a(n):
            if n == 3:
                os.kill(os.getppid() if {repeat} > 1 else os.getpid(), signal.{name})
                time.sleep(30)
            return int
    """)
    start = "import signal; signal.signal(2, signal.default_int_handler); from kgauge.cli.app import main; main()"
    done = run_python("-c", start, "bench", file, *QUICK, "--repeat", repeat, "--json", tmp_path / "out.json")
    assert done.returncode == 130, done.stderr
    assert len(statuses(tmp_path / "out.json")) == 2 and not saved(tmp_path / "out.json")["complete"]
    assert "median µs" in done.stdout


def test_rows_reach_the_disk_while_the_run_goes_on(cli, write, monkeypatch):
    monkeypatch.setattr(bench, "_CHECKPOINT_S", 0)
    file = write("def bench_a(): return int\ndef bench_b(): kg.skip(open('out.json').read())")
    cli("bench", file, *QUICK, "--json", "out.json")
    meanwhile = json.loads(saved()["rows"][1]["message"])
    assert len(meanwhile["rows"]) == 1 and not meanwhile["complete"]


def test_repeat_uses_separate_processes(write, tmp_path):
    file = write("@kg.axes(f=[lambda: 0, lambda: 1, object()])\ndef bench_a(f):\n print(os.getpid())\n return int")
    done = run_kgauge("bench", file, *QUICK, "--repeat", 2, "--json", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    assert len(set(re.findall(r"^\d+$", done.stdout, re.MULTILINE))) == 2
    assert [len(row["runs"]) for row in saved(tmp_path / "out.json")["rows"]] == [2, 2, 2]


def test_a_users_text_stays_text(cli, write):
    file = write(r"""
        @kg.axes(name=["[red]x[/blue]", "=1+1", "a\x1b[2Jb"])
        def bench_a(name):
            return {"[/]": int}
    """)
    done = cli("bench", file, *QUICK, "--csv", "out.csv")
    assert "[red]x[/blue]" in done.out and "[/]" in done.out and "\x1b" not in done.out + done.err
    assert "'=1+1" in Path("out.csv").read_text()


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("def bench_a(:", [], "does not import"),
        ("import no_such_module", [], "does not import at line 4"),
        ("x = 1", [], "has no benchmark"),
        ("@kg.axes(n=[])\ndef bench_a(n): pass", [], "one or more values"),
        ("@kg.axes(a=range(999), b=range(999))\ndef bench_a(a, b): pass", [], "over 100,000 rows"),
        (SWEEP, ["-k", "zzz"], "matches 'zzz'"),
        (SWEEP, ["--timer", "sundial"], "Unknown timer"),
        (SWEEP, ["--timer", "cuda_event"], "sim platform has no"),
        (SWEEP, ["--platform", "tpu"], "Unknown platform"),
        (SWEEP, ["--json", "nowhere/out.json"], "does not exist"),
        (SWEEP, ["--json", "a-benchmark.py"], "a path of its own"),
        (SWEEP, ["--json", "same", "--csv", "same"], "a path of its own"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, write, text, arguments, message):
    done = cli("bench", write(text), *arguments)
    assert done.status == 2 and done.out == ""
    assert message in done.err and len(done.err.splitlines()) == 1


def test_a_missing_file(cli):
    done = cli("bench", "absent.py")
    assert done.status == 2 and "absent.py does not exist" in done.err


@pytest.mark.skipif(driver.is_installed(), reason="needs a machine without a driver")
@pytest.mark.parametrize("command", ["bench", "doctor"])
def test_cuda_without_a_driver(cli, write, command):
    done = cli(command, *[write(SWEEP)] * (command == "bench"), "--platform", "cuda")
    assert done.status == 2 and "needs an NVIDIA driver" in done.err


def test_sim_without_a_compiler():
    done = run_kgauge("bench", ROOT / "examples/swiglu.py", env={"CXX": "no-such-compiler"})
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "needs a C++ compiler" in done.stderr.splitlines()[-1]


def test_doctor_on_sim(cli):
    done = cli("doctor")
    assert done.status == 0 and "NVRTC" in done.out and "timers were not tested" in done.out


def test_doctor_finds_a_timer_that_is_off(cli, scripted, monkeypatch):
    monkeypatch.setattr("kgauge.cli.commands.doctor.open_platform", lambda name: scripted)
    assert re.search(r"cuda_event +20.90 +20.90 +ok", cli("doctor").out)
    scripted.api.cuEventElapsedTime = lambda a, b: (0, 1.1 * (b.ns - a.ns) / 1e6)
    done = cli("doctor")
    assert done.status == 1 and re.search(r"cuda_event +200.90 +\S+ +FAIL", done.out)


def test_the_examples_run(tmp_path, monkeypatch):
    # A thread's own time leaves out what other processes take from it.
    (tmp_path / "sitecustomize.py").write_text(
        "import time\ntime.perf_counter, time.perf_counter_ns = time.thread_time, time.thread_time_ns\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    timed = run_python(ROOT / "examples/time_and_compare.py")
    assert timed.returncode == 0 and "wrong" in timed.stdout, timed.stderr
    gated = run_python(ROOT / "examples/gate_a_pull_request.py", cwd=tmp_path)
    assert gated.returncode == 0 and "regressed" in gated.stdout, gated.stderr


def test_partials_and_decorated_benchmarks_are_run(cli, write):
    text = """
        import functools

        @kg.axes(size=[1, 2], kind=["a", "b"])
        def template(size, kind):
            return int

        class Wrapper:
            def __init__(self, function):
                self.__wrapped__ = function

            def __call__(self, **parameters):
                return self.__wrapped__(**parameters)

        bench_partial = functools.partial(template, kind="c")
        bench_cached = functools.cache(lambda: int)
        bench_wrapped = Wrapper(template)
        bench_sizes = [1, 2]
    """
    done = cli("bench", write(text), "--max-time", 0, "--json", "-")
    rows = [(row["benchmark"], *row["parameters"].values()) for row in json.loads(done.out)["rows"]]
    assert done.status == 0
    assert rows == [("partial", 1), ("partial", 2), ("cached",), *(("wrapped", n, k) for n in (1, 2) for k in "ab")]
    done = cli("bench", write("bench_case = kg.Case(int)"))
    assert done.status == 2 and "Make it a function" in done.err
