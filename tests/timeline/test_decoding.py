"""The decoder, on buffers that are built here from the documented layout, and on ones that a GPU wrote."""

import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kgauge as kg
from kgauge.timeline.analysis.summary import busy_ns_by_sm
from kgauge.timeline.scopes import decoding
from kgauge.timeline.scopes.decoding import decode
from kgauge.timeline.scopes.layout import ScopeOptions, choose_layout

WRAP = 2**43
RECORDED = Path(__file__).parent / "fixtures/buffers.npz"


def buffer(warps, capacity, *, entry=1000, cycles=10**6, ns=10**6):
    """Each warp is a list of (is_end, id, ticks since entry)."""
    data = struct.pack("<4s6I36x", b"kgs1", 0, capacity, len(warps), 1, 1, 1)
    for block, records in enumerate(warps):
        data += struct.pack("<4Q", 5000, entry, 5000 + ns, entry + cycles)
        data += struct.pack("<2IH2B3I2HI", block, len(warps), 0, 0, 1, capacity, len(records), capacity, 0, 0, 1)
        for is_end, scope, ticks in records[:capacity]:
            clock = entry + ticks
            data += struct.pack("<2I", is_end << 31 | scope << 23 | clock >> 32 & 0x7FF, clock & 0xFFFFFFFF)
        data += b"\xff" * 8 * max(capacity - len(records), 0)
    return np.frombuffer(data, np.uint8)


def test_scope_across_the_43_bit_wrap_keeps_its_length():
    decoded = decode(buffer([[(0, 3, 0), (1, 3, 25)]], 2, entry=5 * WRAP - 10))
    assert (decoded.scope.tolist(), decoded.ticks.tolist()) == ([3], [25])


def test_cycles_become_time_at_the_measured_rate():
    decoded = decode(buffer([[(0, 0, 0), (1, 0, 1755)]], 2, cycles=1_755_000, ns=1_000_000))
    assert decoded.duration_ns.tolist() == [pytest.approx(1000)]


def test_a_launch_between_two_timer_steps_takes_the_nominal_rate():
    decoded = decode(buffer([[(0, 0, 0), (1, 0, 100)]], 2, cycles=200, ns=0), nominal_ns_per_cycle=0.5)
    assert decoded.duration_ns.tolist() == [pytest.approx(50, rel=0.05)]


events = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([0, 1, 255]), st.integers(0, 2**33)), max_size=30)


@settings(max_examples=150)
@given(
    st.lists(events, min_size=1, max_size=4), st.integers(1, 32), st.integers(-(2**36), 0), st.sampled_from([7, 999])
)
def test_wrap_around_overflow_and_unbalanced_scopes_against_a_stack(warps, capacity, before_wrap, batch):
    warps = [[(e, s, sum(r[2] for r in w[: i + 1])) for i, (e, s, _) in enumerate(w)] for w in warps]
    expected, unpaired = [], 0
    for warp, records in enumerate(warps):
        stacks, found = {}, []
        for at, (is_end, scope, ticks) in enumerate(records[:capacity]):
            if not is_end:
                stacks.setdefault(scope, []).append((at, ticks))
            elif stacks.get(scope):
                began_at, start = stacks[scope].pop()
                found.append((began_at, at, scope, start, ticks - start))
        for began_at, _, scope, start, length in sorted(found):
            expected.append((warp, scope, sum(a < began_at < b for a, b, *_ in found), start, length))
        unpaired += len(records) - 2 * len(found) if len(records) <= capacity else 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_BATCH_RECORDS", batch)
        d = decode(buffer(warps, capacity, entry=3 * WRAP + before_wrap, cycles=2**40))
    assert list(zip(*(c.tolist() for c in (d.warp, d.scope, d.depth, d.offset, d.ticks)), strict=True)) == expected
    assert (d.lost, d.unpaired) == (sum(max(len(records) - capacity, 0) for records in warps), unpaired)


def test_a_warp_that_never_finished_shows_nothing():
    raw = buffer([[(0, 0, 1), (1, 0, 2)]], 2).copy()
    raw[64 + 16 : 64 + 32] = 0
    decoded = decode(raw)
    assert (len(decoded.ticks), decoded.unfinished) == (0, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: b[:-1], "header describes"),
        (lambda b: b"kgs2" + b[4:], "newer release"),
        (lambda b: b[9:], "no scope"),
    ],
)
def test_a_damaged_or_newer_buffer_is_refused(change, message):
    with pytest.raises(kg.StoredDataError, match=message):
        decode(np.frombuffer(change(buffer([[]], 2).tobytes()), np.uint8))


@given(st.integers(0, 2**31), st.integers(1, 32), st.sampled_from([1 << 20, 2 << 30]))
def test_a_chosen_layout_is_bounded_and_spans_the_grid(blocks, warps, max_bytes):
    layout = choose_layout(blocks, warps, ScopeOptions(max_bytes=max_bytes))
    assert layout.nbytes <= min(max_bytes, 128 << 20)
    assert layout.block_slots * layout.block_stride >= blocks


@pytest.mark.parametrize("blocks", [132, 1001, 14_336, 50_000, 10**7])
def test_a_chosen_layouts_segments_are_whole_sectors(blocks):
    assert choose_layout(blocks, 4, ScopeOptions()).segment_bytes % 32 == 0


def test_an_sm_is_busy_while_it_has_any_warp():
    sm, entry, leave = np.array([[5, 0, 10], [5, 5, 20], [5, 6, 7], [5, 30, 35], [9, 2, 4]]).T
    assert busy_ns_by_sm(sm, entry + 10**15, leave + 10**15).tolist() == [25, 2]


@pytest.mark.parametrize("clock", ["cycle", "realtime"])
def test_a_gpus_buffer_reads_what_the_kernel_measured(clock):
    recorded = np.load(RECORDED)
    d = decode(recorded[clock])
    names = np.array([d.name(scope) for scope in d.scope.tolist()])
    assert Counter(names.tolist()) == {"all": 6, "spinning": 24, "done": 6}
    assert [d.name(role - 1) for role in d.warps["role"].tolist()] == ["producer", "consumer"] * 3
    np.testing.assert_allclose(d.duration_ns[names == "spinning"], recorded[f"{clock}_measured_ns"], rtol=0.01)
    assert (d.ns_per_tick < 0.8).all() == (clock == "cycle")


def test_a_gpus_overflowed_buffer_shows_no_false_slice():
    recorded = np.load(RECORDED)
    d = decode(recorded["overflow"])
    # Names take 5 of the 11 slots. The rest hold the start of "all", two spins, and the start of a third.
    assert ({d.name(scope) for scope in d.scope.tolist()}, d.lost) == ({"spinning"}, 6 * (12 - 6))
    np.testing.assert_allclose(d.duration_ns, recorded["overflow_measured_ns"].reshape(6, 4)[:, :2].ravel(), rtol=0.01)
