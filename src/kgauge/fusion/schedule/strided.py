"""`strided`: one element at a time, for any strides. It is the vector kernel with a width of one."""

from kgauge.fusion.ir.layout import Layout
from kgauge.fusion.schedule.base import KernelShape, Knobs, ceil_div
from kgauge.runtime.device import DeviceInfo


def plan(layout: Layout, device: DeviceInfo, knobs: Knobs) -> KernelShape:
    threads, unroll = knobs.threads or 256, knobs.tile or 4
    blocks = ceil_div(layout.count, threads * unroll)
    constants = {"THREADS": threads, "UNROLL": unroll, "EDGES": 1}
    tiling = {"unroll": unroll, "aligned_count": layout.count}
    return KernelShape("strided", "vector.cu", layout, 1, (threads, 1, 1), blocks, constants, tiling)
