"""A card's peak arithmetic rate."""

from collections.abc import Iterable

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
