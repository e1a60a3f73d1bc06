"""Both file formats, read back as their viewers read them."""

import json
import tracemalloc
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kgauge as kg
from kgauge.cupti.activity_rows import CALL, KERNEL, ROW, Activity
from kgauge.cupti.kernel_names import bare_name
from kgauge.measure.timers.clock_sync import ClockMap
from kgauge.timeline.analysis.summary import Summary
from kgauge.timeline.collectors import gpu_activity
from kgauge.timeline.files import chrome
from kgauge.timeline.files.tracks import Slice, Track, lanes
from kgauge.timeline.recorded import Plot, Recorded, Spans, kernel_around
from kgauge.timeline.zones import Span

AWKWARD = '[bold]"x"\\ \n\x1b[2J é \udc80'
KERNEL_WITH_SCOPES = kg.Kernel(
    """#include <kgauge/scope.cuh>
    __global__ void k() {
      KG_TRACE_KERNEL();
      KG_SCOPE("outer");
      for (int i = 0; i < 10; ++i) { KG_SCOPE("inner"); }
      KG_MARK("done");
    }""",
    "k",
)


def read_perfetto(data):
    """(track, name, start, end, depth) for each slice; the arrows as (from, to); and the plots."""
    messages = pytest.importorskip("perfetto.protos.perfetto.trace.perfetto_trace_pb2")
    packets = messages.Trace.FromString(data).packet
    tracks = {p.track_descriptor.uuid: p.track_descriptor.name for p in packets if p.HasField("track_descriptor")}
    stacks, slices, starts, arrows, plots = defaultdict(list), [], {}, [], defaultdict(list)
    for packet in sorted((p for p in packets if p.HasField("track_event")), key=lambda p: p.timestamp):
        event, stack = packet.track_event, stacks[packet.track_event.track_uuid]
        starts |= dict.fromkeys(event.flow_ids, event.name)
        arrows += [(starts[flow], event.name) for flow in event.terminating_flow_ids]
        if event.type == event.TYPE_COUNTER:
            plots[tracks[event.track_uuid]].append((packet.timestamp, event.double_counter_value))
        if event.type in (event.TYPE_SLICE_BEGIN, event.TYPE_INSTANT):
            stack.append((event.name, packet.timestamp))
        if event.type in (event.TYPE_SLICE_END, event.TYPE_INSTANT):
            slices.append((tracks[event.track_uuid], *stack.pop(), packet.timestamp, len(stack)))
    assert not any(stacks.values())
    return slices, arrows, dict(plots)


def read_chrome(data):
    """The same, under the rules of Tracy's importer."""
    assert b"null" not in data
    events = json.loads(data)["traceEvents"]
    assert all(type(event["tid"]) is type(event["pid"]) is int for event in events)
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    stacks, slices, named, plots = defaultdict(list), [], {}, defaultdict(list)
    for event in events:
        start, stack = int(event["ts"] * 1000), stacks[event["tid"]]
        if event["ph"] in "Xi":
            end = start + int(event.get("dur", 0) * 1000)
            stack[:] = [parent for parent in stack if parent > start]
            assert not stack or end <= stack[-1]
            slices.append((tracks[event["tid"]], event["name"], start, end, len(stack)))
            stack.append(end)
        elif event["ph"] in "sf":
            named[event["ph"], event["id"]] = slices[-1][1]
        elif event["ph"] == "C":
            ((name, value),) = event["args"].items()
            plots[name].append((start, value))
    return slices, [(named["s", flow], name) for (kind, flow), name in named.items() if kind == "f"], dict(plots)


@pytest.fixture(params=[".pftrace", ".json"])
def export(request, tmp_path):
    def save_and_read(t, **options):
        t.save(path := tmp_path / f"run{request.param}", **options)
        return (read_chrome if request.param == ".json" else read_perfetto)(path.read_bytes())

    return save_and_read


def activity(labels, *rows):
    table = np.zeros(len(rows), ROW)
    for column, values in zip(
        ("kind", "label", "start_ns", "end_ns", "correlation", "graph"), zip(*rows, strict=True), strict=True
    ):
        table[column] = values
    return Activity(table, labels)


def test_every_scope_is_in_the_file_at_its_time(export):
    with kg.trace() as t, kg.zone(AWKWARD):
        KERNEL_WITH_SCOPES.launch(3, 64)
    slices, arrows, _ = export(t)
    s = t.scopes()
    times = (np.rint(s[column]).astype(int).tolist() for column in ("start_ns", "end_ns"))
    expected = sorted(zip(s["name"], *times, (s["depth"] + 1).tolist(), strict=True))
    assert sorted(row[1:] for row in slices if row[0].startswith("SM 0") and row[4]) == expected != []
    assert arrows == [("launch", "k")]
    assert AWKWARD.replace("\udc80", "\\udc80") in [row[1] for row in slices]
    assert '[bold]"x"\\  \\x1b[2J é' in str(t.summary()) and "not a GPU time" in str(t.summary())


def test_many_scopes_are_sampled_by_whole_blocks_and_the_file_says_so(export, caplog):
    with kg.trace() as t:
        KERNEL_WITH_SCOPES.launch(40, 64)
    names = Counter(row[1] for row in export(t, max_scopes=270)[0])
    assert (names["inner"], names["outer"], t.summary()["inner"].count) == (200, 20, 800)
    assert any("sample of 240 of the 960 scopes" in name for name in names) and "sample" in caplog.text
    assert Counter(row[1] for row in export(t, max_scopes=None)[0])["inner"] == 800


def test_a_graph_launch_overlapping_kernels_and_plots(export):
    found = activity(
        ("cudaGraphLaunch", "a", "b"),
        (CALL, 0, 1010, 1020, 7, 0),
        (KERNEL, 1, 1030, 1060, 7, 2),
        (KERNEL, 2, 1050, 1090, 7, 2),
    )
    plot = Plot("DRAM (%)", [(1030, 87.5), (1060, 0.0)])
    slices, arrows, plots = export(
        kg.Trace._holding(Recorded(1000, 2000, "H100", activity={"cuda": found}, plots=[plot]))
    )
    expected = {
        ("GPU 0 stream 0", "a", 30, 60, 0),
        ("GPU 0 stream 0 (2)", "b", 50, 90, 0),
        ("GPU 0 graph launches", "Graph 2", 30, 90, 0),
    }
    assert expected <= set(slices)
    assert arrows == [("cudaGraphLaunch", "a"), ("cudaGraphLaunch", "b")]
    assert plots == {"DRAM (%)": [(30, 87.5), (60, 0.0)]}


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 10))))
def test_lanes_keep_every_slice_and_never_cross_two(spans):
    ordered = sorted(spans, key=lambda span: (span[0], -span[1]))
    placed = list(lanes(Track("t", (Slice(start, start + length, "s", "zone") for start, length in ordered))))
    assert [(s.start_ns, s.end_ns - s.start_ns) for _, s in placed] == ordered
    assert not any(i == j and a.start_ns < b.start_ns < a.end_ns < b.end_ns for i, a in placed for j, b in placed)


@pytest.mark.parametrize("suffix", [".json", ".pftrace"])
def test_saving_is_a_stream(tmp_path, suffix):
    def peak_bytes(count):
        zones = Spans.of(Span("zone", 1, 10 * n, 10 * n + 5) for n in range(count))
        tracemalloc.start()
        kg.Trace._holding(Recorded(0, 10 * count, "H100", zones)).save(tmp_path / f"run{suffix}")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    peak_bytes(1)
    assert (peak_bytes(30_000) - peak_bytes(10_000)) / 20_000 < 100


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(file, drawing, recording):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    (path := tmp_path / "run.json").write_text("old")
    monkeypatch.setattr(chrome, "write", fail)
    with pytest.raises(kg.InputError, match="No space"):
        kg.Trace._holding(Recorded(0, 1, "H100")).save(path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("run.json", "old")]


@given(st.integers(0, 10**14))
def test_microseconds_truncate_back_to_the_same_nanosecond(ns):
    assert int(json.loads(json.dumps(chrome.microseconds(ns))) * 1000) == ns


@pytest.mark.parametrize("ticks_per_ns", [1, 2.118])
def test_cuptis_clock_is_fitted_from_the_stamps_whatever_its_epoch_and_unit(ticks_per_ns):
    stamps_ns = np.array([*range(0, 50_000, 10_000), *range(10**10, 10**10 + 50_000, 10_000)])
    spans = [(0, at - 500, at + 500) for at in stamps_ns.tolist()]
    spans.insert(5, (1, 5 * 10**9, 5 * 10**9 + 100_000))
    rows = [(KERNEL, label, *(777_777 + round(t * ticks_per_ns) for t in times), 0, 0) for label, *times in spans]
    found = activity((gpu_activity.STAMP_KERNEL, "work"), *rows)
    correction = gpu_activity.clock_correction(found, 0, stamps_ns, ClockMap(0, 10**12, 6.0, 0))
    placed = gpu_activity.on_host_clock(found, 0, correction)
    start_ns = 10**12 + 5 * 10**9 + 30_000
    assert (placed["start_ns"][5], placed["end_ns"][5]) == pytest.approx((start_ns, start_ns + 100_000), abs=3)


def test_kgauges_own_calls_and_their_work_are_hidden():
    rows = (CALL, 0, 10, 11, 1, 0), (CALL, 0, 20, 25, 2, 0), (CALL, 0, 21, 24, 2, 0), (KERNEL, 0, 30, 31, 1, 0)
    kept = gpu_activity.programs_part(
        activity(("x",), *rows, (KERNEL, 0, 40, 41, 2, 0)), [Span("own", 0, 9, 12)], 0, 99
    )
    assert kept["start_ns"].tolist() == [20, 40]


def test_summary_statistics_and_names_that_clash():
    zones = [Span("add", 1, 0, ns) for ns in (1000, 2000, 3000, 4000, 10_000)]
    found = activity(
        ("add", "void ns::f<(int)1>(float*, void (*)(int))"), (KERNEL, 0, 0, 500, 1, 0), (KERNEL, 1, 0, 700, 2, 0)
    )
    summary = Summary(Recorded(0, 1, "H100", Spans.of(zones), activity={"cuda": found}))
    zone = summary["add"]
    assert (zone.kind, zone.count, zone.total_us, zone.median_us, zone.spread_us) == ("zone", 5, 20, 3, 2)
    assert (summary["add (kernel)"].total_us, summary["ns::f<(int)1>"].total_us) == (0.5, 0.7)
    assert "ns::f&lt;(int)1&gt;" in summary._repr_html_()
    assert "missing" not in summary and bare_name("(anonymous namespace)::k(int)") == "k"


def test_a_buffer_without_a_name_takes_that_of_the_kernel_around_its_warps():
    rows = (KERNEL, 0, 0, 90_000, 1, 0), (KERNEL, 1, 10_000, 30_000, 2, 0), (KERNEL, 2, 11_000, 29_000, 3, 0)
    found = activity(("long", "void mine(int)", "other_grid"), *rows)
    found.rows["grid"] = [(2, 3, 1), (2, 3, 1), (7, 1, 1)]
    assert kernel_around(found, 0, 6, 11_000, 29_000) == "mine"
    assert kernel_around(found, 0, 6, 200_000, 210_000) == "kernel"
