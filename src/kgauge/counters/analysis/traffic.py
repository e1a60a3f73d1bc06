"""The two coordinates of a roofline, as the hardware counts them: floating-point operations and DRAM bytes."""

from collections.abc import Sequence

from kgauge.counters.metrics.catalog import Catalog
from kgauge.counters.metrics.overview import DRAM_READ, DRAM_WRITTEN
from kgauge.counters.results import CountedKernel

BYTE_METRICS = (DRAM_READ, DRAM_WRITTEN)
# Operations per thread instruction. The half-precision ones work on pairs.
_SCALAR = {"fadd": 1, "fmul": 1, "ffma": 2, "dadd": 1, "dmul": 1, "dfma": 2, "hadd": 2, "hmul": 2, "hfma": 4}
_TENSOR = ("bf16_dst_fp32", "fp16", "fp8", "fp64", "tf32_dst_fp32")
_WEIGHTS = {f"smsp__sass_thread_inst_executed_op_{op}_pred_on.sum": weight for op, weight in _SCALAR.items()}
_WEIGHTS |= {f"sm__ops_path_tensor_src_{kind}.sum": 1 for kind in _TENSOR}


def flop_metrics(catalog: Catalog) -> tuple[str, ...]:
    """None at all on a chip whose 16-bit tensor work goes by other names: a part would read as the whole."""
    return tuple(filter(catalog.has, _WEIGHTS)) if catalog.has("sm__ops_path_tensor_src_fp16.sum") else ()


def counted_bytes(kernels: Sequence[CountedKernel]) -> float:
    return sum(kernel.values[metric] for kernel in kernels for metric in BYTE_METRICS)


def counted_flops(kernels: Sequence[CountedKernel]) -> float:
    return sum(_WEIGHTS.get(metric, 0) * value for kernel in kernels for metric, value in kernel.values.items())
