"""Another tool's profile is left alone: a second client's buffers would silently end it."""

import sys
from types import SimpleNamespace

import pytest

import kgauge as kg
from kgauge.cupti import activity, holder, library, range_stream
from kgauge.errors import CuptiError
from kgauge.measure.timers import cupti_timer
from kgauge.runtime import nvml
from kgauge.runtime.cuda import driver
from kgauge.tuner.race import evaluator

from processes import run_python
from scripted_gpu import FLOOR_US


class Cupti:
    """Its one subscription. The scripted GPU has the records."""

    def __init__(self, real):
        self._real, self.taken, self.recordings = real, False, 0

    def __getattr__(self, name):
        return getattr(self._real, name)

    def cuptiSubscribe(self, handle, *_):
        status, self.taken = 39 * self.taken, True
        return status

    def cuptiUnsubscribe(self, handle):
        self.taken = False

    def cuptiEnableCallback(self, *_):
        return 0


@pytest.fixture
def cupti(scripted, monkeypatch):
    cupti = Cupti(library.load())

    def record(who, **kinds):
        with holder.hold("activity", who):
            cupti.recordings += 1
        return scripted.record(who, **kinds)

    monkeypatch.setattr(library, "load", lambda: cupti)
    monkeypatch.setattr(driver, "is_installed", lambda: True)
    monkeypatch.setattr(cupti_timer, "activity", SimpleNamespace(record=record))
    monkeypatch.delenv("CUDA_INJECTION64_PATH", raising=False)
    monkeypatch.setattr(evaluator, "default_platform", lambda arrays: scripted)
    return cupti


@pytest.fixture
def proton(monkeypatch):
    from triton.profiler.flags import flags

    monkeypatch.setattr(flags, "profiling_on", True)


def without_torch(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch.autograd.profiler", raising=False)


def does_without_cupti(scripted, cupti, tool):
    m = kg.bench(scripted.run, (10,), cache="warm")
    assert m.median_us == pytest.approx(10 + FLOOR_US, abs=0.01) and tool in dict(m.warnings)["streams_unchecked"]
    assert kg.tune(scripted.run, {"us": [20, 10]}, check=False).best == {"us": 10}
    with pytest.raises(CuptiError, match=tool):
        kg.bench(scripted.run, (10,), timer="cupti")
    return cupti.recordings == 0


def test_beside_proton(scripted, cupti, proton):
    cupti.taken = True
    assert does_without_cupti(scripted, cupti, "Proton")
    with pytest.raises(CuptiError, match="while Proton is running"), activity.record("kg.trace"):
        pass


def test_beside_jaxs_profiler(scripted, cupti, tmp_path):
    jax = pytest.importorskip("jax")
    with jax.profiler.trace(tmp_path):
        assert does_without_cupti(scripted, cupti, "jax.profiler")
    assert kg.bench(scripted.run, (10,)).warnings == ()


@pytest.mark.parametrize("injected", [False, True])
def test_beside_a_tool_that_only_its_subscription_shows(scripted, cupti, monkeypatch, injected):
    import torch  # noqa: F401

    monkeypatch.setenv("CUDA_INJECTION64_PATH", "tool.so") if injected else without_torch(monkeypatch)
    cupti.taken = True
    assert does_without_cupti(scripted, cupti, "another profiler") and cupti.taken


def test_the_subscription_that_torchs_profiler_keeps_is_no_profile(scripted, cupti):
    import torch  # noqa: F401

    cupti.taken = True
    assert kg.bench(scripted.run, (10,)).warnings == ()


def test_a_proton_session_that_has_ended_is_no_profile(scripted, cupti, proton, monkeypatch):
    """Its flag stays on if the session is finalised by number."""
    without_torch(monkeypatch)
    assert kg.bench(scripted.run, (10,)).warnings == () and not cupti.taken
    with range_stream.subscribed() as watched:
        assert watched and holder.holder_of("activity") is None


@pytest.mark.parametrize(
    ("slices", "expected"), [(None, 2), ({"MIG-7": [1]}, 0), ({"MIG-7": [1, 2]}, 1), ({}, 0)], ids=str
)
def test_under_mig_only_the_slices_own_processes_share_it(monkeypatch, slices, expected):
    library = SimpleNamespace(
        nvmlDeviceGetHandleByPciBusId=lambda bus: [1, 2, 3],
        nvmlDeviceGetMigMode=lambda card: [int(slices is not None), 0],
        nvmlDeviceGetHandleByUUID=lambda name: slices[name],
        nvmlDeviceGetComputeRunningProcesses=lambda processes: processes,
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda card: 0x04 * (len(card) == 3),
    )
    monkeypatch.setattr(nvml, "_nvml", lambda: library)
    monitor = nvml.GpuMonitor(SimpleNamespace(bus_id=b"0000:01:00.0", uuid=lambda: "7"))
    assert (monitor.other_processes(), monitor.throttled_by()) == (expected, {"the power limit"})


BESIDE = {
    "Proton": """
import torch, triton.profiler as proton
x = torch.ones(1024, device="cuda")
proton.start(f"{folder}/profile")
m = kg.bench(x.sin)
x.cos(); torch.cuda.synchronize()
proton.finalize()
text = open(f"{folder}/profile.hatchet").read()
""",
    "jax.profiler": """
import glob, gzip, jax
x = jax.numpy.ones(1024)
with jax.profiler.trace(folder):
    m = kg.bench(jax.numpy.sin, (x,))
    jax.numpy.cos(x).block_until_ready()
events = json.load(gzip.open(glob.glob(f"{folder}/**/*.trace.json.gz", recursive=True)[0]))["traceEvents"]
gpus = {e["pid"] for e in events if e.get("name") == "process_name" and "GPU" in e["args"]["name"]}
text = str([e for e in events if e.get("pid") in gpus])
""",
}


@pytest.mark.gpu
@pytest.mark.parametrize("tool", BESIDE)
def test_a_real_profile_still_has_the_kernel_that_follows_a_bench(tool, tmp_path):
    pytest.importorskip("jax" if "jax" in tool else "triton.profiler")
    program = (
        f"import json, kgauge as kg\nfolder = {str(tmp_path)!r}{BESIDE[tool]}print('cos' in text, m.median_us > 0)"
    )
    done = run_python("-c", program)
    assert done.stdout.split()[-2:] == ["True", "True"], done.stderr
