"""Runs a benchmark file for the page. Each part is tried on its own, so that one failure leaves the rest."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kgauge.counters.analysis import traffic
from kgauge.counters.analysis.occupancy import limits_of
from kgauge.counters.analysis.roofs import measure_roofs
from kgauge.counters.analysis.verdict import Evidence, judge
from kgauge.counters.count import count
from kgauge.counters.metrics.catalog import gpu_with_counters
from kgauge.counters.profile import profile
from kgauge.counters.replay import Replay
from kgauge.errors import KgaugeError, describe_error
from kgauge.explain.findings import Amount, EntryFindings, Findings, PointFindings
from kgauge.explain.scope_map import scope_maps
from kgauge.measure.options import Options
from kgauge.runtime.cuda.platform import CudaPlatform
from kgauge.runtime.platform import Platform
from kgauge.suite.benchmark_file import BenchmarkPoint
from kgauge.suite.case import Case
from kgauge.suite.rows import each_entry
from kgauge.timeline.trace import trace

_NO_GPU = "This ran on the sim platform, which has no GPU. Its times are the host's."


def gather(file: str, points: Iterable[BenchmarkPoint], platform: Platform) -> Findings:
    findings = Findings(file, platform.description, platform.name)
    findings.points = [_point(point, platform) for point in points]
    if not isinstance(platform, CudaPlatform):
        findings.missing["Kernels, counters, rooflines and verdicts"] = _NO_GPU
        return findings
    findings.sm_limits = limits_of(platform)
    # Last, since by now the benchmarks have imported their library and freed their arrays.
    with _part("Rooflines", findings.missing):
        findings.roofs = measure_roofs(platform)
        if findings.roofs.tensor_flops is None:
            findings.missing["The tensor-core roof"] = "It is measured with torch's or CuPy's matmul. Import either."
    for entry in (entry for point in findings.points for entry in point.entries):
        if entry.measurement and entry.measurement.device != platform.description:
            entry.nbytes = entry.flops = None
            entry.missing["Roofline and verdict"] = (
                f"It ran on the {entry.measurement.device}, and the roofs are those of the {platform.description}. "
                "Choose its GPU with CUDA_VISIBLE_DEVICES."
            )
        elif entry.measurement and "Kernels" not in entry.missing:
            nbytes, flops = (amount.value if amount else None for amount in (entry.nbytes, entry.flops))
            timing = entry.measurement.median_us, platform.info.sm_count, entry.measurement.host_us
            evidence = Evidence(entry.work, *timing, entry.counters or (), nbytes, flops, findings.roofs)
            entry.verdict = judge(evidence._replace(profiled=entry.profile or ()))
    return findings


@contextlib.contextmanager
def _part(name: str, missing: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        missing[name] = str(error) if isinstance(error, KgaugeError) else describe_error(error)


def _point(point: BenchmarkPoint, platform: Platform) -> PointFindings:
    entries = []
    for row, found in each_entry(point, functools.partial(_entry, platform=platform), timing=Options()):
        entry = dataclasses.replace(
            found or EntryFindings(), name=row.entry or "set-up", status=row.status, message=row.message
        )
        if row.runs:
            entry.measurement, entry.judgement = row.runs[0]
        entries.append(entry)
    return PointFindings(point.benchmark, point.label, point.parameters, entries)


def _entry(fn: Callable[..., Any], case: Case, platform: Platform) -> EntryFindings:
    entry = EntryFindings()
    entry.nbytes, entry.flops = (Amount(n, "declared") if n else None for n in (case.nbytes, case.flops))
    if not platform.simulated:
        with _part("Kernels", entry.missing):
            entry.work = Replay(platform, fn, case.args, case.kwargs, setup=case.setup).survey()
        with _part("Counters", entry.missing):
            _add_counters(entry, fn, case, platform)
    with _part("Lines and findings", entry.missing):
        entry.profile = profile(fn, case.args, kwargs=case.kwargs, setup=case.setup)
    with _part("Scopes", entry.missing):
        _add_scopes(entry, fn, case)
    return entry


def _add_counters(entry: EntryFindings, fn: Callable[..., Any], case: Case, platform: Platform) -> None:
    options: dict[str, Any] = {"kwargs": case.kwargs, "setup": case.setup}
    catalog = gpu_with_counters(platform)[1]
    byte_metrics = traffic.BYTE_METRICS * all(map(catalog.has, traffic.BYTE_METRICS))
    entry.counters = count(fn, case.args, metrics=catalog.overview + byte_metrics, **options)
    if not entry.counters:
        return
    if not byte_metrics:
        entry.missing["Counted bytes"] = f"The {catalog.chip} has no DRAM counters. Give kg.Case nbytes=."
    elif entry.nbytes is None:
        entry.nbytes = Amount(traffic.counted_bytes(entry.counters), "counted")
    if entry.flops is None and (metrics := traffic.flop_metrics(catalog)):
        with _part("Counted operations", entry.missing):
            entry.flops = Amount(traffic.counted_flops(count(fn, case.args, metrics=metrics, **options)), "counted")
    elif entry.flops is None:
        entry.missing["Counted operations"] = f"The {catalog.chip} does not count tensor work. Give kg.Case flops=."


def _add_scopes(entry: EntryFindings, fn: Callable[..., Any], case: Case) -> None:
    if case.setup is not None:
        case.setup()
    with trace() as recorded:
        fn(*case.args, **case.kwargs)
    entry.scopes, entry.trace_notes = scope_maps(recorded.scopes()), recorded.notes
