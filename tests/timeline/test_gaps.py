"""Idle time: in worked examples, and in what an H100 recorded of fixtures/planted.py."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kgauge as kg
from kgauge.cupti.activity_rows import CALL, COPY, KERNEL, ROW, Activity
from kgauge.cupti.kernel_names import short_name, short_names
from kgauge.explain.report.findings import findings
from kgauge.timeline.analysis.intervals import Nesting
from kgauge.timeline.analysis.sites import with_frame
from kgauge.timeline.recorded import Place, Recorded, Site

FIXTURES = Path(__file__).with_name("fixtures")
LINES = {text.partition("  # ")[2]: n for n, text in enumerate((FIXTURES / "planted.py").read_text().splitlines(), 1)}


def traced(end_us, *steps, pageable=()):
    """A step is a call and its span in µs, and then what it queued and that one's span."""
    labels, rows = {}, []
    for number, step in enumerate(steps, 1):
        for name, start, end in zip(step[::3], step[1::3], step[2::3], strict=True):
            kind = CALL if name.startswith("cuda") else COPY if name.startswith("Memcpy") else KERNEL
            label, shape = labels.setdefault(name, len(labels)), (0, 0, (0, 0, 0), (0, 0, 0))
            rows.append((start * 1000, end * 1000, label, 1 << 20, kind, 0, 0, number, 0, kind == CALL, *shape))
    found = Activity(np.array(sorted(rows), ROW), tuple(labels), pageable=frozenset(pageable))
    return kg.Trace._holding(Recorded(0, end_us * 1000, "H100", activity={"cuda": found}))


FIRST = ("cudaLaunchKernel", 0, 5, "a", 0, 100)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([("cudaLaunchKernel", 10, 15, "b", 102, 200)], {"latency": 2}),
        ([("cudaLaunchKernel", 140, 145, "b", 150, 200)], {"launch": 50}),
        ([("cudaLaunchKernel", 1100, 1105, "b", 1110, 1200)], {"python": 1000, "launch": 10}),
        ([("cudaMalloc", 90, 900), ("cudaLaunchKernel", 900, 905, "b", 910, 1000)], {"allocation": 800, "launch": 10}),
        ([("cudaLaunchKernel", 50, 5100, "b", 5100, 5200)], {"compilation": 5000}),
        ([("cudaLaunchKernel", 10, 15, "ncclDevKernel_AllReduce", 100, 700)], {"communication": 600}),
        ([("cudaLaunchKernel", 10, 15, "ncclDevKernel_AllReduce", 20, 100)], {}),
        ([("cudaMemcpyAsync", 10, 15, "Memcpy HtoD", 100, 400)], {"copy": 300}),
        # It waited for 70 µs while the GPU worked, and 4 µs more. Of the 106 µs that follow, 70 would have been hidden.
        (
            [("cudaStreamSynchronize", 30, 104), ("cudaLaunchKernel", 200, 205, "b", 210, 300)],
            {"wait": 74, "launch": 36},
        ),
        # The lead would not have hidden this host code.
        (
            [("cudaStreamSynchronize", 90, 100), ("cudaLaunchKernel", 1100, 1105, "b", 1110, 1200)],
            {"python": 1000, "wait": 10},
        ),
    ],
)
def test_each_cause(steps, expected):
    t = traced(steps[-1][-1], FIRST, *steps)
    assert {gap.cause: gap.total_us for gap in t.gaps()} == expected
    assert t.summary().busy_us == t.summary().wall_us - sum(expected.values())


def test_the_wait_after_a_pageable_copy_is_part_of_it():
    copy, wait = ("cudaMemcpyAsync", 10, 380, "Memcpy HtoD", 100, 400), ("cudaStreamSynchronize", 382, 405)
    t = traced(500, FIRST, copy, wait, ("cudaLaunchKernel", 420, 425, "b", 430, 500), pageable=[2])
    assert [(gap.cause, gap.total_us, gap.count) for gap in t.gaps()] == [("pageable copy", 330, 1)]


@pytest.mark.parametrize(("stall_us", "first"), [(30, "allocation"), (10, "latency")])
def test_pauses_between_queued_kernels_rank_by_the_half_that_can_be_cured(stall_us, first):
    steps, at = [], 0
    for _ in range(10):  # each has 40 µs of pauses
        steps += [
            ("cudaLaunchKernel", at + k, at + k + 1, "a", at + 100 * k + 2, at + 100 * k + 100) for k in range(21)
        ]
        steps.append(("cudaMalloc", at + 2100, at := at + 2100 + stall_us))
    found = findings(traced(at, *steps))
    costs = {finding.code: finding.cost_us for finding in found}
    assert found[0].code == first and costs["latency"] > costs["allocation"]


def test_start_up_is_counted_but_is_no_finding():
    steps = [("cudaLaunchKernel", at, at + 5, "a", at + 5, at + 100) for at in range(90_000, 95_000, 1000)]
    t = traced(94_100, *steps)
    assert (t.gaps()[0].cause, t.gaps()[0].total_us, t.gaps()[0].once_us) == ("python", 93_600, 90_000)
    assert (findings(t)[0].code, findings(t)[0].cost_us) == ("python", 3600)


@pytest.mark.parametrize(
    ("name", "cause"), [("item", "wait"), ("pageable", "pageable copy"), ("loader", "data loading")]
)
def test_a_planted_fault_is_the_first_finding_at_its_line(name, cause):
    t = kg.load_trace(FIXTURES / f"h100_{name}.pftrace")
    first = findings(t)[0]
    assert (first.code, first.line, first.text.endswith(cause)) == (cause, LINES[cause], True)
    assert 3 <= first.count <= 8  # it is planted four times, and a memset may cut one gap in two
    assert (f"Mostly inside planted.py:{LINES['reading']}." in first.details) == (name == "loader")
    assert sum(gap.total_us for gap in t.gaps()) + t.summary().busy_us == pytest.approx(t.summary().wall_us)


def test_no_other_line_is_blamed_for_the_data_loader():
    gaps = kg.load_trace(FIXTURES / "h100_loader.pftrace").gaps()
    assert [gap.line for gap in gaps if gap.cause == "data loading"] == [LINES["data loading"]]


def test_without_a_fault_there_is_no_such_finding_and_the_backward_thread_is_placed():
    t = kg.load_trace(FIXTURES / "h100_clean.pftrace")
    assert {finding.code for finding in findings(t)} <= {"launch", "latency"} and t.summary().busy_share > 0.9
    assert t.by("zone")["step"].share == 1
    assert (t.by("op")["aten::mm"].line, t.by("op")["aten::threshold_backward"].line) == (LINES["forward"],) * 2
    assert list(t.by("module"))[:2] == ["Sequential.0", "Sequential.1"]


def test_a_recorded_float32_matmul_is_busy_issuing_and_uses_no_tensor_cores():
    matmul = kg.load_trace(FIXTURES / "h100_sampled.json").by("op")["aten::mm"]
    assert (matmul.sm > 0.5, matmul.tensor < 0.01, matmul.dram < 0.2) == (True, True, True)


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 30), st.integers(0, 15))))
def test_the_innermost_span_is_the_one_that_began_last(spans):
    threads, starts, lengths = np.array(spans, np.int64).reshape(-1, 3).T
    found = Nesting(threads, starts, starts + lengths).innermost(np.zeros(50, int), np.arange(50))
    for at, index in enumerate(found):
        holding = [(start, -length) for thread, start, length in spans if not thread and start <= at < start + length]
        assert ((starts[index], -lengths[index]) if index >= 0 else None) == max(holding, default=None)


@pytest.mark.parametrize(
    ("stack", "innermost"),
    [
        (["/a/run.py", "/v/site-packages/torch/nn/x.py", "/usr/lib/python3.12/copy.py"], 0),
        (["/a/run.py", "/usr/lib/python3.12/site-packages/timm/x.py", "/v/dist-packages/triton/x.py"], 1),
        (["/a/run.py", "/tmp/torchinductor_me/ab/c.py", "<string>"], 0),
        (["/a/torch/run.py", "/a/kgauge/mine.py"], 1),
        (["<string>", "/v/site-packages/torch/nn/x.py", "<string>"], 2),
    ],
)
def test_the_line_is_the_innermost_one_outside_the_frameworks(stack, innermost):
    site = Site()
    for line, file in enumerate(stack):
        site = with_frame(site, Place(file, line, "f"))
    assert site.place.line == innermost


def test_kernel_names_are_cut_down_to_what_tells_them_apart():
    def elementwise(functor):
        inner = f"at::native::{functor}<float, float, float, at::native::binary_internal::MulFunctor<float> >"
        return f"void at::native::vectorized_elementwise_kernel<4, {inner}, std::array<char*, 3ul> >(int, {inner})"

    assert short_name(elementwise("BinaryFunctor")) == "vectorized_elementwise<MulFunctor, float>"
    names = short_names(
        [elementwise("BinaryFunctor"), elementwise("AUnaryFunctor"), "k", "x" * 99 + "1", "x" * 99 + "2"]
    )
    assert [name.partition("> ")[2] for name in names[:2]] == ["(BinaryFunctor)", "(AUnaryFunctor)"]
    assert (names[2], len(set(names))) == ("k", 5)
