"""Writes a kernel's CUDA text, and lays out the parameters that go with it."""

import functools
import itertools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kgauge.errors import FuseError
from kgauge.fusion.codegen.lowering import c_type, lower
from kgauge.fusion.ir.graph import Graph
from kgauge.fusion.schedule.base import Divisor, KernelShape, round_up
from kgauge.runtime.compile.program import Program
from kgauge.runtime.tma import TENSOR_MAP_BYTES

MAX_PARAMETER_BYTES = 4096
SCALAR_BYTES = 8


class CodeOptions(NamedTuple):
    name: str  # an identifier, which profilers show
    eager_rounding: bool = False
    scopes: bool = False


class _Variant(NamedTuple):
    """All of a kernel's shape that its text depends on. Sizes are not part of it."""

    schedule: str
    kernel_file: str
    index_bytes: int
    constants: tuple[tuple[str, int], ...]
    tiling: tuple[tuple[str, bool], ...]  # each field's name, and whether it is a divisor
    itemsizes: tuple[int, ...]
    accesses: tuple[str, ...]
    staged: tuple[int, ...]
    map_count: int


def emit_program(graph: Graph, shape: KernelShape, options: CodeOptions) -> Program:
    layout = shape.layout
    counts = {"INPUTS": len(layout.inputs), "OUTPUTS": len(layout.outputs), "RANK": len(layout.shape)}
    variant = _Variant(
        shape.schedule,
        shape.kernel_file,
        layout.index_bytes,
        tuple({**counts, "VECTOR": shape.vector_width, **shape.constants}.items()),
        tuple((name, isinstance(value, Divisor)) for name, value in shape.tiling.items()),
        tuple(operand.dtype.itemsize for operand in layout.operands),
        tuple(layout.access(index).name for index in range(len(layout.operands))),
        shape.staged,
        len(shape.tensor_maps),
    )
    return _program(graph, variant, options)


@functools.lru_cache(maxsize=256)
def _program(graph: Graph, variant: _Variant, options: CodeOptions) -> Program:
    name = f"{options.name}_{variant.schedule}"
    scalars = [f"alignas(8) {c_type(dtype)} s{index};" for index, dtype in enumerate(graph.sources("scalar"))]
    tiling = [f"{'Divisor' if divides else 'Index'} {field};" for field, divides in variant.tiling]
    operands = range(len(variant.itemsizes))
    staged_sizes = [size * (k in variant.staged) for k, size in enumerate(variant.itemsizes)]
    lines = [
        *(["#define KG_FUSE_SCOPES"] if options.scopes else []),
        "#include <kgauge/pointwise/prelude.cuh>",
        "",
        f"#define KERNEL {name}",
        f"#define KG_MAPS {variant.map_count}",
        f"typedef {'int' if variant.index_bytes == 4 else 'long long'} Index;",
        "typedef DivisorOf<Index> Divisor;",
        f"constexpr int {', '.join(f'{constant} = {value}' for constant, value in variant.constants)};",
        f"struct Scalars {{ {' '.join(scalars) or 'u64 unused;'} }};",
        f"struct Tiling {{ {' '.join(tiling) or 'Index unused;'} }};",
        _lookup("int", "itemsize", variant.itemsizes),
        _lookup("Access", "access_of", variant.accesses),
        "// Each operand's place among those staged in shared memory, and the bytes per element staged before it.",
        _lookup("int", "slot", [variant.staged.index(k) if k in variant.staged else -1 for k in operands]),
        _lookup("int", "bytes_before", [0, *itertools.accumulate(staged_sizes)]),
        "",
        *_compute_function(graph, options),
        "",
        "#include <kgauge/pointwise/access.cuh>",
        "",
        _kernel_text(variant.kernel_file),
    ]
    # Eager rounds a product before it adds, so the compiler must not contract the two. --minimal only saves time.
    return Program("\n".join(lines), name, options=("--fmad=false", "--minimal"), describe=False)


@functools.cache
def _kernel_text(file: str) -> str:
    return (Path(__file__).parent / "templates" / file).read_text()


def _lookup(result: str, name: str, values: Sequence[object]) -> str:
    cases = "".join(f"k == {k} ? {value} : " for k, value in enumerate(values[:-1]) if value != values[-1])
    return f"KG_INLINE constexpr {result} {name}(int k) {{ return {cases}{values[-1]}; }}"


def _compute_function(graph: Graph, options: CodeOptions) -> list[str]:
    lowered = lower(graph, eager_rounding=options.eager_rounding)
    return [
        f"constexpr int OPERATIONS = {len(lowered.statements)};",
        "KG_INLINE void compute(Pack* packs, const Scalars& scalars) {",
        *(f"  {c_type(graph.nodes[node].dtype)} out{k}[VECTOR];" for k, node in enumerate(graph.outputs)),
        "  KG_UNROLL for (int lane = 0; lane < VECTOR; ++lane) {",
        *(f"    {statement}" for statement in lowered.statements),
        *(f"    out{k}[lane] = {result};" for k, result in enumerate(lowered.results)),
        "  }",
        *(f"  {form}::put(packs[INPUTS + {k}], out{k});" for k, form in enumerate(lowered.formats)),
        "}",
    ]


def parameter_layout(graph: Graph, shape: KernelShape) -> tuple[str, bytes]:
    """`Params` in access.cuh: a struct format for what changes between calls, and the bytes that follow it.

    The format takes each tensor map, then each pointer, then the packed scalars if there are any.
    """
    layout, scalar_bytes = shape.layout, SCALAR_BYTES * len(graph.sources("scalar"))
    head = f"{TENSOR_MAP_BYTES}s" * len(shape.tensor_maps) + "Q" * len(layout.operands)
    head += f"{scalar_bytes}s" if scalar_bytes else f"{SCALAR_BYTES}x"
    size = layout.index_bytes
    fields = [layout.count, *map(Divisor, layout.shape), *(s for x in layout.operands for s in x.strides)]
    numbers = [number for field in (*fields, *shape.tiling.values()) for number in _expand(field, 8 * size)]
    tail = b"".join((number % (1 << 8 * size)).to_bytes(size, "little") for number in [*numbers, 0])
    head_bytes = struct.calcsize("<" + head)
    total = round_up(head_bytes + len(tail), 64)  # a tensor map's alignment
    if total > MAX_PARAMETER_BYTES:
        raise FuseError(
            f"Cannot fuse {len(layout.operands)} arrays and {scalar_bytes // SCALAR_BYTES} scalars: a kernel's "
            f"parameters are limited to {MAX_PARAMETER_BYTES} bytes. Split the function."
        )
    return head, tail.ljust(total - head_bytes, b"\0")


def _expand(field: int, bits: int) -> tuple[int, ...]:
    if not isinstance(field, Divisor):
        return (field,)
    # Granlund and Montgomery's method: n // d == (high_half(n × magic) + n) >> shift.
    shift = (field - 1).bit_length()
    return field, (((1 << shift) - field) << bits) // max(field, 1) + 1, shift
