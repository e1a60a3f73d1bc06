"""Every chip that CUPTI lists. Its names and passes are the real library's, and its values are scripted."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest
from recorded_kernels import analyse, recording

import kgauge as kg
from kgauge.counters.analysis import roofs, traffic
from kgauge.counters.analysis.verdict import Evidence, judge
from kgauge.counters.launches import Work
from kgauge.counters.live.collector import LiveCounters
from kgauge.counters.metrics.catalog import catalog_of
from kgauge.counters.metrics.overview import COMPUTE, DRAM, DRAM_READ, DRAM_WRITTEN, ISSUE, MEMORY, OCCUPANCY, OVERVIEW
from kgauge.counters.metrics.units import PROFILE_METRICS
from kgauge.counters.results import CountedKernel
from kgauge.cupti.profiler_host import supported_chips
from kgauge.explain import gather
from kgauge.explain.findings import EntryFindings
from kgauge.runtime.device import H100

# CUPTI lists Xavier's chip and has no metrics for it.
CHIPS = [chip for chip in supported_chips() if chip != "GV11B"]
ON_SYSTEM_MEMORY = ("GA10B", "GB10B", "GB20B")  # Orin, Thor and Spark
NO_TENSOR_CORES = ("TU116", "TU117")


@pytest.mark.parametrize("chip", CHIPS)
def test_explain_gets_all_that_a_chip_can_count(scripted, chip):
    scripted.chip, entry = chip, EntryFindings()
    case = kg.Case(lambda: scripted.launch("k", 10))
    gather._add_counters(entry, case.entries, case, scripted.platform)
    has_dram, has_tensor = chip not in ON_SYSTEM_MEMORY, chip not in NO_TENSOR_CORES
    assert set(OVERVIEW) - set(entry.counters[0].values) == (set() if has_dram else {DRAM})
    assert entry.nbytes == ((20, "counted") if has_dram else None)
    assert (entry.flops is not None) == has_tensor
    assert list(entry.missing) == ["Counted bytes"] * (not has_dram) + ["Counted operations"] * (not has_tensor)
    assert all(chip in why for why in entry.missing.values())


@pytest.mark.parametrize("chip", CHIPS)
def test_a_profile_lacks_nothing_but_dram(chip):
    lacking = set(PROFILE_METRICS) - set(filter(catalog_of(chip).has, PROFILE_METRICS))
    assert lacking == ({DRAM, DRAM_READ, DRAM_WRITTEN} if chip in ON_SYSTEM_MEMORY else set())


def test_a_renamed_metric_is_read_by_its_chips_name_and_reported_by_the_one_asked_for(scripted):
    scripted.chip, own = "GB202", "dram__bytes_op_read.sum"
    assert catalog_of("GB202").schedule([DRAM_READ]).names[0] == own.encode()
    assert kg.count(scripted.launch, ("k", 7), metrics=[DRAM_READ, own])[0].values == {DRAM_READ: 7, own: 7}


def test_what_a_chip_lacks_is_left_out_of_the_overview_with_a_note(scripted):
    scripted.chip = "GB20B"
    report, note = kg.count(scripted.launch), "The GB20B has no counter for: DRAM throughput."
    assert DRAM not in report.metrics and note in str(report)
    live = LiveCounters(scripted.platform).notes
    assert note in live and not any("no room" in each and DRAM in each for each in live)
    with pytest.raises(kg.KgaugeError, match="does not exist on the GB20B"):
        kg.count(scripted.launch, metrics=[DRAM])


@pytest.mark.parametrize(
    ("chip", "kinds"),
    [
        ("TU102", "fp16_bf16_tf32_dst_fp32 fp16_dst_fp16"),
        ("GA100", "bf16_dst_fp32 fp16_dst_fp16 fp16_dst_fp32 fp64 tf32_dst_fp32"),
        ("AD102", "bf16_dst_fp32 fp16_dst_fp16 fp16_dst_fp32 fp64 fp8 tf32_dst_fp32"),
        ("GH100", "bf16_dst_fp32 fp16 fp64 fp8 tf32_dst_fp32"),
        (
            "GB100",
            "bf16_dst_fp32 fp16_dst_fp16 fp16_dst_fp32 fp4_dst_fp32 fp4_fp6_fp8_dst_fp16 fp4_fp6_fp8_dst_fp32 fp64 "
            "tf32_dst_fp32",
        ),
    ],
)
def test_each_kind_of_tensor_work_counts_once(chip, kinds):
    found = [metric for metric in traffic.flop_metrics(catalog_of(chip)) if "tensor" in metric]
    assert sorted(found) == [f"sm__ops_path_tensor_src_{kind}.sum" for kind in kinds.split()]


def test_blackwells_paired_fma_is_four_operations():
    paired, tensor = "smsp__sass_thread_inst_executed_op_ffma2_pred_on.sum", "sm__ops_path_tensor_src_fp4_dst_fp32.sum"
    values = dict.fromkeys(traffic.flop_metrics(catalog_of("GB100")), 0) | {paired: 10, tensor: 5}
    assert paired in traffic.flop_metrics(catalog_of("GB100"))
    assert traffic.counted_flops([CountedKernel("k", values)]) == 45


def test_without_dram_counters_a_copy_is_not_said_to_wait_needlessly():
    copy = recording("copy")
    counters = {metric: value for metric, value in copy.counters.items() if not metric.startswith("dram__")}
    found = analyse(dataclasses.replace(copy, counters=counters))
    assert not found.findings and any("no DRAM counters" in note for note in found.notes)
    counted = CountedKernel("k", {COMPUTE: 10, MEMORY: 30, OCCUPANCY: 80, ISSUE: 10}, duration_us=100)
    assert judge(Evidence([Work("k", duration_us=100, grid=(999, 1, 1))], 100, 48, 0, [counted])).bound == "unknown"


@pytest.mark.parametrize(("capability", "dtype"), [(75, "float16"), (80, "bfloat16")])
def test_the_tensor_roof_has_a_type_that_the_tensor_cores_take(monkeypatch, capability, dtype):
    torch = SimpleNamespace(
        cuda=SimpleNamespace(is_available=lambda: True),
        Generator=str,
        float16="float16",
        bfloat16="bfloat16",
        randn=lambda *shape, dtype, device, generator: (asked.append((dtype, device)), None),
    )
    asked = []
    monkeypatch.setitem(sys.modules, "torch", torch)
    roofs._matmul(SimpleNamespace(device=1, info=H100._replace(compute_capability=capability)))
    assert asked == [(dtype, "cuda:1")]
