"""What the page shows, as plain data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kgauge.counters.analysis.occupancy import SmLimits
from kgauge.counters.analysis.profiles import Profile
from kgauge.counters.analysis.roofs import Roofs
from kgauge.counters.analysis.verdict import Verdict
from kgauge.counters.launches import Work
from kgauge.counters.results import CountReport
from kgauge.explain.scope_map import ScopeMap
from kgauge.measure.measurement import Measurement
from kgauge.stats.verdicts import Judgement


class Amount(NamedTuple):
    value: float
    source: str  # "declared" by the benchmark, or "counted" by the hardware


@dataclass
class EntryFindings:
    name: str = ""
    status: str = "ok"  # or "wrong", "failed", "skipped"
    message: str = ""
    measurement: Measurement | None = None
    judgement: Judgement | None = None  # against the first entry
    work: list[Work] = field(default_factory=list)
    counters: CountReport | None = None
    profile: Profile | None = None
    nbytes: Amount | None = None
    flops: Amount | None = None
    scopes: list[ScopeMap] = field(default_factory=list)
    trace_notes: tuple[str, ...] = ()  # such as scopes that were lost
    verdict: Verdict | None = None
    missing: dict[str, str] = field(default_factory=dict)  # the reason, by the name of the part


@dataclass
class PointFindings:
    benchmark: str
    label: str
    parameters: dict[str, Any]
    entries: list[EntryFindings]


@dataclass
class Findings:
    file: str
    device: str
    platform: str
    points: list[PointFindings] = field(default_factory=list)
    roofs: Roofs | None = None
    sm_limits: SmLimits | None = None
    missing: dict[str, str] = field(default_factory=dict)

    @property
    def all_right(self) -> bool:
        return not any(entry.status in ("failed", "wrong") for point in self.points for entry in point.entries)
