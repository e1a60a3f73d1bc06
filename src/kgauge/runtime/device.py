"""A GPU described as plain data, so that plans can be made without one."""

from collections.abc import Iterable
from typing import NamedTuple

from kgauge.errors import check_choice

HOST = -1
"""The `device` of an array in host memory. Any other value is a CUDA device's ordinal."""


class DeviceInfo(NamedTuple):
    name: str
    compute_capability: int  # 90 for sm_90
    sm_count: int
    l2_bytes: int
    shared_bytes_per_block: int  # the most that a kernel can opt in to
    peak_bytes_per_s: float  # memory clock × bus width; a copy reaches about 92% of it
    simulated: bool = False

    @property
    def has_clusters(self) -> bool:
        return self.compute_capability >= 90 and not self.simulated

    @property
    def arch(self) -> str:
        return f"sm_{self.compute_capability}"


A100 = DeviceInfo("A100", 80, 108, 40 << 20, 163 << 10, 2.039e12)
H100 = DeviceInfo("H100", 90, 132, 50 << 20, 227 << 10, 3.35232e12)
H200 = DeviceInfo("H200", 90, 132, 60 << 20, 227 << 10, 4.814e12)
B200 = DeviceInfo("B200", 100, 148, 126 << 20, 227 << 10, 7.7e12)
# One card stands for each architecture. Its nominal sizes only steer a plan; a call uses those of the real device.
_CARDS = (
    DeviceInfo("T4", 75, 40, 4 << 20, 64 << 10, 3.2e11),
    A100,
    DeviceInfo("RTX 3090", 86, 82, 6 << 20, 99 << 10, 9.36e11),
    DeviceInfo("Jetson AGX Orin", 87, 16, 4 << 20, 163 << 10, 2.048e11),
    DeviceInfo("RTX 4090", 89, 128, 72 << 20, 99 << 10, 1.008e12),
    H100,
    B200,
    B200._replace(name="B300", compute_capability=103),
    DeviceInfo("Jetson AGX Thor", 110, 20, 32 << 20, 227 << 10, 2.73e11),
    DeviceInfo("RTX 5090", 120, 170, 96 << 20, 99 << 10, 1.792e12),
    DeviceInfo("GB10", 121, 48, 24 << 20, 99 << 10, 2.73e11),
)
_TARGETS = {card.name: card for card in (A100, H100, H200, B200)} | {card.arch: card for card in _CARDS}


def target_named(name: str) -> DeviceInfo:
    check_choice("target", name, _TARGETS)
    return _TARGETS[name]


# Dense tensor-core FLOPs per SM and cycle, for the cards whose rate follows from their compute capability.
_FLOPS_PER_CYCLE = {
    80: {16: 2048, 32: 1024, 64: 128},
    90: {8: 8192, 16: 4096, 32: 2048, 64: 256},
    100: {8: 16384, 16: 8192, 32: 4096},
}


def peak_flops_per_s(
    compute_capability: int, sm_count: int, clock_hz: float, float_bits: Iterable[int]
) -> float | None:
    """At the top clock, for the narrowest float type in use. float32 counts as TF32. None if it is not known."""
    per_cycle = _FLOPS_PER_CYCLE.get(compute_capability, {}).get(min(float_bits, default=0))
    return per_cycle * sm_count * clock_hz if per_cycle else None
