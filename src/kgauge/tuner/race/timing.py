"""Times an evaluator's candidates.

The sampler warms each callable up and looks at it under CUPTI, which takes longer than a race's samples do. So only
leaders get that inspection. The others are taken to be as ordinary as the leaders were, until they may win.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kgauge.measure.options import Options
from kgauge.measure.sampler.harness import Job
from kgauge.measure.sampler.sampler import Sampler
from kgauge.measure.sampler.series import Series
from kgauge.measure.work import bind, in_turn
from kgauge.runtime.platform import Platform
from kgauge.tuner.race.racing import may_win

_LONG_US = 300.0  # from here on, the host's clock around a run is a fair second witness
_WAIT_US = 100.0  # what waiting for the device may add to that


class Contender(NamedTuple):
    name: str
    function: Callable[..., Any]
    setup: Callable[[], None] | None


class Witness(NamedTuple):
    """The host's clock around one run: until the call returned, and until the whole device was idle."""

    call_us: float
    total_us: float

    def saw_more_than(self, sample_us: float) -> bool:
        return self.total_us - self.call_us > 1.2 * sample_us + _WAIT_US


class CandidateTimer:
    def __init__(
        self, options: Options, args: Sequence[Any], kwargs: Mapping[str, Any], arrays: Any, platform: Platform
    ) -> None:
        self.sampler = Sampler(options, arrays, platform)
        self._options, self._args, self._kwargs = options, args, kwargs
        self._on_gpu = not platform.simulated
        self.entries: dict[str, Series] = {}
        self._inspected: list[Series] = []
        self._all_ordinary = options.cache != "rotate" and options.mode != "graph"

    def first_look(self, contender: Contender, witness: Witness, lead_us: float) -> Series:
        """An entry with a few samples, or with an error."""
        count = 2 if self._on_gpu else 3
        if self._may_assume():
            entry = self._assumed(contender, witness.call_us)
            hopeless = self._on_gpu and witness.total_us > _LONG_US and not may_win(witness.total_us, lead_us)
            self.sampler.draw([entry], 1 if hopeless else count)
            if entry.error or (min(entry.samples_us) >= lead_us and not witness.saw_more_than(min(entry.samples_us))):
                return entry
        entry = self._inspect(contender)
        self.sampler.draw([entry], count)
        if entry.error or not may_win(min(entry.samples_us), lead_us):
            self.sampler.release(self.entries.pop(contender.name))  # a graph holds memory
        return entry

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
        # The sampler warms the cache again between entries only once it knows of two.
        return self._all_ordinary and len(self._inspected) > (self._options.cache == "warm")

    def _inspect(self, contender: Contender) -> Series:
        entry = self.sampler.add(contender.function, self._args, self._kwargs, setup=contender.setup)
        unusual = entry.seen.other_streams or entry.seen.queue_overflows or entry.graph_by or entry.job.dispatches_later
        if unusual and self._all_ordinary:
            self._all_ordinary = False
            self.entries.clear()  # the timer may have changed, and a race needs one for all
        self._inspected.append(entry)
        self.entries[contender.name] = entry
        return entry

    def _assumed(self, contender: Contender, call_us: float) -> Series:
        model, work = self._inspected[0], bind(contender.function, self._args, self._kwargs)
        job = Job(work, in_turn(self._options.setup, contender.setup), flush=model.job.flush, host_ns=1e3 * call_us)
        seen = dataclasses.replace(model.seen, throttled_by=set())
        entry = self.entries[contender.name] = Series(job, seen, model.float_bits, warm=True)
        return entry
