"""Scopes inside Triton kernels. This module is public: `from kgauge.integrations import triton_scopes as scopes`.

    scopes.start(buffer)
    for k in range(0, K, BLOCK_K):
        scopes.begin(buffer, "step")
        ...
        scopes.end(buffer, "step")
    scopes.finish(buffer)

`buffer` is a kernel argument: what `kg.scope_buffer` gave. Where it is None, all of these compile to nothing.
"""

# mypy: disable-error-code="untyped-decorator,no-untyped-def,no-untyped-call"
# Triton reads annotations as its own types, and its cache key covers the text of these functions only. So the PTX is
# written here, not imported. It does what <kgauge/trace/recorder.cuh> does, and keeps its state in named registers too:
# a value carried round the loop would change how Triton pipelines it.

import threading

import triton
import triton.language as tl

from kgauge.errors import SetupError
from kgauge.timeline.scopes.layout import name_words, scope_id

__all__ = ["begin", "end", "finish", "mark", "start"]

if not hasattr(triton, "constexpr_function"):
    raise SetupError(
        f"Scopes in Triton kernels need Triton 3.5 or newer, and this is {triton.__version__}. "
        "Upgrade to torch 2.9 or newer, which brings it."
    )


class _Name:
    """A name in the kernel that this thread compiles. A class, since Triton lets its helpers call no plain function."""

    _kernel = threading.local()

    def __init__(self, text: str | None) -> None:
        if text is None:
            self._kernel.ids = {}
        else:
            self.id = scope_id(self._kernel.__dict__.setdefault("ids", {}), text)
            self.words = name_words(self.id, text)


@triton.constexpr_function
def _start_ptx():
    _Name(None)
    seen = "".join(f"mov.b32 kg_seen{i}, 0; " for i in range(8))
    return f"""
    .reg .b32 kg_count, kg_room, kg_named, kg_seen<8>; .reg .b64 kg_base;
    {{
      .reg .b32 magic, realtime, capacity, slots, stride, mask, warps, block, blocks, slot, warp, x, y;
      .reg .b64 wide, bytes, time, cycles; .reg .pred on;
      ld.global.v4.b32 {{magic, realtime, capacity, slots}}, [$1];
      ld.global.v4.b32 {{stride, mask, warps, x}}, [$1 + 16];
      mov.b32 x, %ctaid.z; mov.b32 blocks, %nctaid.y; mov.b32 y, %ctaid.y; mad.lo.u32 block, x, blocks, y;
      mov.b32 x, %nctaid.x; mov.b32 y, %ctaid.x; mad.lo.u32 block, block, x, y;
      mul.lo.u32 blocks, blocks, x; mov.b32 x, %nctaid.z; mul.lo.u32 blocks, blocks, x;
      mov.b32 x, %tid.x; shr.u32 warp, x, 5; and.b32 x, x, 31;
      setp.eq.u32 on, magic, 0x3173676b; setp.eq.and.u32 on, x, 0, on;
      shr.u32 x, mask, warp; and.b32 x, x, 1; setp.ne.and.u32 on, x, 0, on;
      div.u32 slot, block, stride; mul.lo.u32 x, slot, stride;
      setp.eq.and.u32 on, x, block, on; setp.lt.and.u32 on, slot, slots, on;
      shl.b32 x, 1, warp; sub.u32 x, x, 1; and.b32 x, x, mask; popc.b32 x, x;
      cvt.u64.u32 wide, x; mad.wide.u32 wide, slot, warps, wide; mad.wide.u32 bytes, capacity, 8, 64;
      mad.lo.u64 wide, wide, bytes, $1; add.u64 wide, wide, 64;
      selp.b64 kg_base, wide, 0, on; selp.b32 kg_room, capacity, 0, on;
      mov.b32 kg_count, 0; mov.b32 kg_named, 0; {seen}
      mov.b32 x, %smid; mad.lo.u32 x, warp, 0x10000, x; mov.b32 y, %ntid.x; mad.lo.u32 x, y, 0x80000, x;
      @on st.global.v2.b32 [wide + 32], {{block, blocks}};
      @on st.global.v2.b32 [wide + 40], {{x, capacity}};
      @on red.global.add.u32 [wide + 60], 1;
      mov.u64 time, %globaltimer; mov.u64 cycles, %clock64;
      @on st.global.b64 [wide], time;
      @on st.global.b64 [wide + 8], cycles;
      mov.b32 $0, 0;
    }}"""


@triton.constexpr_function
def _finish_ptx():
    return """{
      .reg .b64 time, cycles; .reg .pred on;
      mov.u64 time, %globaltimer; mov.u64 cycles, %clock64;
      setp.ne.u64 on, kg_base, 0;
      @on st.global.b64 [kg_base + 16], time;
      @on st.global.b64 [kg_base + 24], cycles;
      @on st.global.v2.b32 [kg_base + 48], {kg_count, kg_room};
      @on st.global.u16 [kg_base + 58], kg_named;
      mov.b32 $0, 0;
    }"""


@triton.constexpr_function
def _records_ptx(kind, text, ends, pointer, threads):
    # The buffer's type names the clock, so each clock has its own build, and a record reads only that one.
    # `ends` has a digit for each record: 0 for a start, 1 for an end.
    name = _Name(kind + text)
    size, seen, bit = len(name.words), f"kg_seen{name.id // 32}", 1 << name.id % 32
    stores = "".join(f"@fits st.global.b64 [at + {64 + 8 * i}], {word:#x}; " for i, word in enumerate(name.words))
    write_name = f"""
      and.b32 x, {seen}, {bit}; setp.ne.u32 known, x, 0;
      @known bra.uni NAMED;
      or.b32 {seen}, {seen}, {bit};
      add.u32 x, kg_count, {size}; setp.le.and.u32 fits, x, kg_room, opened;
      @fits sub.u32 kg_room, kg_room, {size}; @fits add.u32 kg_named, kg_named, {size};
      @!fits min.u32 kg_room, kg_room, kg_count;
      mad.wide.u32 at, kg_room, 8, kg_base; {stores}
      NAMED:"""
    write_records = "".join(
        f"""
      setp.lt.and.u32 fits, kg_count, kg_room, opened; mad.wide.u32 at, kg_count, 8, kg_base;
      or.b32 x, high, {int(is_end) << 31 | name.id << 23:#x};
      @fits st.global.v2.b32 [at + 64], {{x, low}};
      add.u32 kg_count, kg_count, 1;"""
        for is_end in ends
    )
    # The extra warps of a warp-specialised kernel never run `start`, so their registers hold anything.
    return f"""{{
      .reg .b32 x, low, high; .reg .b64 at, clock; .reg .pred opened, known, fits;
      mov.b32 x, %tid.x; setp.lt.u32 opened, x, {threads}; {write_name if "0" in ends else ""}
      mov.u64 clock, {"%globaltimer" if pointer.element_ty.is_int_signed() else "%clock64"};
      mov.b64 {{low, high}}, clock; and.b32 high, high, 0x7ff; {write_records}
      mov.b32 $0, 0;
    }}"""


@triton.jit
def start(buffer):
    """Open the kernel. Call it once, before any scope, and outside any loop or branch."""
    if buffer is not None:
        tl.inline_asm_elementwise(_start_ptx(), "=r,l", [buffer], tl.int32, is_pure=False, pack=1)


@triton.jit
def finish(buffer):
    """Close the kernel. Call it at the end, and before each `return`."""
    if buffer is not None:
        tl.inline_asm_elementwise(_finish_ptx(), "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _record(buffer, kind: tl.constexpr, name: tl.constexpr, ends: tl.constexpr):
    if buffer is not None:
        ptx: tl.constexpr = _records_ptx(kind, name, ends, buffer.dtype, tl.extra.cuda.num_threads())
        tl.inline_asm_elementwise(ptx, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def begin(buffer, name: tl.constexpr):
    """Open a scope."""
    _record(buffer, "s", name, "0")


@triton.jit
def end(buffer, name: tl.constexpr):
    """Close the latest open scope of this name."""
    _record(buffer, "s", name, "1")


@triton.jit
def mark(buffer, name: tl.constexpr):
    """An instant."""
    _record(buffer, "m", name, "01")
