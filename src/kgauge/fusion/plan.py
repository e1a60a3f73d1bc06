"""`Plan`: all that was decided about one kernel."""

import functools
import itertools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from kgauge.display.markup import as_html
from kgauge.display.table import Table
from kgauge.fusion.codegen.emit import CodeOptions, Part, emit_program, parameter_layout
from kgauge.fusion.schedule.base import Knobs
from kgauge.runtime.compile.cubin import compile_ptx
from kgauge.runtime.device import DeviceInfo
from kgauge.runtime.platform import Dim3, LaunchConfig


class FuseOptions(NamedTuple):
    code: CodeOptions
    schedule: str = "auto"
    knobs: Knobs = Knobs()
    pdl: bool = True
    tune: bool = False
    one_size: bool = False  # whether the sizes never change, so that a kernel need not serve others


def _tiling(name: str) -> Any:
    return property(lambda plan: plan._shape.tiling.get(name))


class Plan:
    """How a fused call runs. The `tma_*` numbers are None unless the schedule is "tma"."""

    def __init__(self, parts: Sequence[Part], reason: str, device: DeviceInfo, options: FuseOptions) -> None:
        """Several parts must have the same number of threads."""
        self._parts = parts
        self._shape = parts[0][1]._replace(blocks=sum(shape.blocks for _, shape in parts))
        pdl = bool(options.pdl) and device.compute_capability >= 90
        self._reason, self._device, self._program = reason, device, emit_program(parts, options.code, pdl)
        layouts = [parameter_layout(*part) for part in parts]
        self._head_format, self._tail = layouts[0]
        self._part_tails: list[bytes] = []  # each follows its part's values in a launch
        if len(parts) > 1:
            self._head_format = "".join(f"{head}{len(tail)}s" for head, tail in layouts)
            self._part_tails = [tail for _, tail in layouts]
            first_blocks = itertools.accumulate((shape.blocks for _, shape in parts[:-1]), initial=0)
            self._tail = struct.pack(f"<{len(parts)}I{len(parts) % 2 * 4}x", *first_blocks)
        cluster = (self.cluster, 1, 1) if self.cluster > 1 else None
        self._config = LaunchConfig((self.grid, 1, 1), self._shape.block, self._shape.shared_bytes, cluster, pdl)
        self._others: Sequence[Plan] = ()

    @property
    def schedule(self) -> str:
        return self._shape.schedule

    @property
    def reason(self) -> str:
        return self._reason

    @property
    def source(self) -> str:
        """CUDA C++, whose headers are in `kg.include_dir()`."""
        return self._program.source

    @functools.cached_property
    def ptx(self) -> str:
        return compile_ptx(self._program, self._device.arch)

    @property
    def kernel_name(self) -> str:
        return self._program.name

    @property
    def grid(self) -> int:
        """The number of blocks: 0 for empty arrays, which launch nothing."""
        return self._shape.blocks

    @property
    def block(self) -> tuple[int, int]:
        """Threads in x and y."""
        block: Dim3 = self._shape.block
        return block[:2]

    @property
    def cluster(self) -> int:
        """The blocks that share a row, and each other's shared memory."""
        return self._shape.constants.get("CLUSTER", 1)

    @property
    def vector_width(self) -> int:
        """The elements that a thread loads or stores at once."""
        return self._shape.vector_width

    @property
    def shared_bytes(self) -> int:
        return self._shape.shared_bytes

    @property
    def pdl(self) -> bool:
        return self._config.pdl

    tma_domain_outer, tma_domain_inner = _tiling("tma_domain_outer"), _tiling("tma_domain_inner")
    tma_tile_outer, tma_tile_inner = _tiling("tma_tile_outer"), _tiling("tma_tile_inner")

    @property
    def kernels(self) -> tuple["Plan", ...]:
        """This plan, then that of each further kernel."""
        return (self, *self._others)

    def _repr_html_(self) -> str:
        def pair(outer: int | None, inner: int | None) -> str:
            return "" if outer is None else f"{outer:,} × {inner:,}"

        columns = ("kernel", "schedule", "blocks", "threads", "vector width", "shared bytes", "TMA domain", "TMA tile")
        rows = [
            [
                *(p.kernel_name, p.schedule, f"{p.grid:,}", pair(*p.block), p.vector_width, f"{p.shared_bytes:,}"),
                *(pair(p.tma_domain_outer, p.tma_domain_inner), pair(p.tma_tile_outer, p.tma_tile_inner)),
            ]
            for p in self.kernels
        ]
        return as_html([Table(columns, rows), *(p.reason for p in self.kernels)])

    def __repr__(self) -> str:
        return f"<Plan: {self.schedule}, {self.grid} blocks of {self.block}. {self.reason}>"
