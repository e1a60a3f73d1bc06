"""Graphs that are timed against each other.

Two captures of the same work differ by up to 10% for as long as they live, through the addresses of their temporaries
and those of the executable graph itself. So all graphs allocate from one pool, and each sample gets a new executable.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

from kgauge.measure.sampler.harness import Job
from kgauge.measure.work import capture, in_turn
from kgauge.runtime.arrays.libraries import ArrayLibrary, graph_pools
from kgauge.runtime.cuda.graph import GraphTemplate
from kgauge.runtime.platform import CapturedGraph, Platform


class Graphs:
    def __init__(self, platform: Platform, stream: int) -> None:
        self._platform, self._stream = platform, stream
        self._pools: dict[str, Any] = {}
        self._executable: CapturedGraph | None = None  # one at a time, so that none keeps a lucky place

    def replay_in(self, job: Job, work: Callable[[int], Any], libraries: Sequence[ArrayLibrary]) -> None:
        """Capture `work(stream)`, and make the graph the job's work."""

        def without_result(stream: int) -> None:  # which frees its memory for the next graph
            work(stream)

        token = graph_pools.set(self._pools)
        try:
            graph = capture(without_result, self._platform, libraries)
        finally:
            graph_pools.reset(token)

        def renew() -> None:
            self._platform.synchronize(self._stream)
            self._executable = None
            self._executable = (
                graph if self._platform.simulated else cast(GraphTemplate, graph).instantiate(self._stream)
            )

        job.work, job.setup = self._launch, in_turn(job.setup, renew)

    def _launch(self) -> None:
        assert self._executable is not None
        self._executable.launch(self._stream)
