"""What `count` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

from kgauge.counters.metrics.overview import format_value, label
from kgauge.cupti.kernel_names import short_name
from kgauge.display.markup import as_html
from kgauge.display.table import Parts, Table
from kgauge.display.text import as_text
from kgauge.runtime.platform import Dim3

_KERNELS_PER_TABLE = 3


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
        return as_text(self._parts())

    def _parts(self) -> Parts:
        """A terminal has room for a few kernels side by side, and a row for each metric."""
        yield self._headline
        for start in range(0, len(self), _KERNELS_PER_TABLE):
            kernels = self[start : start + _KERNELS_PER_TABLE]
            names, *rows = zip(self._columns(), *map(self._cells, kernels), strict=True)
            yield Table(names, rows, range(1, len(names)))
        yield from self.notes

    def _repr_html_(self) -> str:
        return as_html([self._headline, Table(self._columns(), list(map(self._cells, self))), *self.notes])

    def _columns(self) -> list[str]:
        return ["kernel", "Time (µs)", *map(label, self.metrics)]

    def _cells(self, kernel: CountedKernel) -> list[str]:
        values = (format_value(metric, kernel.values[metric]) for metric in self.metrics)
        return [short_name(kernel.name), f"{kernel.duration_us:,.2f}", *values]
