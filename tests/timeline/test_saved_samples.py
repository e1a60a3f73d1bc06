"""Traces that version 1 saved. Whatever reads those must be able to read today's."""

import json
from pathlib import Path

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

import kgauge as kg

SAMPLES = Path(__file__).with_name("fixtures")


def save_trace(folder):
    with kg.trace() as trace, kg.zone("step"), kg.zone("inner"):
        pass
    for suffix in ("json", "pftrace"):
        trace.save(folder / f"trace_v1.{suffix}")


def test_a_json_trace_keeps_the_fields_of_version_1(tmp_path):
    save_trace(tmp_path)
    old, new = (json.loads((folder / "trace_v1.json").read_text()) for folder in (SAMPLES, tmp_path))
    assert (old["otherData"]["format"], old["otherData"]["version"]) == ("kgauge-trace", 1)
    assert old["otherData"].keys() <= new["otherData"].keys()
    old_step, new_step = (next(e for e in file["traceEvents"] if e["name"] == "step") for file in (old, new))
    assert old_step.keys() <= new_step.keys()


def test_a_perfetto_trace_keeps_the_events_of_version_1(tmp_path):
    save_trace(tmp_path)
    old, new = (Trace.FromString((folder / "trace_v1.pftrace").read_bytes()) for folder in (SAMPLES, tmp_path))
    kinds = [[p.track_event.type for p in file.packet if p.HasField("track_event")] for file in (old, new)]
    assert len(kinds[0]) >= 4
    assert sorted(kinds[0]) == sorted(kinds[1])
