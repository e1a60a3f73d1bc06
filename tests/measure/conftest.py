from types import SimpleNamespace

import pytest
from scripted_gpu import ScriptedGpu

from kgauge.measure import card, cupti_timer, sampler, worker


@pytest.fixture(autouse=True)
def no_timer_from_the_environment(monkeypatch):
    for variable in ("KGAUGE_TIMER", "TLLM_PROFILING_TIMER"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def scripted(monkeypatch):
    """A ScriptedGpu that every timer uses, with CUPTI and with a library that can capture."""
    gpu = ScriptedGpu()
    library = SimpleNamespace(
        name="scripted", current_stream=lambda device: 1, capture=lambda work, on: on.capture(lambda stream: work())
    )
    for module in (sampler, worker):
        monkeypatch.setattr(module, "default_platform", lambda arrays=(): gpu)
        monkeypatch.setattr(module, "capturing_libraries", lambda platform, arrays: [library])
    monkeypatch.setattr(cupti_timer, "activity", gpu)
    monkeypatch.setattr(card, "confidential_compute", lambda: False)
    return gpu
