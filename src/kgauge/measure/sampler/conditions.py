"""How samples are taken. It is one choice for all the entries of a sampler, or their times could not be compared."""

from collections.abc import Sequence
from typing import NamedTuple

from kgauge.measure.options import Options
from kgauge.measure.sampler.rotation import Ring, plan_ring
from kgauge.measure.timers.choice import TimerChoice
from kgauge.runtime.device import DeviceInfo

QUEUE_LAUNCHES = 512  # the host blocks once about a thousand launches wait on a stream


class Needs(NamedTuple):
    """What one entry, on one rank, brings to the choice."""

    launches: int | None  # in one call; None if unknown
    other_streams: bool
    has_setup: bool
    several_gpus: bool
    call_bytes: int = 0  # for rotation, as the next one
    max_copies: int = 0


class Conditions(NamedTuple):
    timer: TimerChoice
    graph: bool
    flush: bool
    ring: Ring | None
    gated: bool  # if so, an entry that waits for the GPU still runs without: its gaps are its own doing

    @property
    def calls(self) -> int:
        """In one sample."""
        return self.ring.calls if self.ring else 1

    def overflows(self, launches: int | None) -> bool:
        return (launches or 0) * self.calls > QUEUE_LAUNCHES


def choose_conditions(
    options: Options, timer: TimerChoice, needs: Sequence[Needs], info: DeviceInfo, *, capturable: bool, gated: bool
) -> Conditions:
    """`capturable` and `gated` are False once an entry has turned out not to fit a graph, or the queue."""
    ring = None
    if options.cache == "rotate":
        nbytes = min(each.call_bytes for each in needs)
        max_calls = min(min(each.max_copies, QUEUE_LAUNCHES // (each.launches or 2)) for each in needs)
        ring = plan_ring(nbytes, info.l2_bytes, nbytes / info.peak_bytes_per_s * 1e6, max_calls)
    chosen = Conditions(timer, False, not ring.exceeds_l2 if ring else options.cache == "cold", ring, gated)
    if any(each.several_gpus for each in needs):
        return chosen._replace(timer=TimerChoice("host", "the work uses several GPUs"))
    # A gate hides the host as well as a graph does, until the launches no longer fit behind it.
    wanted = any(chosen.overflows(each.launches) for each in needs)
    # A graph would not see what a set-up rebinds.
    possible = capturable and not any(each.has_setup or each.other_streams for each in needs)
    if options.mode == "graph" or (options.mode == "auto" and wanted and possible):
        return chosen._replace(graph=True)
    if timer.detected and (elsewhere := [each for each in needs if each.other_streams]):
        name = "host" if any(each.launches is None for each in elsewhere) else "cupti"
        return chosen._replace(timer=TimerChoice(name, "the work uses another stream than the current one"))
    return chosen
