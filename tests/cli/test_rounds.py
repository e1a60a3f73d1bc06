import json
import re
import statistics
from pathlib import Path

import pytest

SLEEP = "def bench_nap(): return kg.Case(time.sleep, args=(0.001,), setup=lambda: print('set-up'))"
COLUMNS = {"Host ": "host_us", "Device ": "device_us", "Orch ": "orch_us", "Sched ": "sched_us", "": "elapsed_us"}


@pytest.mark.parametrize("flags", [[], ["--prepared"]])
def test_the_summary_lines_and_the_json_agree_with_the_rounds(cli, write, flags):
    done = cli("rounds", write(SLEEP), "--rounds", 25, "--json", "out.json", *flags)
    assert done.status == 0 and "on sim" in done.out and done.out.count("set-up") >= 25
    assert len(re.findall(r"^ +\d+( +\d+\.\d{3}){5}$", done.out, re.MULTILINE)) == 25
    (row,) = json.loads(Path("out.json").read_text())["rows"]
    for prefix, key in COLUMNS.items():
        values = sorted(each[key] for each in row["rounds"])
        assert f"\n{prefix}Avg: {row['avg'][key]:.3f} us\n" in done.out
        assert f"\n{prefix}Trimmed Avg: {row['trimmed_avg'][key]:.3f} us\n" in done.out
        assert row["avg"][key] == pytest.approx(statistics.mean(values))
        assert row["trimmed_avg"][key] == pytest.approx(statistics.mean(values[10:15]))
    for each in row["rounds"]:
        assert 1000 <= each["device_us"] <= each["host_us"]
        assert max(each["orch_us"], each["sched_us"]) <= each["elapsed_us"] <= each["host_us"]


def test_twenty_rounds_have_no_trimmed_average_and_no_trace(cli, write):
    done = cli("rounds", write(SLEEP), "--rounds", 20, "--trace", "run.json")
    assert "Avg:" in done.out and "Trimmed" not in done.out
    assert "tracing is off" in done.err and not Path("run.json").exists()


def test_one_round_can_be_traced(cli, write):
    file = write("def nap():\n with kg.zone('napping'): time.sleep(0.001)\ndef bench_a(): return nap")
    assert cli("rounds", file, "--trace", "run.json").status == 0
    assert "napping" in Path("run.json").read_text()


def test_a_failed_entry_spares_the_others(cli, write):
    done = cli("rounds", write("def bench_a(): return {'bad': lambda: 1 / 0, 'good': int}"), "--json", "-")
    assert done.status == 1
    assert [row["status"] for row in json.loads(done.out)["rows"]] == ["failed", "ok"]
    assert cli("rounds", write(SLEEP), "--rounds", 0).status == 2
