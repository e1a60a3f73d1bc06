"""`vector`: loads and stores of up to 16 bytes, straight from and to global memory."""

from kgauge.pointwise.layout import Access, Layout
from kgauge.pointwise.schedules.base import Ineligible, KernelShape, Knobs, ceil_div
from kgauge.runtime.device import DeviceInfo


def plan(layout: Layout, device: DeviceInfo, knobs: Knobs) -> KernelShape:
    for index, operand in enumerate(layout.operands):
        if layout.access(index) is Access.SCATTERED:
            raise Ineligible(f"{operand.name} has a stride of {operand.strides[-1]} along the output's fastest axis")
    width = layout.vector_width
    streamed = sum(width * x.dtype.itemsize for x in layout.inputs if 0 not in x.strides)
    # A thread needs about 32 bytes in flight to cover the memory's latency.
    unroll = knobs.tile or (2 if streamed <= 16 else 1)
    threads = knobs.threads or 256
    blocks = ceil_div(layout.count, threads * unroll * width)
    return KernelShape(
        "vector", "vector.cu", layout, width, (threads, 1, 1), blocks, {"THREADS": threads, "UNROLL": unroll}
    )
