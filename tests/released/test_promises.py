"""Programs written against a release keep working, and what it stored still opens. Each folder here is a release."""

import pickle
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import kgauge as kg
from kgauge.tuner.candidates.sources import source_of

from processes import run_kgauge, run_python

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/interface.txt"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def unpickled(path):
    return pickle.loads(path.read_bytes())


def test_there_are_releases_and_each_has_programs():
    assert RELEASES and all(any(release.glob("manual/*.txt")) for release in RELEASES)


@each_release
def test_every_public_name_argument_and_flag_is_still_there(release):
    released = set((release / "interface.txt").read_text().splitlines())
    assert "bench(cache='cold')" in released
    assert released - runpy.run_path(str(HERE / "record.py"))["interface"]() == set()


@pytest.mark.parametrize("program", sorted(HERE.glob("*/manual/*.txt")), ids=lambda path: path.stem)
def test_the_manuals_programs_still_run(program, tmp_path):
    done = run_python(shutil.copy(program, tmp_path / "program.py"), cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]


@each_release
def test_a_results_file_opens(release):
    done = run_kgauge("compare", release / "results.json", release / "results.json")
    assert done.returncode == 0, done.stderr
    assert "cube / power" in done.stdout
    assert "cube / product" in done.stdout


@each_release
@pytest.mark.parametrize("store", ["store", "tuned.json"])
def test_tuning_entries_still_hit(release, store):
    @kg.autotune({"rows": [1, 8]}, buckets="pow2", on_miss="error", name="sums", version=1, store=release / store)
    def sums(x, *, rows):
        return rows

    assert sums(np.ones((30, 8))) == 8
    with pytest.raises(kg.TuningMissError):
        sums(np.ones((300, 8)))


def test_a_kernels_source_has_the_digest_that_its_stored_entries_hold():
    kernel = unpickled(HERE / "5f81f1a/other_objects.pickle")["kernel"]
    assert source_of([kernel, kg.close()]).digest == "d70462e521f5ea81f509f467"


@each_release
def test_pickled_results_open(release):
    measurement, comparison, tuned, timing = unpickled(release / "objects.pickle")
    assert [type(x) for x in (measurement, comparison, tuned)] == [kg.Measurement, kg.Comparison, kg.TuneResult]
    assert f"{measurement.median_us:,.2f}" in str(measurement)
    assert (list(comparison), comparison.baseline) == (["a", "b"], "a")
    assert comparison["b"].verdict in str(comparison)
    assert sorted(trial.config["n"] for trial in tuned.trials) == [1, 2]
    assert f"n={tuned.best['n']}" in str(tuned)
    assert (timing.host_wall_us, timing.device_wall_us) == (1.5, 0.9)

    old = unpickled(release / "other_objects.pickle")
    assert [warning.code for warning in old["warned"].warnings] == ["noisy"]
    assert (old["search"].best, len(old["search"].trials)) == ({"n": 1}, 3)
    assert "4,096" in str(old["counts"])
    assert (old["plan"].schedule, old["plan"].grid) == ("vector", 1)
    assert (str(old["error"]), old["error"].line) == ("no such name", 3)


@each_release
def test_a_pickled_trace_can_be_summarised_and_saved(release, tmp_path):
    old = unpickled(release / "other_objects.pickle")
    assert old["summary"]["store"].count == 2
    assert "step" in str(old["summary"])
    assert old["trace"].scopes()["name"].tolist() == ["store", "store"]
    old["trace"].save(tmp_path / "trace.json")
    assert '"step"' in (tmp_path / "trace.json").read_text()


@each_release
def test_pickled_callables_run(release):
    old, x = unpickled(release / "other_objects.pickle"), np.full(64, 3, np.float32)
    assert old["fused"](x, x).tolist() == [9] * 64
    assert old["fused"].plan(x, x).schedule == "strided"
    assert old["autotuned"](x).tolist() == old["runners"](x).tolist() == [3] * 64
    assert old["case"].check(x, 1.4 * x)
    old["kernel"].launch(1, 64, x)
    old["autotuned kernel"](x)
    assert x.tolist() == [81] * 64
