import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from kgauge.runtime.cuda import driver

from backends import BACKENDS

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
    """A test without the `gpu` marker runs on sim, even where there is a GPU."""
    monkeypatch.setenv("KGAUGE_PLATFORM", "cuda" if request.node.get_closest_marker("gpu") else "sim")


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A torch device for each platform."""
    return {"sim": "cpu", "cuda": "cuda"}[request.param]


@pytest.fixture(params=[pytest.param(b, id=b.name, marks=[pytest.mark.gpu] if b.gpu else []) for b in BACKENDS])
def backend(request):
    """Each array library on each platform that it has."""
    return request.param
