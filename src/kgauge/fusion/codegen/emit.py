"""Writes a kernel's CUDA text, and lays out the parameters that go with it."""

import functools
import itertools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kgauge.errors import FuseError
from kgauge.fusion.codegen.compute import OWN_LINES, lookup, pointwise_function
from kgauge.fusion.codegen.lowering import InputForms, c_type
from kgauge.fusion.codegen.stages import Stages
from kgauge.fusion.ir.graph import Graph
from kgauge.fusion.ir.reductions import Level
from kgauge.fusion.schedule.base import Divisor, KernelShape, round_up
from kgauge.runtime.compile.diagnostics import SOURCE_NAME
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
    operands: tuple[tuple[int, str, str, int, str], ...]  # itemsize, access, source, a mask of its indexes, outside
    staged: tuple[int, ...]
    map_count: int
    levels: tuple[Level, ...]
    streamed: tuple[int, ...]


Part = tuple[Graph, KernelShape]


def emit_program(parts: Sequence[Part], options: CodeOptions, pdl: bool, items: int = 0) -> Program:
    """Several parts run side by side, each in blocks of its own. With `items`, one part runs on that many arrays."""
    return _program(tuple((graph, _variant(shape)) for graph, shape in parts), options, pdl, items)


def _variant(shape: KernelShape) -> _Variant:
    layout = shape.layout
    counts = {"INPUTS": layout.inputs, "OUTPUTS": layout.outputs, "INDEXES": layout.indexes, "RANK": layout.shape}
    constants = {name: len(group) for name, group in counts.items()} | {"VECTOR": shape.vector_width, **shape.constants}
    return _Variant(
        shape.schedule,
        shape.kernel_file,
        layout.index_bytes,
        tuple(constants.items()),
        tuple((name, isinstance(value, Divisor)) for name, value in shape.tiling.items()),
        tuple(
            (
                x.dtype.itemsize,
                layout.access(k).name,
                x.source.upper(),
                sum(1 << j for j, _ in x.gathers),
                x.outside.name,
            )
            for k, x in enumerate(layout.addressed)
        ),
        shape.staged,
        len(shape.tensor_maps),
        shape.levels,
        shape.streamed,
    )


@functools.lru_cache(maxsize=256)
def _program(parts: tuple[tuple[Graph, _Variant], ...], options: CodeOptions, pdl: bool, items: int) -> Program:
    first = parts[0][1]
    name = f"{options.name}_{'foreach' if items else first.schedule}"
    lines = [*["#define KG_FUSE_SCOPES"] * options.scopes, "#include <kgauge/pointwise/prelude.cuh>", ""]
    lines += f"#define KG_MAPS {first.map_count}", f"#define KG_PDL {pdl:d}"
    if items:
        lines += (
            f"#define FOREACH {name}",
            f"constexpr int ITEMS = {items};",
            *_part(*parts[0], options),
            _kernel_text("foreach.cu"),
        )
    elif len(parts) == 1:
        lines += f"#define KERNEL {name}", *_part(*parts[0], options)
    else:
        for k, part in enumerate(parts):
            lines += f"namespace part{k} {{", *_part(*part, options), "}", ""
        members = "".join(f"part{k}::Params p{k}; " for k in range(len(parts)))
        lines += [
            f"struct Parts {{ {members}unsigned starts[{len(parts)}]; }};",
            f'extern "C" __global__ void __launch_bounds__(part0::THREADS) {name}(const __grid_constant__ Parts a) {{',
            *(
                f"  if (blockIdx.x >= a.starts[{k}]) return part{k}::run(a.p{k}, blockIdx.x - a.starts[{k}]);"
                for k in reversed(range(len(parts)))
            ),
            "}",
        ]
    numbered = enumerate("\n".join(lines).split("\n"), 2)
    source = "\n".join(f'#line {after} "{SOURCE_NAME}"' if line == OWN_LINES else line for after, line in numbered)
    # Eager rounds a product before it adds, so the compiler must not contract the two. --minimal only saves time.
    return Program(source, name, options=("--fmad=false", "--minimal"), describe=False)


def _part(graph: Graph, variant: _Variant, options: CodeOptions) -> list[str]:
    scalars = [f"alignas(8) {c_type(dtype)} s{index};" for index, dtype in enumerate(graph.sources("scalar"))]
    tiling = [f"{'Divisor' if divides else 'Index'} {field};" for field, divides in variant.tiling]
    itemsizes, accesses, sources, masks, outsides = zip(*variant.operands, strict=True)
    forms = InputForms(
        [k for k, access in enumerate(accesses) if access == "UNIFORM"],
        [k for k, source in enumerate(sources) if source == "COUNTING"],
    )
    staged_sizes = [size * (k in variant.staged) for k, size in enumerate(itemsizes)]
    return [
        f"typedef {'int' if variant.index_bytes == 4 else 'long long'} Index;",
        "typedef DivisorOf<Index> Divisor;",
        f"constexpr int {', '.join(f'{constant} = {value}' for constant, value in variant.constants)};",
        f"struct Scalars {{ {' '.join(scalars) or 'u64 unused;'} }};",
        f"struct Tiling {{ {' '.join(tiling) or 'Index unused;'} }};",
        lookup("int", "itemsize", itemsizes),
        lookup("Access", "access_of", accesses),
        lookup("Source", "source_of", sources),
        lookup("u64", "indexes_of", masks),
        lookup("Outside", "outside_of", outsides),
        "// Each operand's place among those staged in shared memory, and the bytes per element staged before it.",
        lookup("int", "slot", [variant.staged.index(k) if k in variant.staged else -1 for k in range(len(itemsizes))]),
        lookup("int", "bytes_before", [0, *itertools.accumulate(staged_sizes)]),
        "",
        *(
            Stages(graph, forms, variant.levels, dict(variant.constants), options.eager_rounding).text(variant.streamed)
            if variant.levels
            else pointwise_function(graph, forms, options.eager_rounding)
        ),
        "",
        "#include <kgauge/pointwise/access.cuh>",
        "",
        _kernel_text(variant.kernel_file),
    ]


@functools.cache
def _kernel_text(file: str) -> str:
    return (Path(__file__).parent / "templates" / file).read_text()


def parameter_layout(graph: Graph, shape: KernelShape) -> tuple[str, bytes]:
    """`Params` in access.cuh: a struct format for what changes between calls, and the bytes that follow it.

    The format takes each tensor map, then each pointer, then the packed scalars if there are any.
    """
    layout, scalar_bytes = shape.layout, SCALAR_BYTES * len(graph.sources("scalar"))
    head = f"{TENSOR_MAP_BYTES}s" * len(shape.tensor_maps) + "Q" * len(layout.addressed)
    head += f"{scalar_bytes}s" if scalar_bytes else f"{SCALAR_BYTES}x"
    size = layout.index_bytes
    gathers = [
        n
        for j, index in enumerate(layout.indexes)
        for n in (index.limit, *(dict(x.gathers).get(j, 0) for x in layout.inputs))
    ]
    fields = [layout.count, *map(Divisor, layout.shape), *(s for x in layout.addressed for s in x.strides)]
    fields += *(gathers or [0]), *(shape.tiling.values() or [0])
    numbers = [number for field in fields for number in _expand(field, 8 * size)]
    tail = b"".join((number % (1 << 8 * size)).to_bytes(size, "little") for number in numbers)
    head_bytes = struct.calcsize("<" + head)
    total = round_up(head_bytes + len(tail), 64 if shape.tensor_maps else 8)
    if total > MAX_PARAMETER_BYTES or len(layout.indexes) > 64:
        raise FuseError(
            f"Cannot fuse {len(layout.addressed)} arrays and {scalar_bytes // SCALAR_BYTES} scalars: a kernel's "
            f"parameters are limited to {MAX_PARAMETER_BYTES} bytes. Split the function."
        )
    return head, tail.ljust(total - head_bytes, b"\0")


def parameter_bytes(graph: Graph, shape: KernelShape) -> int:
    head, tail = parameter_layout(graph, shape)
    return struct.calcsize("<" + head) + len(tail)


def _expand(field: int, bits: int) -> tuple[int, ...]:
    if not isinstance(field, Divisor):
        return (field,)
    # Granlund and Montgomery's method: n // d == (high_half(n × magic) + n) >> shift.
    shift = (field - 1).bit_length()
    return field, (((1 << shift) - field) << bits) // max(field, 1) + 1, shift
