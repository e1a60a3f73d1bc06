"""What records one kind of thing during a trace."""

from collections.abc import Mapping

from kgauge.measure.timers.clock_sync import ClockMap
from kgauge.runtime.platform import Platform
from kgauge.timeline.recorded import Recorded

Clocks = Mapping[Platform, ClockMap]
"""How each GPU's clock maps onto the host's. A GPU that has crashed is left out."""


class Collector:
    """It records from when it is made. A trace's end takes every collector through these steps, one step at a time."""

    def stop(self, recorded: Recorded) -> None:
        """The program's part is over. Its GPU work may still be running."""

    def close(self) -> None:
        """The GPUs have finished, or failed. Give back whatever other tools may want."""

    def gather(self, recorded: Recorded, clocks: Clocks) -> None:
        """Add the records, on the host's clock. Those of the collectors before this one are there already."""
