import pytest

from kgauge.tuner.race import racing

from virtual_clock import CLOCK


@pytest.fixture(autouse=True)
def virtual_time_on_sim(request):
    if not request.node.get_closest_marker("gpu"):
        CLOCK.install()


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    """Each test has a store of its own, and all share compiled kernels."""
    from kgauge import settings

    kernels, cache = settings.cache_dir() / "kernels", tmp_path / "cache"
    kernels.mkdir(parents=True, exist_ok=True)
    cache.mkdir()
    (cache / "kernels").symlink_to(kernels)
    monkeypatch.setenv("KGAUGE_CACHE_DIR", str(cache))
    monkeypatch.setattr(racing, "_PATIENCE_S", 0.01)
    return cache / "tuning"
