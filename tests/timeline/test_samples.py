"""Sampled counters, from a scripted CUPTI that goes through the real structs and the real C reader."""

import contextlib
import ctypes
import time
from types import SimpleNamespace

import numpy as np
import pytest

import kgauge as kg
from kgauge.cupti import holder, library, pm_sampling, profiler_calls
from kgauge.cupti.activity_rows import KERNEL, ROW, Activity
from kgauge.cupti.profiler_host import supported_chips
from kgauge.explain.report import pictures
from kgauge.runtime.cuda.platform import CudaPlatform
from kgauge.timeline.analysis import sampled
from kgauge.timeline.collectors import samples
from kgauge.timeline.recorded import Recorded, Samples
from kgauge.timeline.zones import ZoneLog

METRICS = tuple(sampled.LABELS)


class ScriptedSampler:
    """A ring of `count` samples of 1,000 bytes each, one every 10 µs. As on an H100, the first has no start,
    and decoding drops what does not fit.
    """

    def __init__(self, monkeypatch, count, metrics=METRICS):
        self.origin_ns, self.left, self.batch, self.calls, self.fails = time.monotonic_ns(), range(count), (), [], ""
        for call in profiler_calls.CALLS:
            if call.function_name.startswith("cuptiPm") or call.function_name.endswith(("GpuValues", "erInitialize")):
                function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self.answer(call))
                monkeypatch.setattr(call, "function", staticmethod(lambda function=function: function))
        host, image = SimpleNamespace(handle=1), ctypes.create_string_buffer(8)
        schedule = SimpleNamespace(metrics=metrics, names=profiler_calls.c_strings(metrics), image=image, host=host)
        monkeypatch.setattr(pm_sampling, "_schedule", lambda device, metrics: schedule)
        self.platform = object.__new__(CudaPlatform)
        vars(self.platform).update(device=0, context=SimpleNamespace(active=contextlib.nullcontext))

    def answer(self, call):
        name = call.function_name.removeprefix("cuptiPmSampling")

        def function(address):
            given = call.from_address(address)
            self.calls.append(name)
            if name == "GetCounterDataSize":
                given.counterDataSize, self.room = 64, given.maxSamples
            elif name == "DecodeData":
                self.batch, self.left = self.left[: self.room], ()
            elif name == "GetCounterDataInfo":
                given.numCompletedSamples = len(self.batch)
            elif name == "CounterDataGetSampleInfo":
                given.endTimestamp = self.origin_ns + 10_000 * (number := self.batch[given.sampleIndex])
                given.startTimestamp = number and given.endTimestamp - 10_000
            elif name.endswith("GpuValues"):
                values = (ctypes.c_double * given.numMetrics).from_address(given.pMetricValues)
                values[:] = [self.batch[given.rangeIndex] % 2 * 100] + [1000] * (given.numMetrics - 1)
            return 999 if name == self.fails else 0

        return function

    def record(self, length_ns):
        collector, recorded = samples.SampleCollector(self.platform, ZoneLog(), 10, None), Recorded(0, 0, "H100")
        collector.resume(), collector.resume(), collector.close(), collector.close()
        recorded.start_ns, recorded.end_ns = self.origin_ns, self.origin_ns + length_ns
        collector.gather(recorded, {})
        return kg.Trace._holding(recorded)


def test_samples_are_read_and_the_counters_are_given_back(monkeypatch):
    cupti = ScriptedSampler(monkeypatch, 5001)
    found = cupti.record(50_000_000).samples()
    assert list(found) == ["start_ns", "end_ns", *METRICS]
    assert found["start_ns"].tolist() == list(range(0, 50_000_000, 10_000))
    assert (found["dram__bytes_read.sum"].sum(), found[METRICS[0]][:3].tolist()) == (5_000_000, [100, 0, 100])
    assert [call for call in cupti.calls if call in ("Enable", "Start", "Stop", "Disable")] == [
        "Enable",
        "Start",
        "Stop",
        "Disable",
    ]
    assert holder.holder_of("profiler") is None


def test_a_long_trace_merges_its_samples_and_keeps_their_totals(monkeypatch):
    monkeypatch.setattr(samples, "MAX_SAMPLES", 700)
    t = ScriptedSampler(monkeypatch, 5001).record(50_000_000)
    found = t.samples()
    assert 300 < len(found["start_ns"]) <= 700 and "merged into steps of 80 µs" in t.notes[0]
    assert found["dram__bytes_read.sum"].sum() == 5_000_000
    assert np.average(found[METRICS[0]], weights=found["end_ns"] - found["start_ns"]) == pytest.approx(50)


def test_samples_that_did_not_fit_are_reported(monkeypatch):
    cupti, log = ScriptedSampler(monkeypatch, 2 * pm_sampling.BURST_SAMPLES), ZoneLog()
    collector = samples.SampleCollector(cupti.platform, log, 10, None)
    collector.resume(), collector.close()
    recorded = Recorded(cupti.origin_ns, cupti.origin_ns + 20_000 * pm_sampling.BURST_SAMPLES, "H100")
    collector._windows = [[recorded.start_ns, recorded.end_ns]]
    collector.gather(recorded, {})
    assert recorded.notes[0].startswith("50% of the time has no samples")


@pytest.mark.parametrize("step", ["SetConfig", "Start", "DecodeData", "CounterDataGetSampleInfo"])
def test_a_failure_is_an_error_and_still_releases_the_counters(monkeypatch, step):
    cupti = ScriptedSampler(monkeypatch, 10)
    cupti.fails = step
    with pytest.raises(kg.CountersError):
        cupti.record(100_000)
    assert (cupti.calls[-1], holder.holder_of("profiler")) == ("Disable", None)


def test_only_kernels_that_span_enough_samples_get_shares_of_the_roofs(tmp_path):
    starts, values = np.arange(0, 200, 10), np.zeros((20, len(METRICS)))
    values[:10, METRICS.index(sampled.READS)], values[:10, METRICS.index(sampled.WRITES)] = 50, 30
    values[10:, METRICS.index(sampled.TENSOR)] = 90
    rows = np.zeros(3, ROW)
    rows["kind"], rows["label"], rows["start_ns"], rows["end_ns"] = KERNEL, (0, 1, 2), (5, 105, 170), (105, 165, 195)
    recorded = Recorded(0, 200, "H100", activity={"cuda": Activity(rows, ("copy", "matmul", "short"))})
    recorded.samples = Samples(0, METRICS, np.stack([starts, starts + 10], axis=1), values)
    kg.Trace._holding(recorded).save(tmp_path / "run.json")
    found = {name: (row.dram, row.tensor) for name, row in kg.load_trace(tmp_path / "run.json").by("kernel").items()}
    assert found == {"copy": (0.8, 0), "matmul": (0, 0.9), "short": (None, None)}
    assert '"args":{"Tensor cores busy (%)":90.0}' in (tmp_path / "run.json").read_text()


@pytest.mark.parametrize("chip", [chip for chip in supported_chips() if not chip.startswith(("GV", "TU"))])
def test_each_chip_samples_all_that_it_has_in_one_pass(chip):
    if library.version() < pm_sampling.FIRST_VERSION:
        pytest.skip("This CUPTI cannot sample.")
    schedule, on_system_memory = pm_sampling.schedule_on(chip, METRICS), chip in ("GA10B", "GB10B", "GB20B")
    assert schedule.metrics == tuple(name for name in METRICS if not (on_system_memory and name.startswith("dram")))
    assert schedule.passes == 1


def test_what_a_gpu_cannot_sample_is_left_out_with_a_note_and_has_no_share_of_a_roof(monkeypatch, tmp_path):
    t = ScriptedSampler(monkeypatch, 101, (sampled.ISSUE, sampled.READS)).record(1_000_000)
    assert list(t.samples()) == ["start_ns", "end_ns", sampled.ISSUE, sampled.READS]
    assert "cannot sample them: SMs active (%), Tensor cores busy (%), DRAM writes (%)" in t.notes[0]
    recorded, rows = t._result(), np.zeros(1, ROW)
    rows["kind"], rows["start_ns"], rows["end_ns"] = KERNEL, recorded.start_ns, recorded.end_ns
    recorded.activity = {"cuda": Activity(rows, ("k",))}
    kg.Trace._holding(recorded).save(tmp_path / "run.json")
    loaded = kg.load_trace(tmp_path / "run.json")
    kernel = loaded.by("kernel")["k"]
    assert (kernel.dram, kernel.sm, kernel.tensor) == (None, 0.5, None)
    assert pictures.over_time(loaded._result()).startswith("data:image/svg")


def test_sim_has_no_samples():
    with pytest.raises(kg.CountersError, match="sim"), kg.trace(metrics="sampled"):
        pass
    with kg.trace() as t:
        pass
    assert {name: len(column) for name, column in t.samples().items()} == {"start_ns": 0, "end_ns": 0}


def test_a_cupti_whose_sampler_has_other_parameters_is_refused(monkeypatch):
    monkeypatch.setattr(library, "version", lambda: 24)
    with pytest.raises(kg.CountersError, match=r"CUPTI 12\.8 or newer"):
        pm_sampling._schedule(0, METRICS)
