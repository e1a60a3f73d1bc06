import os
import sys
import tempfile
import textwrap
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from kgauge.cli.app import main
from kgauge.measure import worker
from kgauge.measure.sampler import sampler
from kgauge.measure.timers import cupti_timer
from kgauge.runtime import nvml
from kgauge.runtime.cuda import driver

from backends import BACKENDS
from scripted_gpu import ScriptedGpu
from virtual_clock import CLOCK

settings.register_profile(
    "kgauge", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("kgauge")


def pytest_configure(config):
    # Tests never touch the user's cache. Workers inherit the directory, and so share compiled kernels.
    if "KGAUGE_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="kgauge-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["KGAUGE_CACHE_DIR"] = folder.name
    # Triton's own would hand back a kernel with the paths of another checkout.
    os.environ["TRITON_CACHE_DIR"] = os.path.join(os.environ["KGAUGE_CACHE_DIR"], "triton")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA build of torch")


def pytest_collection_modifyitems(items):
    if not driver.is_installed():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU, and no driver is installed"))


@pytest.fixture(autouse=True)
def platform_follows_the_marker(request, monkeypatch):
    """A test without the `gpu` marker runs on sim, even where there is a GPU. No timer is preset."""
    monkeypatch.setenv("KGAUGE_PLATFORM", "cuda" if request.node.get_closest_marker("gpu") else "sim")
    for variable in ("KGAUGE_TIMER", "TLLM_PROFILING_TIMER"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A torch device for each platform."""
    return {"sim": "cpu", "cuda": "cuda"}[request.param]


@pytest.fixture(params=[pytest.param(b, id=b.name, marks=[pytest.mark.gpu] if b.gpu else []) for b in BACKENDS])
def backend(request):
    """Each array library on each platform that it has."""
    return request.param


@pytest.fixture(autouse=True)
def real_clock_afterwards():
    yield
    CLOCK.uninstall()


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
    monkeypatch.setattr(nvml, "confidential_compute", lambda: False)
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
