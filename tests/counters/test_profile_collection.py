"""`profile` on a scripted GPU: the real callbacks, structs, cubins and nvdisasm, with the hardware's rules."""

import contextlib
import ctypes
import pickle
import struct
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import kgauge as kg
from kgauge.counters import profile
from kgauge.counters.analysis.occupancy import HOPPER
from kgauge.counters.source import counting, disassembly, elf, recording
from kgauge.cupti import capture, holder, pc_sampling, profiler_calls, sass_metrics
from kgauge.errors import CountersError
from kgauge.runtime.compile.cubin import compile_cubin
from kgauge.runtime.compile.program import Program
from kgauge.runtime.cuda import driver
from kgauge.runtime.platform import LaunchConfig

SOURCE = """extern "C" __global__ void gather(const int* at, float* y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float v = y[at[i]];
  y[i] = v * SCALE;
}"""
LAUNCH_KERNEL, EXECUTED, REASONS = 307, 1000, {7: "long_scoreboard", 8: "long_scoreboard_not_issued", 9: "selected"}
WORD, ONE_STRUCT = ctypes.c_size_t, ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)


def put(address, value, kind=WORD):
    kind.from_address(address).value = value


class Build:
    def __init__(self, scale, checksum):
        self.cubin = compile_cubin(Program(SOURCE, "gather", (("SCALE", scale),)), "sm_90").code
        self.checksum, self.code = (
            checksum,
            disassembly.disassemble(self.cubin, elf.read_function(self.cubin, "gather")),
        )
        self.multiply = next(each.offset for each in self.code if each.text.startswith("FMUL"))
        self.load = [each.offset for each in self.code if each.text.startswith("LDG")][-1]


class ScriptedSampler:
    """Adds PC sampling, SASS metrics and a driver to a ScriptedGpu. Host memory stands for the device's."""

    def __init__(self, gpu):
        self.gpu, self.builds = gpu, [Build("3", 11), Build("5", 22)]
        self.memory, self.repeated, self.free_bytes = {}, [], 1 << 30
        self.callback, self.fresh, self.enabled, self.sampling = None, False, False, False
        self.rows, self.executed, self.sectors = [], EXECUTED, 2 * EXECUTED  # each counter reads EXECUTED
        for prefix, module in (("pc", pc_sampling), ("sass", sass_metrics)):
            for name, call in vars(module).items():
                if call in profiler_calls.CALLS:
                    body = getattr(self, f"{prefix}_{name}".lower(), lambda p: 0)
                    setattr(gpu, call.function_name, gpu._function(call, body))
        subscribe = gpu.cuptiSubscribe
        gpu.cuptiSubscribe = lambda _, callback, __: setattr(self, "callback", callback) or subscribe()
        gpu.cuptiFinalize, gpu.cuptiGetCubinCrc = self.finalize, ONE_STRUCT(self.checksum)
        gpu.platform.api = SimpleNamespace(cuMemGetInfo=lambda: (0, self.free_bytes, 0))
        gpu.platform.bus_id = b""

    def finalize(self):
        self.fresh, self.gpu.subscription_taken = True, False
        return 0

    def checksum(self, address):
        query = capture.GetCubinCrcParams.from_address(address)
        cubin = ctypes.string_at(query.cubin, query.cubinSize)
        query.cubinCrc = next(build.checksum for build in self.builds if build.cubin == cubin)
        return 0

    def pc_enable(self, p):
        self.enabled = True

    def pc_disable(self, p):
        self.enabled = self.fresh = False

    def pc_getnumstallreasons(self, p):
        put(p.numStallReasons, len(REASONS))

    def pc_getstallreasons(self, p):
        for n, (index, name) in enumerate(REASONS.items()):
            put(p.stallReasonIndex + 4 * n, index, ctypes.c_uint32)
            text = f"smsp__pcsamp_warps_issue_stalled_{name}".encode()
            ctypes.memmove(WORD.from_address(p.stallReasons + 8 * n).value, text, len(text))

    def pc_configure(self, p):
        given = (pc_sampling.ConfigurationInfo * p.numAttributes).from_address(p.pPCSamplingConfigurationInfo)
        self.data = pc_sampling.SamplingData.from_address(
            next(a.attributeData[0] for a in given if a.attributeType == 8)
        )

    def pc_start(self, p):
        self.sampling = True

    def pc_stop(self, p):
        self.sampling = False
        self.pc_getdata(p)

    def pc_getdata(self, p):
        """One row at a time, as if the buffer were full."""
        self.data.totalNumPcs = len(self.rows[:1])
        if self.rows:
            row = pc_sampling.PCData.from_address(self.data.pPcData)
            row.correlationId, row.cubinCrc, row.pcOffset, reason, samples = self.rows.pop()
            put(self.data.pPcData + pc_sampling.PCData.functionName.offset, ctypes.addressof(self.name))
            row.stallReasonCount = 1
            ctypes.memmove(row.stallReason, struct.pack("2I", reason, samples), 8)

    name = ctypes.create_string_buffer(b"gather")
    metrics = tuple(map(ctypes.create_string_buffer, map(str.encode, ("other", *recording.SASS_METRICS))))

    def sass_getnumofmetrics(self, p):
        p.numOfMetrics = len(self.metrics)

    def sass_getmetrics(self, p):
        for n, name in enumerate(self.metrics):
            put(p.pMetricsList + 24 * n, n), put(p.pMetricsList + 24 * n + 8, ctypes.addressof(name))

    def sass_getdataproperties(self, p):
        p.numOfPatchedInstructionRecords, p.numOfInstances = 1, 3

    def sass_flushdata(self, p):
        if p.structSize != 40:
            return 1
        row = sass_metrics.SassData.from_address(p.pMetricsData)
        put(p.pMetricsData + sass_metrics.SassData.functionName.offset, ctypes.addressof(self.name))
        row.pcOffset = self.builds[0].load
        ctypes.memmove(row.pInstanceValues, struct.pack("6Q", 1, self.executed, 3, self.sectors, 4, 250), 48)

    def array(self, values):
        self.memory[values.ctypes.data] = values
        return values

    def driver(self):
        def mapping_of(base, size, pointer):
            found = [start for start, array in self.memory.items() if 0 <= pointer - start < array.nbytes]
            return (put(base, found[0]), put(size, self.memory[found[0]].nbytes)) if found else 1

        calls = {
            "cuFuncGetAttribute": lambda out, which, function: put(out, 48, ctypes.c_int),
            "cuKernelGetFunction": lambda out, kernel: 1,
            "cuFuncGetParamInfo": lambda f, n, offset, size: 1 if n > 1 else (put(offset, 8 * n), put(size, 8)),
            "cuMemGetAddressRange_v2": mapping_of,
            "cuPointerGetAttribute": lambda out, which, pointer: 1,
            "cuMemAlloc_v2": lambda out, size: put(out, self.array(np.zeros(size, np.uint8)).ctypes.data),
            "cuMemcpyDtoD_v2": lambda target, source, size: [ctypes.memmove(target, source, size)],
            "cuMemFree_v2": lambda address: [self.memory.pop(address)],
            "cuCtxSynchronize": lambda: 0,
            "cuCtxPushCurrent_v2": lambda context: 0,
            "cuCtxPopCurrent_v2": lambda out: 0,
        }

        def native(body):
            return ctypes.CFUNCTYPE(ctypes.c_int, *[WORD] * body.__code__.co_argcount)(lambda *a: int(body(*a) == 1))

        return SimpleNamespace(**{name: native(body) for name, body in calls.items()})

    def launch(self, at, y, build=0, graph=False):
        gpu, build, correlation = self.gpu, self.builds[build], len(self.gpu.kernels) + 1
        if not gpu.subscribed or self.callback is not capture.callbacks().kg_on_event:
            return gpu.launch_graph(EXECUTED, name="gather") if graph else gpu.launch("gather", EXECUTED)
        if not graph:
            pointers = (WORD * 2)(at.ctypes.data, y[1:].ctypes.data)
            table = (WORD * 2)(ctypes.addressof(pointers), ctypes.addressof(pointers) + 8)
            params = (WORD * 8)(1, 0, 0, 0, 64, 0, ctypes.addressof(table), 0)
            call = (WORD * 9)(0, 0, ctypes.addressof(params), 0, ctypes.addressof(self.name), 0x1000, 0, 0, correlation)
            self.callback(None, 1, LAUNCH_KERNEL, call)
        gpu._run("gather", EXECUTED, correlation, int(graph))
        if self.sampling and self.fresh:
            cubin = ctypes.create_string_buffer(build.cubin)
            module = (WORD * 3)(build.checksum, len(build.cubin), ctypes.addressof(cubin))
            self.callback(None, 3, 8, (WORD * 3)(0, 0, ctypes.addressof(module)))
            samples = [(build.multiply, 7, 9000), (build.multiply, 8, 8000), (build.load, 9, 1000)]
            self.rows += [(correlation, build.checksum, *row) for row in samples]

    def function(self, context, name, artifact):
        def launch(config, arguments, stream):
            at, y = (int.from_bytes(argument, "little") for argument in arguments)
            self.repeated.append(
                (artifact.code, config.shared_bytes, at, ctypes.string_at(at, 8), ctypes.string_at(y, 4))
            )

        return SimpleNamespace(launch=launch)


@pytest.fixture
def gpu(scripted, monkeypatch):
    sampler = ScriptedSampler(scripted)
    calls = sampler.driver()

    class Child(contextlib.nullcontext):
        returncode = 0

        def communicate(self, question, timeout):
            return pickle.dumps(counting.repeat(scripted.platform, *pickle.loads(question)[1:])), b""

        def kill(self):
            pass

    monkeypatch.setattr(driver, "library", lambda: calls)
    monkeypatch.setattr(profile, "default_platform", lambda _: scripted.platform)
    monkeypatch.setattr(profile, "limits_of", lambda _: HOPPER)
    monkeypatch.setattr(sass_metrics, "chip_of", lambda _: "GH100")
    monkeypatch.setattr(counting, "_start_child", Child)
    monkeypatch.setattr(counting, "_export", lambda address: address)
    monkeypatch.setattr(counting, "_import", lambda address: address)
    monkeypatch.setattr(counting, "CudaFunction", sampler.function)
    sampler.args = sampler.array(np.int32([1, 2])), sampler.array(np.float32([0, 7]))
    yield sampler
    assert scripted.released and not sampler.enabled and len(sampler.memory) == 2


def test_samples_and_counts_land_on_the_users_lines_every_time(gpu):
    gpu.gpu.subscription_taken = True  # as after torch.profiler
    for _ in range(2):
        (kernel,) = kg.profile(gpu.launch, gpu.args)
        waiting, loading = kernel.lines
        assert (waiting.file, waiting.line, waiting.text) == ("kernel.cu", 4, "y[i] = v * SCALE;")
        assert (waiting.time_share, waiting.caused_share, waiting.stalls) == (0.9, 0, {"global memory": 1})
        assert (loading.line, loading.caused_share, loading.sectors, loading.ideal_sectors) == (3, 1, 2000, 250)
        assert (kernel.duration_us, kernel.local_bytes, kernel.notes) == (5, 48, ())


def test_a_kernel_is_repeated_on_a_copy_of_its_memory_as_it_found_it(gpu):
    def call(at, y):
        at[0] += 40
        gpu.launch(at, y)
        at[0], y[1] = -1, y[1] + 1

    kg.profile(call, gpu.args)
    ((cubin, shared_bytes, address, at, y),) = gpu.repeated
    assert (cubin, shared_bytes, at, y) == (gpu.builds[0].cubin, 64, struct.pack("2i", 41, 2), struct.pack("f", 7))
    assert address != gpu.args[0].ctypes.data and [array.tolist() for array in gpu.args] == [[-1, 2], [0, 8]]


def test_two_builds_of_one_name_stay_apart_and_like_launches_join(gpu):
    found = kg.profile(lambda *args: [gpu.launch(*args, build) for build in (1, 0, 1)], gpu.args)
    assert [(kernel.launches, kernel.duration_us) for kernel in found] == [(2, 10), (1, 5)]
    assert [kernel.lines[0].instructions[0].text[-1] for kernel in found] == ["5", "3"]
    assert [cubin for cubin, *_ in gpu.repeated] == [gpu.builds[1].cubin, gpu.builds[0].cubin]


def test_a_graphs_kernel_has_lines_and_says_why_it_has_no_transactions(gpu):
    (kernel,) = kg.profile(gpu.launch, gpu.args, kwargs={"graph": True})
    assert (kernel.lines[0].line, kernel.lines[0].time_share, kernel.lines[0].sectors) == (4, 0.9, None)
    assert "a graph hides its kernels' arguments" in kernel.notes[0] and not gpu.repeated


@pytest.mark.parametrize(
    "change, reason",
    [
        ({"executed": 500}, "had 500 instructions, and in the call 1,000"),
        ({"sectors": 300}, "had 300 sectors"),
        ({"free_bytes": 5 << 20}, "no room"),
    ],
)
def test_counts_that_cannot_be_had_or_trusted_are_left_out(gpu, change, reason):
    vars(gpu).update(change)
    (kernel,) = kg.profile(gpu.launch, gpu.args)
    assert reason in kernel.notes[0] and {line.sectors for line in kernel.lines} == {None}


def test_without_permission_the_compiled_kernel_still_shows(gpu):
    gpu.gpu.failures["cuptiRangeProfilerEnable"] = profiler_calls.NO_PERMISSION
    found = kg.profile(gpu.launch, gpu.args)
    assert (found[0].duration_us, found[0].local_bytes, found[0].lines) == (5, 48, ())
    assert "no stalls" in found.notes[0] and "NVreg_RestrictProfilingToAdminUsers" in str(found)


@pytest.mark.parametrize("fails_when", ["sampling", "enabled", "fresh"])
def test_a_failing_call_leaves_its_arrays_and_cupti_as_they_were(gpu, fails_when):
    def call(at, y):
        y += 1
        gpu.launch(at, y)
        if getattr(gpu, fails_when) or len(gpu.memory) > 2:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        kg.profile(call, gpu.args)
    assert gpu.args[1].tolist() == [0, 7] and kg.profile(gpu.launch, gpu.args)[0].lines


def test_it_is_refused_inside_a_trace(gpu):
    with (
        holder.hold("activity", "kg.trace"),
        pytest.raises(CountersError, match=r"kg\.profile cannot run inside kg\.trace"),
    ):
        kg.profile(gpu.launch, gpu.args)


def test_a_child_that_dies_or_hangs_costs_only_the_kernel_that_it_was_on(monkeypatch):
    child = """if True:
        import pickle, sys, time
        name = pickle.load(sys.stdin.buffer)[1].symbol
        time.sleep(1000 * (name == "hangs"))
        sys.exit("illegal address.") if name == "crashes" else pickle.dump({16: [len(name)]}, sys.stdout.buffer)
    """
    monkeypatch.setattr(counting, "_CHILD", (sys.executable, "-c", child))

    def outcomes(*names):
        jobs = [counting.Repeat(b"", name, LaunchConfig((1,) * 3, (1,) * 3), (), (), 0) for name in names]
        with contextlib.closing(counting.InstructionCounter(SimpleNamespace(bus_id=b""))) as counter:
            return counter.count(jobs)

    failed = "repeating it in a child process failed: "
    assert outcomes("crashes", "abc") == [failed + "illegal address", {16: recording.Counts(executed=3)}]
    monkeypatch.setattr(counting, "_START_S", 1)
    assert outcomes("hangs") == [failed + "it did not end in 1 s"]


def test_pointers_inside_a_struct_are_moved_and_numbers_are_not():
    copies = [capture.MemoryCopy(source=0x7000, size=0x100, address=0x9000)]
    moved = counting.relocated(struct.pack("3Qi", 0x7010, 0x7100, 5, 0x7000), copies)
    assert struct.unpack("3Qi", moved) == (0x9010, 0x7100, 5, 0x7000)
