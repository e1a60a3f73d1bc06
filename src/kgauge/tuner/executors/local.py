"""Where trials run. The driver sees only this protocol."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from kgauge.tuner.race.evaluator import Evaluator, Notes, Task
from kgauge.tuner.race.racing import Drawn
from kgauge.tuner.trials import Trial
from kgauge.tuner.values import Config


@dataclass
class Standing:
    """What the trials so far mean for the next one. The driver keeps it up to date."""

    baseline: Config | None = None  # the first config that was ok
    lead_us: float = math.inf


class RaceInterrupted(Exception):
    """The race must start again, without these configs, if there are any."""

    def __init__(self, failures: Sequence[Trial]) -> None:
        super().__init__()
        self.failures = failures


class Executor(Protocol):
    def screen(self, configs: Sequence[Config], standing: Standing) -> Iterator[Trial]:
        """Build and check each config, and take a first look at its time. Trials come as they finish."""

    def draw(self, configs: Sequence[Config], count: int, standing: Standing) -> list[Drawn]:
        """Interleaved samples. All of one race are from one card, or it raises `RaceInterrupted`."""

    def finish(self, leaders: Sequence[Config]) -> Notes | Trial | None:
        """What to say about the winner. If the race must be run again: None, or the trial of a winner that is out."""

    def close(self) -> None: ...


def all_drawn(outcomes: Sequence[Drawn | Trial]) -> list[Drawn]:
    if failures := [outcome for outcome in outcomes if isinstance(outcome, Trial)]:
        raise RaceInterrupted(failures)
    return [outcome for outcome in outcomes if isinstance(outcome, Drawn)]


class LocalExecutor:
    def __init__(self, task: Task) -> None:
        self._evaluator = Evaluator(task)

    def screen(self, configs: Sequence[Config], standing: Standing) -> Iterator[Trial]:
        self._evaluator.build(configs)
        for config in configs:
            yield self._evaluator.screen(config, standing.baseline, standing.lead_us)

    def draw(self, configs: Sequence[Config], count: int, standing: Standing) -> list[Drawn]:
        assert standing.baseline is not None
        return all_drawn(self._evaluator.draw(configs, count, standing.baseline))

    def finish(self, leaders: Sequence[Config]) -> Notes | Trial | None:
        return self._evaluator.finish(leaders)

    def close(self) -> None:
        self._evaluator.close()
