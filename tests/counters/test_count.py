import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import kgauge as kg
from kgauge.counters.metrics.overview import DRAM_READ, OVERVIEW
from kgauge.cupti import holder, library
from kgauge.display.text import as_text
from kgauge.errors import CountersError, InputError
from kgauge.suite.benchmark_file import BenchmarkPoint
from kgauge.suite.counts import count_parts, count_point, counts_json

from json_fields import fields


def values(report):
    return [(kernel.name, kernel.values[report.metrics[0]]) for kernel in report]


def test_each_kernel_gets_the_overview(scripted):
    report = kg.count(lambda: [scripted.launch("a", 1), scripted.launch("b", 2)])
    assert values(report) == [("a", 1), ("b", 2)] and tuple(report[0].values) == OVERVIEW
    assert report.passes == 9 and "9 passes" in str(report) and scripted.released


def test_every_pass_starts_from_the_same_state_and_the_call_is_applied_once(scripted):
    x, y, state, seen = np.zeros(4), np.zeros(4), [], set()

    def step(x, *, y):
        seen.add((x[0], y[0], len(state)))
        x += 1
        y += 2
        state.append(1)
        scripted.launch()

    def setup():
        assert not scripted.running
        state.clear()

    kg.count(step, (x,), kwargs={"y": y}, setup=setup)
    assert seen == {(0, 0, 0)} and (x[0], y[0]) == (1, 2)


def test_kernels_that_differ_between_passes_are_an_error(scripted):
    calls = itertools.count()
    with pytest.raises(CountersError, match=r"differ between passes: launch 1 changed .* in pass 3.*setup="):
        kg.count(lambda: scripted.launch("odd" if next(calls) == 6 else "usual"))
    assert scripted.released


@pytest.mark.parametrize("is_odd", [lambda n: n % 2, lambda n: n > 6], ids=["alternating", "from some call on"])
def test_differing_kernels_are_found_without_the_callback_too(scripted, is_odd):
    scripted.subscription_taken, calls = True, itertools.count()
    with pytest.raises(CountersError, match=r"differ between passes: kernel 1 was \w+<<<.*, and then \w+<<<"):
        kg.count(lambda: scripted.launch("odd" if is_odd(next(calls)) else "usual"))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failing_callable_leaves_the_arrays_and_frees_the_profiler(scripted, error):
    def fail(x):
        x += 1
        scripted.launch()
        if scripted.running:
            raise error

    x = np.zeros(4)
    with pytest.raises(error):
        kg.count(fail, (x,))
    assert scripted.released and not x.any()


def test_a_graph_launch_is_one_range_among_kernels(scripted):
    def mixed():
        scripted.launch("a", 1)
        scripted.launch_graph(10, 20)
        scripted.launch("b", 2)
        scripted.launch("c", 3)

    report = kg.count(mixed)
    assert values(report) == [("a", 1), ("graph launch of 2 kernels", 30), ("b", 2), ("c", 3)]
    assert report.passes == 27 and scripted.released
    scripted.subscription_taken = True
    report = kg.count(mixed)
    assert values(report) == [("whole call of 5 kernels", 36)] and "whole call is one range" in report.notes[0]
    assert values(kg.count(lambda: scripted.launch_graph(5))) == [("graph launch of 1 kernel", 5)]


def test_launches_that_the_callback_misses_are_still_counted(scripted):
    assert values(kg.count(lambda: scripted._run("unseen", 7, 1, 0))) == [("unseen", 7)]


@pytest.mark.parametrize(("value", "noted"), [(107, True), (100, False)])
def test_a_percentage_above_100_gets_a_note(scripted, value, noted):
    report = kg.count(lambda: scripted.launch("k", value), metrics=["lts__t_sector_hit_rate.pct"])
    assert ["L2 hit rate" in note for note in report.notes] == [True] * noted


def test_a_call_without_kernels_says_so(scripted):
    report = kg.count(lambda: None)
    assert len(report) == report.passes == 0 and "no kernel" in report.notes[0]


def test_too_many_kernels_are_refused_before_any_pass(scripted):
    with pytest.raises(CountersError, match="over 1,024 kernels"):
        kg.count(lambda: [scripted.launch() for _ in range(1025)])
    assert scripted.decodes == 0


@pytest.mark.parametrize(
    "function, status, cure",
    [
        ("cuptiProfilerInitialize", 35, "NVreg_RestrictProfilingToAdminUsers=0"),
        ("cuptiRangeProfilerEnable", 35, "NVreg_RestrictProfilingToAdminUsers=0"),
        ("cuptiRangeProfilerEnable", 39, "dcgmi profile --pause"),
        ("cuptiRangeProfilerSetConfig", 26, "dcgmi profile --pause"),
        ("cuptiRangeProfilerStart", 41, "confidential-compute"),
        ("cuptiRangeProfilerStop", 999, "no other profiler"),
        ("cuptiRangeProfilerDecodeData", 8, "fewer metrics"),
    ],
)
def test_each_failure_says_what_to_do_and_frees_the_profiler(scripted, function, status, cure):
    scripted.failures[function] = status
    with pytest.raises(CountersError, match=cure):
        kg.count(scripted.launch)
    assert scripted.released
    scripted.failures.clear()
    assert len(kg.count(scripted.launch)) == 1


def test_confidential_compute_is_found_before_the_profiler_starts(scripted):
    scripted.confidential = True
    with pytest.raises(CountersError, match="confidential-compute mode"):
        kg.count(scripted.launch)


def test_an_old_cupti_is_named(scripted, monkeypatch):
    monkeypatch.setattr(library, "version", lambda: 23)
    with pytest.raises(CountersError, match=r"CUPTI 12\.6 or newer"):
        kg.count(scripted.launch)


def test_count_inside_a_trace_is_refused_before_it_calls(scripted):
    with holder.hold("activity", "kg.trace"), pytest.raises(CountersError, match=r"inside kg\.trace"):
        kg.count(scripted.launch)
    assert not scripted.kernels


@pytest.mark.parametrize("options", [{"fn": 3}, {"args": np.zeros(2)}, {"cache": "hot"}, {"setup": 1}, {"kwargs": [1]}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(InputError):
        kg.count(**{"fn": print} | options)


def test_rows_become_a_table_and_a_file_and_a_failure_costs_one_row(scripted):
    entries = {
        "bad": lambda: 1 / 0,
        "[red]good": lambda: scripted.launch("[/k]", 4096),
        "nan": lambda: scripted.launch("n", np.nan),
    }
    rows = list(count_point(BenchmarkPoint("b", {}, lambda: entries), [DRAM_READ], "cold"))
    text = as_text(part for row in rows for part in count_parts(*row))
    assert all(part in text for part in ("ZeroDivisionError", "[red]good", "[/k]", "DRAM read (bytes)", "4,096", "n/a"))
    stored = json.loads(counts_json(rows, "H100", "GH100"))
    assert stored["version"] == 1 and stored["rows"][0]["status"] == "failed"
    assert [row["kernels"][0]["values"][DRAM_READ] for row in stored["rows"][1:]] == [4096, None]


def test_the_file_keeps_the_fields_of_version_1(scripted):
    rows = count_point(BenchmarkPoint("b", {}, lambda: lambda: scripted.launch("k", 1)), OVERVIEW, "cold")
    old = json.loads((Path(__file__).with_name("samples") / "counters_v1.json").read_text())
    new = json.loads(counts_json(list(rows), "H100", "GH100"))
    assert (new["format"], ("rows", "kernels", "values", OVERVIEW[0]) in fields(old)) == (old["format"], True)
    assert fields(old) <= fields(new)


def test_no_permission_ends_the_command_rather_than_one_row(scripted):
    scripted.failures["cuptiRangeProfilerEnable"] = 35
    with pytest.raises(CountersError, match="ERR_NVGPUCTRPERM"):
        list(count_point(BenchmarkPoint("b", {}, lambda: scripted.launch), OVERVIEW, "cold"))


def test_the_gpu_that_does_the_work_is_counted(scripted, second_gpu):
    scripted.device_of = lambda name: 1
    report = kg.count(scripted.launch, ("k", 7))
    assert (values(report), report.device, report.notes) == ([("k", 7)], "Second GPU", ())


def test_launches_on_a_gpu_that_is_not_counted_get_a_note(scripted, second_gpu):
    scripted.device_of = lambda name: name == "far"
    report = kg.count(lambda: (scripted.launch("near", 7), scripted.launch("far", 8)))
    assert values(report) == [("near", 7)] and "cuda:1, which is left out" in str(report)
