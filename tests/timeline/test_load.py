"""Traces read back: today's, those of format version 1, and torch.profiler's."""

import gzip
import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import kgauge as kg
from kgauge.explain.report.findings import findings
from kgauge.timeline import load
from kgauge.timeline.files import tracks

FIXTURES = Path(__file__).with_name("fixtures")
SCOPED = kg.Kernel('#include <kgauge/scope.cuh>\n__global__ void k() { KG_TRACE_KERNEL(); KG_SCOPE("s"); }', "k")
each_format = pytest.mark.parametrize("suffix", [".pftrace", ".json"])


def recording():
    model = torch.nn.Linear(4, 4)
    with kg.trace(ops=True) as t, kg.zone("é \udc80 <b>"), torch.profiler.record_function("range"):
        model(torch.ones(2, 4)).sum().backward()
        SCOPED.launch(20, 64)
    return t


def said(t):
    tables = [dict(t.by(key)) for key in ("op", "module", "line", "zone", "kernel")]
    columns = {name: column.tolist() for name, column in t.activity().items()}
    return dict(t.summary()), t.summary().kernels, t.gaps(), tables, columns, t.lost_records


@each_format
def test_a_loaded_trace_says_what_the_live_one_does(tmp_path, suffix):
    live, path = recording(), tmp_path / f"run{suffix}"
    live.save(path)
    loaded = kg.load_trace(path)
    assert said(loaded) == said(live) == said(pickle.loads(pickle.dumps(live)))
    assert str(loaded.summary()) == str(live.summary())
    np.testing.assert_equal(loaded.scopes(), live.scopes())
    loaded.save(path, max_scopes=20)
    sampled = kg.load_trace(str(path))
    assert said(sampled) == said(live) and len(sampled.scopes()["name"]) == 10 and "sample" in sampled.notes[0]


@each_format
def test_an_empty_trace(tmp_path, suffix):
    with kg.trace(ops=True, output=tmp_path / f"run{suffix}") as t:
        pass
    assert said(kg.load_trace(tmp_path / f"run{suffix}")) == said(t)
    assert (t.gaps(), t.summary().busy_share, t.fusions()) == ([], 0, [])


@pytest.mark.parametrize(
    "change",
    [
        gzip.compress,
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.decode().encode("utf-16"),
        lambda data: json.dumps(json.loads(data), indent=2, sort_keys=True).replace("\n", "\r\n").encode(),
    ],
)
def test_json_that_another_program_has_saved_again(tmp_path, change):
    original = FIXTURES / "h100_sampled.json"
    (tmp_path / "copy").write_bytes(change(original.read_bytes()))
    assert said(kg.load_trace(tmp_path / "copy")) == said(kg.load_trace(original))


@each_format
def test_version_1_gives_the_summary_that_its_release_gave(suffix):
    t, then = (
        kg.load_trace(FIXTURES / f"scopes_v1{suffix}"),
        json.loads((FIXTURES / "scopes_v1_summary.json").read_text()),
    )
    rows = {name: [row.kind, row.count, pytest.approx(row.total_us, abs=0.03)] for name, row in t.summary().items()}
    assert rows == then["rows"]
    inside = t.summary().kernels["k"]
    assert (inside.launches, inside.shares["worker"]) == (2, pytest.approx(then["shares"], abs=0.02))
    assert sorted(t.scopes()["depth"].tolist()) == then["depths"]


@each_format
def test_version_1_with_only_zones(suffix):
    rows = kg.load_trace(FIXTURES / f"trace_v1{suffix}").summary()
    assert {name: row.total_us for name, row in rows.items()} == pytest.approx({"step": 14.087, "inner": 1.774})


@each_format
def test_version_1_from_an_h100_with_counters(suffix, tmp_path):
    kg.load_trace(FIXTURES / f"h100_v1{suffix}").save(tmp_path / "again.pftrace")
    t, events = (
        kg.load_trace(tmp_path / "again.pftrace"),
        json.loads((FIXTURES / "h100_v1.json").read_text())["traceEvents"],
    )
    on_gpu_us = sum(event["dur"] for event in events if event.get("cat") in ("kernel", "memset"))
    assert t.summary()["step"].gpu_us == t.summary().busy_us == pytest.approx(on_gpu_us)
    assert (t.summary().ran_on, len(t.notes), t.gaps()[0].cause) == ("NVIDIA H100 80GB HBM3", 3, "tracing")
    assert [(r.name[:5], r.kind) for r in t.counters()] == [("kg_ga", "kernel"), ("nvjet", "kernel")] * 3
    assert t.counters()[0].values["dram__bytes_read.sum"] > 1e6


def test_torch_profilers_trace_of_a_gpu():
    path = FIXTURES / "h100_torch_profiler.json.gz"
    t, events = kg.load_trace(path), json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    ops = {e["args"]["External id"]: e["name"] for e in events if e.get("cat") == "cpu_op"}
    theirs = {}
    for event in (e for e in events if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")):
        name = ops[event["args"]["External id"]]
        theirs[name] = theirs.get(name, 0) + event["dur"]
    assert {name: row.total_us for name, row in t.by("op").items()} == pytest.approx(theirs)
    found = t.activity()
    backward = found["op"] == "aten::threshold_backward"
    assert set(found["module"][backward]) == {"Sequential_0.ReLU_0"}
    assert found["shapes"][backward][0].startswith("float32[8192, 2048]") and findings(t)[0].code == "wait"
    with pytest.raises(kg.TraceError, match="kgauge's own"):
        t.fusions()


@pytest.mark.parametrize("with_stack", [True, False])
def test_torch_profilers_trace_of_a_cpu_is_labelled_so(tmp_path, with_stack):
    model = torch.nn.Linear(4, 4)
    with torch.profiler.profile(with_stack=with_stack) as profile, torch.profiler.record_function("step"):
        model(torch.ones(2, 4)).sum().backward()
    profile.export_chrome_trace(str(tmp_path / "run.json"))
    t = kg.load_trace(tmp_path / "run.json")
    assert (t.by("op")["aten::addmm"].count, t.by("zone")["step"].share) == (1, 1) and "not a GPU" in str(t.summary())
    assert t.by("op")["aten::mm"].file.endswith("test_load.py") == with_stack


@pytest.mark.parametrize(
    "name", ["h100_item.pftrace", "h100_sampled.json", "h100_v1.json", "h100_v1.pftrace", "scopes_v1.pftrace"]
)
def test_damage_is_a_clear_error_or_harmless(tmp_path, name):
    whole, rng, path = (FIXTURES / name).read_bytes(), random.Random(0), tmp_path / "damaged"
    path.write_bytes(whole[:-3])
    with pytest.raises(kg.StoredDataError, match="damaged"):
        kg.load_trace(path)
    refused = 0
    for _ in range(40):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(data)
        try:
            kg.load_trace(path).summary()
        except kg.StoredDataError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"text",
        b"{}",
        b"[]",
        b'{"traceEvents": []}',
        b'{"traceEvents": [3]}',
        b"\x1f\x8bcut",
        b'{"a":' + b"[" * 10**6,
    ],
)
def test_what_is_no_trace(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(kg.StoredDataError, match="no trace"):
        kg.load_trace(tmp_path / "file")


def test_missing_huge_and_newer_files(tmp_path, monkeypatch):
    for wrong in (tmp_path / "missing.json", tmp_path, None):
        with pytest.raises(kg.InputError):
            kg.load_trace(wrong)
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(load.MAX_FILE_BYTES + 1)
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(b" " * (3 << 20)))
    monkeypatch.setattr(load, "MAX_EVENT_BYTES", 2 << 20)
    for name in ("huge.json", "bomb.gz"):
        with pytest.raises(kg.StoredDataError, match="larger than"):
            kg.load_trace(tmp_path / name)
    monkeypatch.setattr(tracks, "FORMAT_VERSION", 3)
    for name in ("new.json", "new.pftrace"):
        recording().save(tmp_path / name)
        with pytest.raises(kg.StoredDataError, match=r"version 3.*Upgrade"):
            kg.load_trace(tmp_path / name)
