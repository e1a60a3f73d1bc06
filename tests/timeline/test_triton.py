import re
from collections import Counter

import pytest

import kgauge as kg

triton = pytest.importorskip("triton", "3.5")
tl = triton.language

from kgauge.integrations import triton_scopes as scopes  # noqa: E402


@triton.jit
def load_block(x, at, buffer):
    scopes.begin(buffer, 'load "$0" {é}')
    value = tl.load(x + at)
    scopes.end(buffer, 'load "$0" {é}')
    return value


@triton.jit
def row_sums(x, out, steps, buffer):
    scopes.start(buffer)
    row = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    total = tl.zeros((128,), tl.float32)
    for step in range(steps):
        scopes.begin(buffer, "step")
        total += load_block(x, (row * steps + step) * 128 + tl.arange(0, 128), buffer)
        scopes.end(buffer, "step")
    scopes.mark(buffer, "summed")
    tl.store(out + row, tl.sum(total))
    scopes.finish(buffer)


@triton.jit
def bare_row_sums(x, out, steps, buffer):
    row = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    total = tl.zeros((128,), tl.float32)
    for step in range(steps):
        total += tl.load(x + ((row * steps + step) * 128 + tl.arange(0, 128)))
    tl.store(out + row, tl.sum(total))


def instructions(function, buffer_type):
    from triton.backends.compiler import GPUTarget

    signature = {"x": "*fp32", "out": "*fp32", "steps": "i32", "buffer": buffer_type or "constexpr"}
    source = triton.compiler.ASTSource(function, signature, {} if buffer_type else {"buffer": None})
    ptx = triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]
    return re.findall(r"^\s+(?:@\S+ )?([a-z][\w.:]+) .*;", ptx, re.MULTILINE), ptx


def test_none_compiles_the_helpers_out_and_the_buffers_type_picks_the_clock(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert instructions(row_sums, None)[0] == instructions(bare_row_sums, None)[0] != []
    # The entry and the exit read both clocks.
    assert instructions(row_sums, "*u64")[1].count("%globaltimer") == 2
    assert instructions(row_sums, "*i64")[1].count("%clock64") == 2


@pytest.mark.gpu
@pytest.mark.parametrize(("clock", "stride"), [("cycle", 1), ("realtime", 2)])
def test_scopes_in_a_triton_kernel(clock, stride):
    import torch

    x, out = torch.rand(6, 5 * 128, device="cuda"), torch.empty(6, device="cuda")
    with kg.trace(clock=clock, block_stride=stride) as t:
        row_sums[3, 2](x, out, 5, kg.scope_buffer((3, 2), 128), num_warps=4)
    torch.testing.assert_close(out, x.sum(1))
    s, warps = t.scopes(), 24 // stride
    expected = {("step", 0): 5 * warps, ('load "$0" {é}', 1): 5 * warps, ("summed", 0): warps}
    assert Counter(zip(s["name"], s["depth"].tolist(), strict=True)) == expected
    assert (set(s["kernel"]), set(s["block"].tolist())) == ({"row_sums"}, set(range(0, 6, stride)))
    assert 0 < t.summary()["step"].max_us < t.summary()["row_sums"].total_us
    assert len(t.notes) == stride - 1
