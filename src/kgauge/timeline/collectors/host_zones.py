"""Records the zones of all threads."""

from kgauge.timeline import zones
from kgauge.timeline.collectors.base import Collector
from kgauge.timeline.recorded import Recorded


class ZoneCollector(Collector):
    def __init__(self, log: zones.ZoneLog) -> None:
        zones.log = self._log = log

    def stop(self, recorded: Recorded) -> None:
        log, zones.log = self._log, None
        recorded.zones = log.spans + log.still_open(recorded.end_ns)
        recorded.own_work, recorded.thread_names = list(log.own), log.thread_names
        if log.lost:
            recorded.notes.append(f"{log.lost:,} zones came after the first {zones.MAX_ZONES:,}, and were lost.")
