"""The two coordinates of a roofline, as the hardware counts them: floating-point operations and DRAM bytes."""

import re
from collections.abc import Sequence

from kgauge.counters.metrics.catalog import Catalog
from kgauge.counters.metrics.overview import DRAM_READ, DRAM_WRITTEN
from kgauge.counters.results import CountedKernel

BYTE_METRICS = (DRAM_READ, DRAM_WRITTEN)
# Operations per thread instruction. The half-precision ones work on pairs, as do Blackwell's fadd2, fmul2 and ffma2.
_SCALAR = {"fadd": 1, "fmul": 1, "ffma": 2, "dadd": 1, "dmul": 1, "dfma": 2, "hadd": 2, "hmul": 2, "hfma": 4}
_SCALAR |= {"fadd2": 2, "fmul2": 2, "ffma2": 4}
_WEIGHTS = {f"smsp__sass_thread_inst_executed_op_{op}_pred_on.sum": weight for op, weight in _SCALAR.items()}
_TENSOR = "sm__ops_path_tensor_src_"
# Float sources, and perhaps a destination. What follows that, such as _sparsity_on, names a part of the same work.
_FLOAT_KIND = re.compile(rf"({_TENSOR}(?:_?(?:fp|bf|tf)\d+)+)(_dst_fp\d+)?")


def flop_metrics(catalog: Catalog) -> tuple[str, ...]:
    """None at all on a chip that does not count its tensor work: a part would read as the whole."""
    bases = catalog.bases(_TENSOR)
    # Where a source has a counter of its own, those by destination are parts of it.
    kinds = [m[0] for m in map(_FLOAT_KIND.fullmatch, bases) if m and not (m[2] and m[1] in bases)]
    return (*filter(catalog.has, _WEIGHTS), *(f"{kind}.sum" for kind in kinds)) if kinds else ()


def counted_bytes(kernels: Sequence[CountedKernel]) -> float:
    return sum(kernel.values[metric] for kernel in kernels for metric in BYTE_METRICS)


def counted_flops(kernels: Sequence[CountedKernel]) -> float:
    values = (pair for kernel in kernels for pair in kernel.values.items())
    return sum(_WEIGHTS.get(metric, metric.startswith(_TENSOR)) * value for metric, value in values)
