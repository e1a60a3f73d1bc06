"""What a schedule is given, and what it decides."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from kgauge.fusion.ir.layout import Layout
from kgauge.fusion.ir.reductions import Level
from kgauge.runtime.device import DeviceInfo
from kgauge.runtime.platform import Dim3
from kgauge.runtime.tma import TensorMapSpec

MAX_STAGED = 16  # more would not leave room for their tensor maps among a kernel's 4 KB of parameters
BARRIER_BYTES = 8


class Ineligible(Exception):
    """The hardware or the layout rules a schedule out. The message says why."""


class Knobs(NamedTuple):
    """Choices that tuning may take out of the heuristics' hands."""

    threads: int | None = None
    tile: int | None = None  # a thread's packs; a block's elements (tma, bulk), or a side (transpose)
    tma_store: bool = False


class Divisor(int):
    """A number that the kernel divides by. It travels with its reciprocal."""


class KernelShape(NamedTuple):
    schedule: str
    kernel_file: str
    layout: Layout
    vector_width: int
    block: Dim3
    blocks: int
    constants: Mapping[str, int]  # compiled in
    tiling: Mapping[str, int] = {}  # passed at launch, so that a new size needs no compile
    staged: tuple[int, ...] = ()  # the operands that pass through shared memory
    shared_bytes: int = 0
    tensor_maps: tuple[TensorMapSpec, ...] = ()  # one for each staged operand; the pointer is filled in at launch
    levels: tuple[Level, ...] = ()  # of each operand, in a kernel that reduces
    streamed: tuple[int, ...] = ()  # the inputs of such a kernel that come from memory, and not from the cache


class Schedule(Protocol):
    def __call__(self, layout: Layout, device: DeviceInfo, knobs: Knobs) -> KernelShape: ...


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def require_copy_engine(device: DeviceInfo) -> None:
    if device.compute_capability < 90:
        raise Ineligible(f"it needs sm_90 or newer, and the {device.name} is {device.arch}")


def elements_per_block(device: DeviceInfo, staged_bits: int) -> int:
    """Enough for the blocks of one SM to keep its share of the memory system busy, by Little's law."""
    bits_in_flight_per_sm = 9.5e-9 * 8 * device.peak_bytes_per_s
    blocks_per_sm = 8
    return round_up(max(1, int(bits_in_flight_per_sm / blocks_per_sm / staged_bits)), 1024)
