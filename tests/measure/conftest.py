import sys
import textwrap
from types import SimpleNamespace

import pytest

from kgauge.cli.app import main
from kgauge.measure import card, cupti_timer, sampler, worker

from scripted_gpu import ScriptedGpu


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


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the kgauge command in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kgauge", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code or 0, out=out, err=err)

    return run


@pytest.fixture
def write(tmp_path):
    """Writes a benchmark file, with the usual imports."""

    def write_file(text):
        path = tmp_path / "a-benchmark.py"
        path.write_text("import os, signal, time\nimport numpy as np\nimport kgauge as kg\n" + textwrap.dedent(text))
        return path

    return write_file
