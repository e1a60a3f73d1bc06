"""Work on another GPU than the caller's current one, with two scripted GPUs and a scripted driver."""

import contextlib
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

import kgauge as kg
from kgauge.cupti.activity_rows import ROW, Activity
from kgauge.errors import CuptiError
from kgauge.measure.timers import cupti_timer
from kgauge.runtime import registry, selection
from kgauge.runtime.cuda import driver
from kgauge.runtime.cuda.graph import Executable
from kgauge.timeline.analysis import losses
from kgauge.tuner.race import evaluator

from scripted_gpu import COLD_US, FLOOR_US


@pytest.fixture
def gpus(scripted, monkeypatch):
    """The first is the caller's current one."""
    pair, real = (scripted, scripted.add_second()), registry._platform_on
    monkeypatch.setattr(registry, "_platform_on", lambda device: pair[device] if device >= 0 else real(device))
    return pair


@pytest.fixture
def array_on(monkeypatch):
    """Host arrays that pass for a GPU's."""
    devices, real = {}, selection.view_of

    def make(device):
        devices[id(array := np.ones(4))] = device
        return array

    monkeypatch.setattr(selection, "view_of", lambda a: SimpleNamespace(device=devices.get(id(a), real(a).device)))
    return make


@pytest.mark.parametrize("timer", ["auto", "globaltimer", "cupti"])
def test_bench_gates_flushes_and_times_the_gpu_that_does_the_work(gpus, timer):
    m = kg.bench(lambda: gpus[1].run(50), timer=timer)
    assert m.median_us == pytest.approx(50 + FLOOR_US + COLD_US, abs=0.01)
    assert (m.device, m.timer, m.warnings) == (gpus[1].description, timer.replace("auto", "cuda_event"), ())


def test_a_comparison_follows_its_entries(gpus):
    c = kg.compare({"old": lambda: gpus[1].run(50), "new": lambda: gpus[1].run(40)}, cache="warm")
    assert (c["new"].verdict, c["new"].median_us) == ("faster", pytest.approx(40 + FLOOR_US, abs=0.01))


def test_without_cupti_the_result_shows_the_gpu(gpus, array_on, monkeypatch):
    def record(*args, **kwargs):
        raise CuptiError("It is busy.")

    monkeypatch.setattr(cupti_timer, "activity", SimpleNamespace(record=record))
    out = array_on(1)
    m = kg.bench(lambda: gpus[1].run(50) or out, cache="warm")
    assert m.median_us == pytest.approx(50 + FLOOR_US, abs=0.01)
    assert "another stream or GPU" in dict(m.warnings)["streams_unchecked"]


@pytest.mark.parametrize("order", [1, -1])
def test_entries_on_different_gpus_are_refused(gpus, order):
    entries = {"here": lambda: gpus[0].run(50), "there": lambda: gpus[1].run(50)}
    with pytest.raises(kg.KgaugeError, match=r"runs on cuda:\d, but cuda:\d is being timed"):
        kg.compare(dict(list(entries.items())[::order]))


def test_work_on_both_is_timed_until_both_have_finished(gpus):
    def both():
        gpus[0].run(10)
        gpus[1].run(500)

    m = kg.bench(both, cache="warm")
    assert (m.timer, m.median_us) == ("host", pytest.approx(500, abs=10)) and "cuda:1" in dict(m.warnings)["other_gpu"]
    for options in ({"timer": "cuda_event"}, {"timer": "cupti"}, {"mode": "graph"}):
        with pytest.raises(kg.KgaugeError, match="cuda:0 and cuda:1"):
            kg.bench(both, **options)


def test_the_tuner_sees_work_that_a_candidate_hides_on_another_gpu(gpus, monkeypatch):
    def candidate(hides):
        gpus[0].run(10 if hides else 100)
        if hides:
            gpus[1].run(500)

    monkeypatch.setattr(evaluator, "default_platform", lambda arrays: gpus[0])
    assert kg.tune(candidate, {"hides": [False, True]}, check=False, cache="warm").best == {"hides": False}
    with pytest.raises(kg.KgaugeError, match="runs on cuda:1, but cuda:0 is being timed"):
        kg.tune(lambda us: gpus[1].run(us), {"us": [10, 20]}, check=False)


def test_a_worker_refuses_another_gpus_work(gpus, array_on):
    x = array_on(1)
    with kg.Worker() as worker:
        for attempt in (
            lambda: worker.run(lambda x: gpus[1].run(50), x),
            lambda: worker.run(lambda: gpus[1].run(50) or x),
            lambda: worker.prepare(lambda: gpus[1].run(50)),
        ):
            with pytest.raises(kg.KgaugeError, match=r"Worker\(device=1\)"):
                attempt()
        assert worker.run(gpus[0].run, 50).device_wall_us > 50


@pytest.mark.parametrize(
    ("current", "in_use", "local_rank", "expected"),
    [
        (None, [], None, 0),
        (None, [], "2", 2),
        (None, [], "6", 2),  # more ranks than GPUs
        (None, [], "x", 0),
        (None, [3], "2", 3),
        (None, [0, 2], "2", 2),
        (None, [1, 3], None, 1),
        (1, [1, 2], "2", 1),
    ],
)
def test_a_thread_without_a_context_gets_its_processs_gpu(monkeypatch, current, in_use, local_rank, expected):
    api = SimpleNamespace(
        cuCtxGetDevice=lambda: (201 if current is None else 0, current),
        cuDeviceGetCount=lambda: (0, 4),
        cuDevicePrimaryCtxGetState=lambda device: (0, 0, device in in_use),
    )
    monkeypatch.setattr(driver, "api", lambda: api)
    monkeypatch.setenv("LOCAL_RANK", local_rank) if local_rank else monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert driver.current_device() == expected


def test_a_graph_is_launched_in_its_own_devices_context(monkeypatch):
    """The default stream is that of whichever context is current, and the driver does not object."""
    current, launched_in = ["cuda:0"], []

    def call(doing, function, *args):
        with contextlib.ExitStack() as stack:
            current.append("cuda:1")
            stack.callback(current.pop)
            return function(*args)

    api = SimpleNamespace(
        CUgraphInstantiate_flags=SimpleNamespace(CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH=1),
        cuGraphInstantiate=lambda graph, flags: (0, graph),
        cuGraphExecDestroy=lambda handle: None,
        cuGraphLaunch=lambda handle, stream: (launched_in.append(current[-1]),),
    )
    monkeypatch.setattr(driver, "api", lambda: api)
    Executable(SimpleNamespace(call=call), "graph").launch(0)
    assert launched_in == ["cuda:1"]


def test_a_trace_says_that_another_gpus_work_is_not_on_its_clock():
    rows = np.zeros(3, ROW)
    rows["device"], rows["kind"] = [2, 1, 0], [0, 0, 3]  # a call has no device
    found = Activity(rows, ("k",))
    assert "cuda:1" in (note := losses.other_gpu_notes(found, 2)[0]) and "cuda:0" not in note
    assert losses.other_gpu_notes(dataclasses.replace(found, rows=rows[::2]), 2) == []
