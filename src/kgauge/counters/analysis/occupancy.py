"""How many of a kernel's warps fit on an SM, and what holds the number down."""

import math
from typing import NamedTuple

from kgauge.runtime.cuda.platform import CudaPlatform
from kgauge.runtime.platform import Platform

_WARP, _SCHEDULERS = 32, 4
_REGISTER_GRAIN = 256  # a warp's registers come in these steps, from its own scheduler's quarter of the file


class SmLimits(NamedTuple):
    warps: int
    blocks: int
    registers: int
    shared_bytes: int
    reserved_shared_bytes: int  # what the driver adds to each block
    shared_grain: int = 128


class Occupancy(NamedTuple):
    blocks_per_sm: int
    percent: float
    limit: str  # "warps", "blocks", "registers" or "shared memory"


HOPPER = SmLimits(warps=64, blocks=32, registers=65536, shared_bytes=228 << 10, reserved_shared_bytes=1024)


def limits_of(platform: Platform) -> SmLimits:
    if not isinstance(platform, CudaPlatform):
        return HOPPER  # sim stands for an H100
    return SmLimits(
        platform.attribute("MAX_THREADS_PER_MULTIPROCESSOR") // _WARP,
        platform.attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
        platform.attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
        platform.attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        platform.attribute("RESERVED_SHARED_MEMORY_PER_BLOCK"),
        128 if platform.info.compute_capability >= 80 else 256,
    )


def theoretical_occupancy(sm: SmLimits, threads: int, registers: int, shared_bytes: int) -> Occupancy:
    warps = math.ceil(threads / _WARP)
    warp_registers = _round_up(max(registers, 1) * _WARP, _REGISTER_GRAIN)
    shared = _round_up(shared_bytes + sm.reserved_shared_bytes, sm.shared_grain)
    blocks = {
        "warps": sm.warps // warps,
        "blocks": sm.blocks,
        "registers": sm.registers // _SCHEDULERS // warp_registers * _SCHEDULERS // warps,
        "shared memory": sm.shared_bytes // max(shared, 1),
    }
    limit = min(blocks, key=blocks.__getitem__)
    return Occupancy(blocks[limit], 100 * blocks[limit] * warps / sm.warps, limit)


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step
