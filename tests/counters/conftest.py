"""A scripted GPU half of CUPTI, with the rules that the hardware showed. The host half stays the real library."""

import contextlib
import ctypes
import re
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from kgauge.counters import count, replay
from kgauge.counters.live.collector import KernelSlice
from kgauge.cupti import activity, holder, library, profiler_calls, range_profiler, range_stream
from kgauge.cupti.activity_rows import ROW, Activity
from kgauge.runtime import registry
from kgauge.runtime.cuda import driver
from kgauge.runtime.cuda.platform import CudaPlatform
from kgauge.runtime.device import H100

CONTEXT = 0x1000
LAUNCH_KERNEL, GRAPH_LAUNCH, BEGIN_CAPTURE, END_CAPTURE = 307, 514, 539, 497
Function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)


class CallbackData(ctypes.Structure):
    _fields_ = (
        ("site", ctypes.c_int),
        *((name, ctypes.c_void_p) for name in ("function", "params", "result", "symbol", "context")),
        ("context_id", ctypes.c_uint32),
        ("correlation_data", ctypes.c_void_p),
        ("correlation", ctypes.c_uint32),
    )


class ScriptedPlatform(CudaPlatform):
    def __init__(self, device=0):
        self.device, self.info, self.others = device, H100, []
        self.context = SimpleNamespace(handle=CONTEXT + device, active=contextlib.nullcontext)

    def other_devices(self):
        return self.others

    def synchronize(self, stream=None):
        pass

    def is_capturing(self, stream):
        return False


class ScriptedGpu:
    """Every metric of a range is the sum of the `value`s of the kernels in it."""

    def __init__(self, real):
        self.platform, self._real = ScriptedPlatform(), real
        self.chip, self.device_of = "GH100", lambda name: 0
        self.failures = {}  # status by function name
        self.confidential = self.subscription_taken = False
        self.enabled = self.running = self.subscribed = self.capturing = self.spoilt_capture = self.broken = False
        self.kernels, self.decodes = [], 0
        self._lock = threading.Lock()
        for call in profiler_calls.CALLS:
            name = call.__name__.removesuffix("_Params")
            if re.match(r"CUpti_(RangeProfiler|Device|Profiler_(?!Host)|.*Evaluate)", name):
                setattr(self, call.function_name, self._function(call, getattr(self, name.rpartition("_")[2].lower())))

    def __getattr__(self, name):
        return getattr(self._real, name)

    def _function(self, call, body):
        return Function(lambda address: self.failures.get(call.function_name) or body(call.from_address(address)) or 0)

    def initialize(self, p):
        self.image = []

    def devicesupported(self, p):
        p.isSupported = p.confidentialCompute = 1 if self.confidential else 3

    def getchipname(self, p):
        self._chip_name = p.pChipName = self.chip.encode()

    def enable(self, p):
        if self.enabled:
            return profiler_calls.BUSY
        self.enabled, self.context, p.pRangeProfilerObject = True, p.ctx, 1

    def disable(self, p):
        self.enabled = self.running = self.broken = False

    def getcounterdatasize(self, p):
        p.counterDataSize = 64

    def setconfig(self, p):
        self.automatic, self.capacity, self.passes_done = p.range == 1, p.maxRangesPerPass, 0
        self.passes = (
            profiler_calls.GetNumOfPasses(configImageSize=p.configSize, pConfigImage=p.pConfig).run().numOfPasses
        )

    def start(self, p):
        self.running, self.pending, self.names, self.in_range = True, [], [], None

    def stop(self, p):
        self.running, self.passes_done = False, self.passes_done + 1
        p.isAllPassSubmitted = self.passes_done >= self.passes
        self.spoilt_capture |= self.capturing
        return 999 if self.broken else 0

    def pushrange(self, p):
        if p.pRangeName not in self.names:  # ranges of one name are added up
            self.names.append(p.pRangeName)
            self.pending.append(0.0)
        self.in_range = self.names.index(p.pRangeName)

    def poprange(self, p):
        self.in_range = None

    def decodedata(self, p):
        self.decodes += 1
        room = self.capacity - len(self.image)
        self.image += self.pending[:room]

    def getcounterdatainfo(self, p):
        p.numTotalRanges = len(self.image)

    def evaluatetogpuvalues(self, p):
        (ctypes.c_double * p.numMetrics).from_address(p.pMetricValues)[:] = [self.image[p.rangeIndex]] * p.numMetrics

    def cuptiSubscribe(self, *_):
        self.subscribed = not self.subscription_taken
        return 39 if self.subscription_taken else 0

    def cuptiEnableCallback(self, *_):
        return 0

    def cuptiUnsubscribe(self, *_):
        self.subscribed = False

    @contextlib.contextmanager
    def _driver_call(self, which, name=""):
        result, params = ctypes.c_int(), (ctypes.c_int64 * 4)(hash(name))
        data = CallbackData(result=ctypes.addressof(result), correlation=len(self.kernels) + 1)
        data.context = CONTEXT + self.device_of(name)
        data.params = ctypes.addressof(params)
        for data.site in (0, 1):
            if self.subscribed:
                range_stream.callbacks().kg_on_call(None, 1, which, ctypes.byref(data))
            if data.site == 0:
                yield data.correlation

    def _run(self, name, value, correlation, graph):
        with self._lock:
            self.kernels.append(KernelSlice(name, time.monotonic_ns(), time.monotonic_ns(), correlation, graph))
            if self.running and self.context != CONTEXT + self.device_of(name):
                return
            if self.running and self.automatic:
                self.pending.append(value)
                self.broken |= bool(graph)
                self.kernels.append(KernelSlice("WaitNs", time.monotonic_ns(), time.monotonic_ns(), 0))
            elif self.running and self.in_range is not None:
                self.pending[self.in_range] += value

    def launch(self, name="kernel", value=1.0):
        with self._driver_call(LAUNCH_KERNEL, name) as correlation:
            if not self.capturing:
                self._run(name, value, correlation, 0)

    def launch_graph(self, *values, name="node"):
        with self._driver_call(GRAPH_LAUNCH) as correlation:
            for value in values:
                self._run(name, value, correlation, 1)

    @contextlib.contextmanager
    def capture(self):
        with self._driver_call(BEGIN_CAPTURE):
            self.capturing = True
        yield
        with self._driver_call(END_CAPTURE):
            self.capturing = False

    @contextlib.contextmanager
    def record(self, who, **_):
        assert not self.running, "recording adds instructions to the kernels"
        recording, first = activity.ActivityRecorder(), len(self.kernels)
        with holder.hold("activity", who):
            yield recording
        kernels = self.kernels[first:]
        rows = np.zeros(len(kernels), ROW)
        rows["label"], rows["end_ns"] = range(len(kernels)), 5000
        rows["grid"], rows["block"] = (1024, 1, 1), (256, 1, 1)
        rows["correlation"], rows["graph"] = [k.correlation_id for k in kernels], [k.graph_id for k in kernels]
        rows["device"] = [self.device_of(k.name) for k in kernels]
        recording.activity = Activity(rows, tuple(k.name for k in kernels))

    @property
    def released(self):
        return not (self.enabled or self.subscribed or holder.holder_of("profiler") or holder.holder_of("activity"))


@pytest.fixture
def scripted(monkeypatch):
    gpu, succeed = ScriptedGpu(library.load()), Function(lambda _: 0)
    monkeypatch.setattr(library, "load", lambda: gpu)
    monkeypatch.setattr(
        driver, "library", lambda: SimpleNamespace(cuCtxPushCurrent_v2=succeed, cuCtxPopCurrent_v2=succeed)
    )
    monkeypatch.setattr(range_profiler, "chip_of", range_profiler.chip_of.__wrapped__)
    monkeypatch.setattr(activity, "record", gpu.record)
    monkeypatch.setattr(count, "default_platform", lambda _: gpu.platform)
    monkeypatch.setattr(replay, "flusher_on", lambda _: lambda _: None)
    return gpu


@pytest.fixture
def second_gpu(scripted, monkeypatch):
    first, second = scripted.platform, ScriptedPlatform(1)
    first.others, second.others, second.info = [1], [0], H100._replace(name="Second GPU")
    monkeypatch.setattr(registry, "_platform_on", (first, second).__getitem__)
