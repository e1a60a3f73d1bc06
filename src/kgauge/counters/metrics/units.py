"""The counters that a profile reads: how busy each unit is, and the totals that stand in for missing counts."""

from typing import NamedTuple

from kgauge.counters.metrics.overview import DRAM, DRAM_READ, DRAM_WRITTEN, DURATION, TENSOR


class Unit(NamedTuple):
    name: str
    metric: str  # in percent of its peak
    roof: float  # the share of its peak that a kernel which does nothing else reaches


def _of_peak(counter: str, over: str = "avg") -> str:
    return f"{counter}.{over}.pct_of_peak_sustained_elapsed"


# The roofs of DRAM, L2, L1 and the schedulers were measured on Hopper. The other units are taken to be like those.
UNITS = {
    "dram": Unit("DRAM", DRAM, 0.91),
    "l2": Unit("L2", _of_peak("lts__throughput"), 0.96),
    "l1": Unit("L1 and shared memory", _of_peak("l1tex__data_pipe_lsu_wavefronts"), 0.97),
    "lsu": Unit("the load and store unit", _of_peak("sm__inst_executed_pipe_lsu"), 0.97),
    "issue": Unit("the instruction schedulers", _of_peak("smsp__issue_active"), 0.97),
    "tensor": Unit("the tensor cores", TENSOR, 0.95),
    "fma": Unit("the float32 units", _of_peak("sm__pipe_fma_cycles_active"), 0.95),
    "alu": Unit("the integer units", _of_peak("sm__pipe_alu_cycles_active"), 0.95),
    "fp64": Unit("the float64 units", _of_peak("sm__pipe_fp64_cycles_active"), 0.95),
    "xu": Unit("the special-function units", _of_peak("sm__inst_executed_pipe_xu"), 0.95),
}

ACTIVE_SMS, RESIDENT_WARPS = _of_peak("sm__cycles_active"), _of_peak("sm__warps_active")
ATOMICS, BUSIEST_ATOMICS = (_of_peak("lts__d_atomic_input_cycles_active", over) for over in ("avg", "max"))
EXECUTED, THREADS_EXECUTED = "smsp__inst_executed.sum", "smsp__thread_inst_executed.sum"
WAVEFRONTS = "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum"
CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"
LOADED_SECTORS, STORED_SECTORS = (f"l1tex__t_sectors_pipe_lsu_mem_global_op_{op}.sum" for op in ("ld", "st"))

PROFILE_METRICS = (
    *(unit.metric for unit in UNITS.values()),
    *(DURATION, DRAM_READ, DRAM_WRITTEN, ACTIVE_SMS, RESIDENT_WARPS, ATOMICS, BUSIEST_ATOMICS),
    *(EXECUTED, THREADS_EXECUTED, WAVEFRONTS, CONFLICTS, LOADED_SECTORS, STORED_SECTORS),
)
