import logging

import pynvml
import pytest

import kgauge as kg
from kgauge.measure.timers.choice import announced, choose_timer
from kgauge.runtime import nvml

from scripted_gpu import ScriptedGpu


@pytest.fixture
def script_nvml(monkeypatch):
    """Scripts the two C functions under the real binding."""

    def script(feature=0, multi_gpu=0, settings_status=0, state=0, state_status=0):
        def settings(pointer):
            pointer._obj.ccFeature, pointer._obj.multiGpuMode = feature, multi_gpu
            return settings_status

        def old_state(pointer):
            pointer._obj.ccFeature = state
            return state_status

        functions = {"nvmlSystemGetConfComputeSettings": settings, "nvmlSystemGetConfComputeState": old_state}
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", functions.__getitem__)

    monkeypatch.setattr(nvml, "_nvml", lambda: pynvml)
    nvml.confidential_compute.cache_clear()
    yield script
    nvml.confidential_compute.cache_clear()


@pytest.mark.parametrize(
    ("answers", "timer"),
    [
        ({}, "cuda_event"),
        ({"feature": 1}, "globaltimer"),
        ({"multi_gpu": pynvml.NVML_CC_SYSTEM_MULTIGPU_PROTECTED_PCIE}, "globaltimer"),
        ({"multi_gpu": 2}, "cuda_event"),  # NVLink encryption alone
        ({"settings_status": pynvml.NVML_ERROR_NOT_SUPPORTED, "state": 1}, "globaltimer"),
        ({"settings_status": pynvml.NVML_ERROR_NOT_SUPPORTED}, "cuda_event"),
        ({"settings_status": pynvml.NVML_ERROR_NOT_SUPPORTED, "state": 1, "state_status": 999}, "cuda_event"),
        ({"settings_status": pynvml.NVML_ERROR_UNKNOWN, "feature": 1, "state": 1}, "cuda_event"),
    ],
)
def test_confidential_compute_is_detected(script_nvml, answers, timer):
    script_nvml(**answers)
    assert choose_timer("auto", ScriptedGpu()).name == timer


def test_the_order_of_precedence(script_nvml, monkeypatch):
    script_nvml(feature=1)
    monkeypatch.setenv("TLLM_PROFILING_TIMER", "cuda_event")
    assert choose_timer("auto", ScriptedGpu())[:2] == ("cuda_event", "TLLM_PROFILING_TIMER asks for it")
    monkeypatch.setenv("KGAUGE_TIMER", "globaltimer")
    assert choose_timer("auto", ScriptedGpu())[:2] == ("globaltimer", "KGAUGE_TIMER asks for it")
    assert choose_timer("cupti", ScriptedGpu()).name == "cupti"


@pytest.mark.parametrize("variable", ["KGAUGE_TIMER", "TLLM_PROFILING_TIMER"])
def test_an_unknown_timer_lists_the_valid_ones(monkeypatch, variable):
    with pytest.raises(kg.InputError, match="auto, cuda_event, globaltimer, cupti, host"):
        kg.bench(int, timer="events")
    monkeypatch.setenv(variable, "events")
    with pytest.raises(kg.InputError, match=f"{variable}.*globaltimer, cuda_event"):
        kg.bench(int)


def test_sim_has_no_events(monkeypatch):
    with pytest.raises(kg.InputError, match="sim platform has no cuda_event"):
        kg.bench(int, timer="cuda_event")
    monkeypatch.setenv("KGAUGE_TIMER", "cuda_event")
    assert kg.bench(int).timer == "host"


def test_the_choice_is_logged_once_and_stored_in_every_result(caplog):
    announced.cache_clear()
    with caplog.at_level(logging.INFO, "kgauge"):
        reasons = {kg.bench(int).timer_reason for _ in range(2)}
    assert [(r.levelname, r.message) for r in caplog.records] == [("INFO", f"Timing with host: {reasons.pop()}.")]
