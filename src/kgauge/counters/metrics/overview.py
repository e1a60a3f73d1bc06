"""The metrics that kgauge picks when the user names none, in plain words."""

from typing import NamedTuple


class Meaning(NamedTuple):
    name: str
    unit: str
    meaning: str


COMPUTE = "sm__throughput.avg.pct_of_peak_sustained_elapsed"
INSTRUCTIONS = "smsp__inst_executed.avg.per_cycle_active"
MEMORY = "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed"
DRAM = "dram__throughput.avg.pct_of_peak_sustained_elapsed"
L2_HITS = "lts__t_sector_hit_rate.pct"
OCCUPANCY = "sm__warps_active.avg.pct_of_peak_sustained_active"
ISSUE = "smsp__issue_active.avg.pct_of_peak_sustained_active"

DURATION = "gpu__time_duration.sum"
DRAM_READ = "dram__bytes_read.sum"
DRAM_WRITTEN = "dram__bytes_write.sum"
TENSOR = "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed"
L1_HITS = "l1tex__t_sector_hit_rate.pct"
L2_REQUEST_HITS = "lts__t_request_hit_rate.pct"

OVERVIEW = (COMPUTE, INSTRUCTIONS, MEMORY, DRAM, L2_HITS, OCCUPANCY, ISSUE)
LIVE_EXTRAS = (DURATION, DRAM_READ, DRAM_WRITTEN, TENSOR, L1_HITS, L2_REQUEST_HITS)
"""What live mode adds, as far as its one pass has room."""

MEANINGS = {
    COMPUTE: Meaning("Compute throughput", "%", "How close the busiest unit of the SMs came to its peak."),
    INSTRUCTIONS: Meaning(
        "Instructions per cycle", "", "Warp instructions per active cycle of a scheduler; 1 at most."
    ),
    MEMORY: Meaning("Memory throughput", "%", "How close the busiest of L1, L2 and DRAM came to its peak."),
    DRAM: Meaning("DRAM throughput", "%", "How close device memory came to its peak bandwidth."),
    L2_HITS: Meaning("L2 hit rate", "%", "The share of 32-byte sectors that L2 served without a miss."),
    OCCUPANCY: Meaning("Achieved occupancy", "%", "Resident warps on the active SMs, as a share of the most that fit."),
    ISSUE: Meaning("Issue slots busy", "%", "The share of active cycles in which a scheduler issued an instruction."),
    DURATION: Meaning("Duration", "ns", "The length of the range, under the profiler."),
    DRAM_READ: Meaning("DRAM read", "bytes", "Bytes read from device memory."),
    DRAM_WRITTEN: Meaning("DRAM written", "bytes", "Bytes written to device memory; what stays in L2 does not count."),
    TENSOR: Meaning("Tensor cores busy", "%", "The share of cycles in which the tensor cores worked."),
    L1_HITS: Meaning("L1 hit rate", "%", "The share of 32-byte sectors that L1 served without a miss."),
    L2_REQUEST_HITS: Meaning("L2 request hit rate", "%", "The share of requests that L2 served without a miss."),
}


def label(metric: str) -> str:
    """A plain name with its unit, or the metric's own name if it has none."""
    if (known := MEANINGS.get(metric)) is None:
        return metric
    return f"{known.name} ({known.unit})" if known.unit else known.name


def format_value(metric: str, value: float) -> str:
    if value != value:
        return "n/a"
    if "pct" in metric.partition(".")[2]:
        return f"{value:.1f}"
    return f"{value:,.0f}" if abs(value) >= 1000 or value == int(value) else f"{value:.3g}"
