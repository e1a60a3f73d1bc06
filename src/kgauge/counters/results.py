"""What `count` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

from kgauge.counters.launches import short_name
from kgauge.counters.metrics.overview import format_value, label
from kgauge.runtime import plugins
from kgauge.runtime.platform import Dim3


@dataclass(frozen=True)
class CountedKernel:
    """One range: a kernel, or a graph launch. The launch's shape is given for a kernel only."""

    name: str
    values: dict[str, float]  # by metric
    kind: str = "kernel"  # or "graph"; or "call" where graph launches and kernels could not be told apart
    duration_us: float = 0.0  # how long its kernels ran, in a call without the profiler
    grid: Dim3 | None = None
    block: Dim3 | None = None
    registers: int | None = None
    shared_bytes: int | None = None


@dataclass(frozen=True)
class CountReport(Sequence[CountedKernel]):
    """The kernels of one call, in the order of their launches."""

    kernels: tuple[CountedKernel, ...]
    metrics: tuple[str, ...]
    passes: int  # how many times the call was replayed under the profiler
    device: str
    chip: str
    cache: str
    notes: tuple[str, ...] = ()

    @overload
    def __getitem__(self, index: int) -> CountedKernel: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[CountedKernel]: ...
    def __getitem__(self, index: int | slice) -> CountedKernel | Sequence[CountedKernel]:
        return self.kernels[index]

    def __len__(self) -> int:
        return len(self.kernels)

    @property
    def _headline(self) -> str:
        passes = "1 pass" if self.passes == 1 else f"{self.passes} passes"
        return f"Counters on {self.device} ({self.chip}): {passes}, {self.cache} L2"

    def __str__(self) -> str:
        width = max(len(label(metric)) for metric in self.metrics)
        lines = [self._headline]
        for kernel in self.kernels:
            lines.append(f"{short_name(kernel.name, 100)}: {kernel.duration_us:,.2f} µs")
            lines += [f"  {label(m):<{width}}  {format_value(m, v):>14}" for m, v in kernel.values.items()]
        return "\n".join([*lines, *self.notes])

    def _repr_html_(self) -> str:
        return str(plugins.load("view.notebook")(self))
