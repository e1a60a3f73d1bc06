import dataclasses
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import kgauge as kg
from kgauge.cli.app import build_app
from kgauge.tuner.store.directory import Store
from kgauge.tuner.store.entries import read_entries

from processes import ROOT, run_kgauge

SAMPLE = Path(__file__).with_name("tuning-v1.json")


def shipped(store=None, **options):
    return kg.autotune({"ms": [2, 1]}, name="double", version=1, store=store, **options)(lambda x, ms: x * 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_is_read_however_it_was_saved(tmp_path, encoding):
    (copy := tmp_path / "tuned.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert shipped(copy, on_miss="error").config_for(np.ones(4)) == {"ms": 1}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1,', '"version": 2,', "Upgrade kgauge"),
        ("]\n}", "", "not JSON"),
        ("kgauge-tuning", "other", '"format"'),
        ('{"ms": 1}', "3", "got `int` - at `$.entries[0].config`"),
        ('"gpu": "none",', "", "missing required field `gpu`"),
    ],
)
def test_a_newer_or_damaged_file_is_explained_and_left_as_it_is(tmp_path, empty_store, caplog, old, new, words):
    (file := tmp_path / "tuned.json").write_text(text := SAMPLE.read_text().replace(old, new))
    with pytest.raises(kg.StoredDataError, match=re.escape(words)):
        shipped(file)
    shipped()(np.ones(4))
    (entry,) = Store().files()
    entry.write_text(text)
    assert shipped()(np.ones(4)).tolist() == [2] * 4
    assert words in caplog.text
    assert entry.read_text() == text


def test_a_shipped_file_is_only_read_and_a_directory_is_written(tmp_path):
    (file := tmp_path / "tuned.json").write_bytes(SAMPLE.read_bytes())
    shipped(file)(np.ones(5))
    shipped(tmp_path / "team")(np.ones(6))
    assert file.read_bytes() == SAMPLE.read_bytes()
    assert [entry.key.key for entry in Store().entries()] == [{"x.shape[0]": 5}]
    assert [entry.key.key for entry in Store(tmp_path / "team").entries()] == [{"x.shape[0]": 6}]


def test_an_entry_for_another_card_is_not_used():
    (entry,) = read_entries(SAMPLE)
    Store().put(dataclasses.replace(entry, key=dataclasses.replace(entry.key, platform="cuda", gpu="NVIDIA H200")))
    with pytest.raises(kg.TuningMissError):
        shipped(on_miss="error")(np.ones(4))


def test_a_store_that_cannot_be_written_costs_only_a_warning(empty_store, caplog):
    empty_store.write_text("in the way")
    assert shipped()(np.ones(2)).tolist() == [2, 2]
    assert "kept only in memory" in caplog.text


WRITER = """
import dataclasses, sys
from pathlib import Path
from kgauge.tuner.store.entries import read_entries
from kgauge.tuner.store.directory import Store
(entry,), writer = read_entries(Path(sys.argv[1])), int(sys.argv[2])
print("ready", flush=True)
sys.stdin.readline()
for step in range(40 if writer < 4 else 10**6):
    for sizes in ({"writer": writer, "step": step}, {"contested": step % 3}):
        Store().put(dataclasses.replace(entry, key=dataclasses.replace(entry.key, key=sizes)))
    print(step, flush=True)
"""


def test_eight_writers_of_which_four_are_killed_lose_no_finished_entry():
    options = {"env": {**os.environ, "PYTHONPATH": str(ROOT / "src")}, "stdin": -1, "stdout": -1, "text": True}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, SAMPLE, str(n)], **options) for n in range(8)]
    try:
        assert all(writer.stdout.readline() == "ready\n" for writer in writers)
        for writer in writers:
            writer.stdin.close()
        finished = set()
        for number, writer in enumerate(writers):
            if number >= 4:
                finished |= {(number, int(writer.stdout.readline())) for _ in range(number)}
                writer.kill()
        for number, writer in enumerate(writers):
            finished |= {(number, int(line)) for line in writer.stdout if line.endswith("\n")}
    finally:
        for writer in writers:
            writer.kill()
            writer.wait()
    keys = [entry.key.key for path in Store().files() for entry in read_entries(path)]
    assert {tuple(key.values()) for key in keys} >= finished | {(0,), (1,), (2,)}
    assert len(finished) >= 4 * 40 + 4 * 4


BENCHMARKS = """
import numpy as np, kgauge as kg
from virtual_clock import pause

@kg.autotune({"ms": [2, 0]}, name="[bold]double", on_miss="error", buckets={"x.shape[0]": "pow2"})
def double(x, ms):
    pause(ms)
    return x * 2

@kg.axes(size=[3, 4, 8])
def bench_double(size):
    return kg.Case(double, args=(np.ones(size),))
"""


def kgauge_tune(*arguments):
    result = CliRunner().invoke(
        build_app(["tune"]), ["tune", *map(str, arguments)], env={"COLUMNS": "200"}, catch_exceptions=False
    )
    return result.exit_code, result.output


def test_a_team_tunes_ahead_of_time_and_ships_the_results(tmp_path):
    (file := tmp_path / "bench_shipping.py").write_text(BENCHMARKS)
    exported = tmp_path / "tuned.json"
    missing = run_kgauge("tune", "check", file)
    assert (missing.returncode, missing.stderr.strip(), Store().entries()) == (1, "2 of 2 would miss.", [])
    status, table = kgauge_tune("run", file)
    assert (status, table.count(" tuned "), table.count("[bold]double")) == (0, 2, 2)
    assert "not a GPU time" in table
    assert kgauge_tune("check", file)[0] == 0
    assert kgauge_tune("check", file, "--all-buckets")[0] == 1
    assert kgauge_tune("export", exported) == (0, f"Exported 2 entries to {exported}.\n")
    plain = [(entry["key"], entry["config"]) for entry in json.loads(exported.read_text())["entries"]]
    assert plain == [({"x.shape[0]": size}, {"ms": 0}) for size in (4, 8)]
    assert kgauge_tune("clear", "--name", "other") == (0, "Deleted 0 entries.\n")
    assert kgauge_tune("clear") == (0, "Deleted 2 entries.\n")
    assert kgauge_tune("show")[1].startswith("No entries")
    assert kgauge_tune("check", file)[0] == 1
    assert kgauge_tune("import", exported)[0] == 0
    assert kgauge_tune("show")[1].count("ms=0") == 2
    assert run_kgauge("tune", "check", file).returncode == 0


def test_a_failing_row_costs_that_row_and_the_exit_status(tmp_path):
    (file := tmp_path / "bench_failing.py").write_text(BENCHMARKS.replace("x * 2", "x * 2 if len(x) < 8 else 1 / 0"))
    status, output = kgauge_tune("run", file)
    assert (status, len(Store().entries())) == (1, 1)
    assert "double[size=8] / double failed: TuneError" in output


def test_export_keeps_the_entries_that_only_the_file_has(tmp_path):
    (file := tmp_path / "tuned.json").write_bytes(SAMPLE.read_bytes())
    shipped(file)(np.ones(5))
    for options, sizes in (((), [4, 5]), (("--replace",), [5])):
        kgauge_tune("export", file, *options)
        assert [entry.key.key["x.shape[0]"] for entry in read_entries(file)] == sizes


def test_export_does_not_replace_another_kind_of_file(tmp_path):
    kgauge_tune("import", SAMPLE)
    (file := tmp_path / "bench.py").write_text(BENCHMARKS)
    with pytest.raises(kg.StoredDataError, match="not a valid tuning file"):
        kgauge_tune("export", file)
    assert file.read_text() == BENCHMARKS


def leftover(folder, name, age_s):
    (path := folder / f".{name}.{os.urandom(8).hex()}.tmp").write_text("{")
    os.utime(path, (time.time() - age_s,) * 2)
    return path


def test_what_killed_writers_leave_is_removed_and_a_live_writers_file_is_not(tmp_path):
    kgauge_tune("import", SAMPLE)
    (stored,) = Store().files()
    old, fresh = (leftover(stored.parent, stored.name, age_s) for age_s in (3600, 0))
    strangers = leftover(stored.parent, "notes.txt", 3600), leftover(tmp_path, "other.json", 3600)
    kg.autotune({"n": [1]}, check=False)(lambda n: n)()
    assert (old.exists(), fresh.exists()) == (False, True)
    beside_export = leftover(tmp_path, "tuned[1].json", 3600)
    kgauge_tune("export", tmp_path / "tuned[1].json")
    kgauge_tune("clear")
    assert not fresh.exists() and not beside_export.exists() and all(path.exists() for path in strangers)
