"""Operators, modules, lines and ranges, on sim. There an operator that computes is its own kernel."""

import ctypes
import inspect
import os
import threading
import time

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import kgauge as kg
from kgauge.runtime.compile import native
from kgauge.timeline.collectors import operators

from cuda_headers import nvtx_flags
from processes import run_python


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def kernels(t, *columns):
    found = t.activity()
    return list(zip(*(found[name][found["kind"] == "kernel"].tolist() for name in columns), strict=True))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.tanh()


LINEAR, TANH = (Block.forward.__code__.co_firstlineno + lines for lines in (2, 3))


def test_each_kernel_has_its_operator_shapes_module_zone_and_line():
    model, x = Block(), torch.ones(4, 8)
    with kg.trace(ops=True) as t, kg.zone("outer"), kg.zone("inner"):
        model(x)
    linear = ("aten::addmm", "float32[8], float32[4, 8], float32[8, 8]")
    assert kernels(t, "op", "shapes", "module", "zone", "file", "line") == [
        (*linear, "Block.layers.0", "inner", __file__, LINEAR),
        (*linear, "Block.layers.1", "inner", __file__, LINEAR),
        ("aten::tanh", "float32[4, 8]", "Block", "inner", __file__, TANH),
    ]
    total_us = sum(end - start for start, end in kernels(t, "start_ns", "end_ns")) / 1e3
    for key in ("op", "module", "line", "kernel"):
        assert sum(row.total_us for row in t.by(key).values()) == pytest.approx(total_us)
    assert {name: (row.count, row.share) for name, row in t.by("zone").items()} == {"outer": (3, 1), "inner": (3, 1)}
    assert (t.by("op")["aten::addmm"].count, t.by("line")[f"{__file__}:{TANH}"].text) == (2, "return x.tanh()")
    assert t.summary()["outer"].gpu_us == pytest.approx(total_us) == t.summary().busy_us
    assert str(t.summary()).startswith("The device was busy for ") and "sim µs" in str(t.by("op"))


@pytest.mark.parametrize("run", [Block.__call__, lambda model, x: checkpoint(model, x, use_reentrant=False)])
def test_a_backward_kernel_has_the_line_and_module_of_its_forward_operator(run):
    model, x = Block(), torch.ones(4, 8)
    run(model, x).sum().backward()  # so that gradients are added to
    with kg.trace(ops=True) as t:
        loss = run(model, x).sum()
        with kg.zone("backward"):
            loss.backward()
    found = {row[1:] for row in kernels(t, "zone", "op", "module", "line") if row[0]}
    assert ("aten::tanh_backward", "Block", TANH) in found
    assert {(op, f"Block.layers.{n}", LINEAR) for op in ("aten::mm", "aten::add_") for n in range(2)} <= found
    assert ("aten::addmm" in {row[0] for row in found}) == (run is not Block.__call__)


def test_a_custom_functions_backward_goes_to_the_line_that_applied_it():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, gradient: gradient.add(gradient))

    with kg.trace(ops=True) as t:
        line = next_line()
        y = Double.apply(torch.ones(3, requires_grad=True))
        y.backward(torch.ones(3))
    assert ("aten::add", line) in kernels(t, "op", "line")


def test_a_kernel_of_our_own_has_a_line_and_a_zones_time_needs_no_operators():
    kernel = kg.Kernel("__global__ void own() {}", "own")
    for ops in (True, False):
        with kg.trace(ops=ops) as t, kg.zone("z"):
            line = next_line()
            kernel.launch(1, 1)
        assert kernels(t, "name", "op", "zone", "line") == [("own", "", "z", line * ops)]
        assert t.summary()["z"].gpu_us == t.by("kernel")["own"].total_us > 0
    with pytest.raises(kg.TraceError, match="ops=True"):
        t.by("op")
    with pytest.raises(kg.InputError, match="module"):
        t.by("layer")


def test_threads_and_awkward_tensors():
    def in_a_thread():
        torch.ones(2).neg()

    with kg.trace(ops=True) as t:
        (thread := threading.Thread(target=in_a_thread)).start()
        thread.join()
        torch.eye(2).to_sparse().abs(), torch.ones(2, device="meta").cos(), torch.ones(0) * float("nan")
        torch.vmap(torch.sin)(torch.ones(2, 2)), torch.div(torch.ones(2), 2, rounding_mode="floor")
        torch.cat([torch.ones(1)] * 10)
    assert ("aten::neg", in_a_thread.__code__.co_firstlineno + 1) in kernels(t, "op", "line")
    assert ("aten::cat", "float32[1], " * 8 + "and 2 more") in kernels(t, "op", "shapes")
    assert {"aten::abs", "aten::div", "aten::mul"} <= set(t.by("op"))


def test_compiling_is_idle_time_and_its_fake_operators_are_no_kernels():
    function = torch.compile(lambda x: x.sin() + 1, backend="eager")
    with kg.trace(ops=True) as t:
        line = next_line()
        function(torch.ones(5))
    assert [op for (op,) in kernels(t, "op")] == ["aten::ones", "aten::sin", "aten::add"]
    assert {file for (file,) in kernels(t, "file")} == {__file__}
    assert (t.gaps()[0].cause, t.gaps()[0].line) == ("compilation", line)


def test_a_fused_function_has_its_own_name_and_its_tracing_is_no_kernel():
    @kg.fuse
    def gate(x, scale):
        return x.sin() * scale

    x, slope = torch.ones(5, requires_grad=True), torch.ones(5)
    with kg.trace(ops=True) as t:
        torch.autograd.grad(gate(x, 2.0), x, slope)
    assert kernels(t, "op", "name") == [("kg_gate", "kg_gate_vector"), ("kg_gateBackward", "kg_gate_backward_vector")]


def test_the_backends_planning_is_no_kernel():
    function, x = torch.compile(lambda x: x.sin() + 1, backend=kg.torch_backend), torch.ones(5)
    with kg.trace(ops=True) as t:
        function(x)
    assert kernels(t, "name") == [("kg_sin_add_vector",)]


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        time.sleep(0.1)
        return torch.ones(2)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_loader_and_slow_python_are_gaps_at_their_lines(workers):
    with kg.trace(ops=True) as t:
        line = next_line()
        for batch in torch.utils.data.DataLoader(SlowData(), num_workers=workers):
            time.sleep(0.03)
            batch.neg()
    found = {(gap.cause, gap.line): gap for gap in t.gaps()}
    assert found["data loading", line].total_us > 1e5 and found["python", line + 1].total_us > 8e4
    assert found["data loading", line].inside == f"test_operators.py:{line - 8}" * (not workers)
    assert sum(gap.total_us for gap in t.gaps()) + t.summary().busy_us == pytest.approx(t.summary().wall_us)


LIBRARY = """#include <nvtx3/nvToolsExt.h>
void run(void (*work)(void)) {
  nvtxDomainHandle_t domain = nvtxDomainCreateA("library");
  nvtxEventAttributes_t range = {NVTX_VERSION, NVTX_EVENT_ATTRIB_STRUCT_SIZE};
  range.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
  range.message.registered = nvtxDomainRegisterStringA(domain, "in a domain");
  nvtxRangeId_t id = nvtxRangeStartA("started");
  nvtxDomainRangePushEx(domain, &range), nvtxRangePushA("pushed");
  nvtxDomainRangePop(domain);
  work();
  nvtxRangePop(), nvtxRangeEnd(id);
}"""


def test_nvtx_and_record_function_ranges_are_zones():
    flags = nvtx_flags()
    library = native.load_library(native.build_library(native.host_compiler("c", "This test"), "c", LIBRARY, flags))
    x, before = torch.ones(2), dict(os.environ)
    for _ in range(2):
        with kg.trace(ops=True) as t, torch.cuda.nvtx.range("torch's"):
            library.run(ctypes.CFUNCTYPE(None)(lambda: x.neg_() is None))
            with torch.profiler.record_function("recorded"):
                x.abs_()
        assert kernels(t, "op", "zone") == [("aten::neg_", "pushed"), ("aten::abs_", "recorded")]
        assert {name: row.count for name, row in t.by("zone").items()} == {
            "torch's": 2,
            "started": 1,
            "pushed": 1,
            "recorded": 1,
        }
        assert t.summary()["in a domain"].count == 1
    assert dict(os.environ) == before


TRITON = """import os, kgauge as kg
with kg.trace(ops=True) as t:
    os.environ["TRITON_INTERPRET"] = "1"
    import torch, triton, triton.language as tl
    @triton.jit
    def double(x):
        tl.store(x, 2 * tl.load(x))
    double[(1,)](torch.ones(3, 5))
found = t.activity()
print([(found["shapes"][at], int(found["line"][at])) for at in (found["name"] == "triton::double").nonzero()[0]])
print(t.gaps()[0].cause, t.gaps()[0].line, hasattr(type(double).run, "__wrapped__"))
"""


def test_libraries_that_are_imported_inside_the_trace_and_triton_launches(tmp_path):
    pytest.importorskip("triton", "3.6", reason="an older interpreter's launches have only a line")
    (tmp_path / "script.py").write_text(TRITON)
    with kg.trace(ops=True):  # builds the observer, which would otherwise be the longest gap
        pass
    done = run_python(tmp_path / "script.py")
    assert done.stdout.splitlines() == ["[('float32[3, 5]', 8)]", "import 4 False"], done.stderr


def test_operators_past_the_limit_are_counted_and_nothing_is_recorded_afterwards(monkeypatch):
    x = torch.ones(2)
    monkeypatch.setattr(operators, "MAX_OPERATORS", 2)
    for _ in range(2):
        with kg.trace(ops=True) as t:
            for _ in range(5):
                x.sin_()
        x.sin_()
        assert (t.by("op")["aten::sin_"].count, t.notes) == (2, ("3 operators came after the first 2, and were lost.",))


def test_without_a_cpp_compiler_a_note_says_so(monkeypatch):
    def missing():
        raise kg.SetupError("It needs a C++ compiler.")

    monkeypatch.setattr(operators, "_observer", missing)
    with kg.trace(ops=True) as t:
        torch.ones(2)
    assert (len(t.by("op")), "C++ compiler" in t.notes[0]) == (0, True)
