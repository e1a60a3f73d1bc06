"""Records the zones of all threads."""

import contextlib
import os
import threading
from pathlib import Path

import numpy as np

from kgauge.timeline import zones
from kgauge.timeline.collectors.base import Collector
from kgauge.timeline.recorded import AUTOGRAD_THREAD, SPAN, Recorded, Spans


class ZoneCollector(Collector):
    def __init__(self, log: zones.ZoneLog) -> None:
        zones.log = self._log = log

    def stop(self, recorded: Recorded) -> None:
        log, zones.log = self._log, None
        rows = np.frombuffer(log.words[:], SPAN)  # a copy, since a zone that is just ending would resize it
        names = {number: name for name, number in log.names.copy().items()}
        ended = Spans(rows, tuple(names.get(number, "") for number in range(max(names, default=-1) + 1)))
        recorded.zones = ended.joined(Spans.of(log.still_open(recorded.end_ns))).since(recorded.start_ns)
        recorded.own_work, recorded.thread_names = list(log.own), log.thread_names | _running_threads()
        if log.lost:
            recorded.notes.append(f"{log.lost:,} zones came after the first {zones.MAX_ZONES:,}, and were lost.")


def _running_threads() -> dict[int, str]:
    """Python's threads, and those in which torch runs backward passes."""
    names = {thread.native_id: thread.name for thread in threading.enumerate() if thread.native_id}
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # it has just ended
            if (name := Path("/proc/self/task", thread, "comm").read_text(errors="replace")).startswith(
                AUTOGRAD_THREAD
            ):
                names[int(thread)] = name.strip()
    return names
