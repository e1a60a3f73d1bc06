"""Times an evaluator's candidates.

The sampler warms each callable up and looks at it under CUPTI, which takes longer than a race's samples do. So only
leaders get that inspection. The others are taken to be as ordinary as the leaders were, until they may win.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kgauge.measure.options import Options
from kgauge.measure.sampler.conditions import QUEUE_LAUNCHES
from kgauge.measure.sampler.sampler import Sampler
from kgauge.measure.sampler.series import Series, UserCall
from kgauge.runtime.platform import Platform
from kgauge.tuner.race.racing import may_win

_WAIT_US = 100.0  # what waiting for the device may add to the host's clock around a run


class Contender(NamedTuple):
    name: str
    function: Callable[..., Any]
    setup: Callable[[], None] | None


class Witness(NamedTuple):
    """The host's clock around one run: until the call returned, and until the whole device was idle."""

    call_us: float
    total_us: float

    @property
    def waited_us(self) -> float:
        return self.total_us - self.call_us

    def saw_more_than(self, sample_us: float) -> bool:
        return self.waited_us > 1.2 * sample_us + _WAIT_US


class CandidateTimer:
    def __init__(
        self, options: Options, args: Sequence[Any], kwargs: Mapping[str, Any], arrays: Any, platform: Platform
    ) -> None:
        self.sampler = Sampler(options, arrays, platform)
        self._args, self._kwargs = args, kwargs
        self._on_gpu = not platform.simulated
        self.entries: dict[str, Series] = {}
        self._inspected: list[Series] = []
        self._all_ordinary = options.cache != "rotate" and options.mode != "graph"

    def first_look(self, contender: Contender, witness: Witness, lead_us: float) -> Series:
        """An entry with a few samples, or with an error. The race looks again at those that seem to have no chance."""
        count = 2 if self._on_gpu else 3
        if self._may_assume():
            entry = self._assumed(contender, witness.call_us)
            self.sampler.draw([entry], 1 if self._on_gpu else count)
            if entry.error:
                return entry
            # One that the gate did not hold may have more launches than the queue.
            if entry.job.gated and (us := min(entry.samples_us)) >= lead_us and not witness.saw_more_than(us):
                return entry
        entry = self._inspect(contender)
        self.sampler.draw([entry], count)
        return entry

    def can_put_off(self, contender: Contender, witness: Witness, lead_us: float) -> bool:
        """Whether the checked run was so long that it will do for a first look. If so, the race takes the sample."""
        if hopeless := self._on_gpu and self._may_assume() and not may_win(witness.waited_us - _WAIT_US, lead_us):
            self._assumed(contender, witness.call_us)
        return hopeless

    def entry(self, contender: Contender) -> Series:
        return self.entries.get(contender.name) or self._inspect(contender)

    def confirm(self, contenders: Sequence[Contender]) -> bool:
        """Whether the samples of these stand. If not, each candidate is inspected before its next one."""
        was_assuming = self._all_ordinary
        for contender in contenders:
            if was_assuming and self._all_ordinary and (entry := self.entries[contender.name]) not in self._inspected:
                entry.seen = self._inspect(contender).seen
                self.entries[contender.name] = entry
        if self._all_ordinary == was_assuming:
            return True
        self.entries.clear()
        return False

    def _may_assume(self) -> bool:
        return self._all_ordinary and bool(self._inspected)

    def _inspect(self, contender: Contender) -> Series:
        entry = self.sampler.add(contender.function, self._args, self._kwargs, setup=contender.setup)
        unusual = entry.seen.other_streams or (entry.seen.launches or 0) > QUEUE_LAUNCHES or entry.job.dispatches_later
        if (unusual or entry.job.other_gpus) and self._all_ordinary:
            self._all_ordinary = False
            self.entries.clear()  # those that were not inspected may be unusual too
        self._inspected.append(entry)
        self.entries[contender.name] = entry
        return entry

    def _assumed(self, contender: Contender, call_us: float) -> Series:
        call = UserCall(contender.function, self._args, self._kwargs, contender.setup)
        entry = self.entries[contender.name] = self.sampler.add_like(self._inspected[0], call, call_us)
        return entry
