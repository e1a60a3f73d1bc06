"""Finds the fastest of some candidates: interleaved rounds, with losers dropped and samples spent on the leaders."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from kgauge.stats.verdicts import Judgement, judge

K = TypeVar("K", bound=Hashable)

# Each round: the samples that it adds, and how far behind the leader a candidate may then be.
_ROUNDS = ((3, 0.12), (3, 0.05), (4, 0.025), (6, 0.015), (8, 0.01), (12, 0.01), (16, 0.01), (20, 0.01), (24, 0.01))
_FOR_AN_INTERVAL, _BEFORE_GIVING_UP = 10, 16
_PATIENCE_S = 0.08  # leaders that cannot be told apart in this time are as good as equal
_MAX_FIELD = 64


def may_win(time_us: float, lead_us: float) -> bool:
    """Whether a first look, taken at another moment than the leader's, leaves a candidate a chance."""
    return time_us <= 2 * lead_us + 2


class Drawn(NamedTuple):
    samples_us: list[float]
    resolution_us: float = 0.0


@dataclass
class Race(Generic[K]):
    ranking: list[K]  # the winner first
    samples_us: dict[K, list[float]]  # samples with the same index are from the same round
    resolution_us: float = 0.0

    def median_us(self, candidate: K) -> float:
        return statistics.median(self.samples_us[candidate])

    def margin_over(self, rival: K) -> Judgement:
        theirs = self.samples_us[rival]
        return judge(theirs, self.samples_us[self.ranking[0]][: len(theirs)], resolution_us=self.resolution_us)

    def is_behind(self, rival: K, slack: float) -> bool:
        """Noise only ever adds time, so a loser's quick samples must lose too."""
        lead_us, ordered = self.median_us(self.ranking[0]), sorted(self.samples_us[rival])
        return (
            self.median_us(rival) > lead_us * (1 + slack) + self.resolution_us and ordered[len(ordered) // 4] > lead_us
        )


def race(
    first_look_us: Mapping[K, float], default: K, draw: Callable[[Sequence[K], int], Sequence[Drawn]], deadline: float
) -> Race[K]:
    """`draw(candidates, count)` gives that many new samples of each. `deadline` is on `time.monotonic`'s clock."""
    ordered = sorted(first_look_us, key=first_look_us.__getitem__)
    field = ordered[:2] + [c for c in ordered[2:_MAX_FIELD] if may_win(first_look_us[c], first_look_us[ordered[0]])]
    field += [default] if default in first_look_us and default not in field else []
    state = Race(list(field), {candidate: [] for candidate in field})
    taken, patience_ends = 0, None
    for count, slack in _ROUNDS:
        for candidate, drawn in zip(field, draw(field, count), strict=True):
            state.samples_us[candidate] += drawn.samples_us
            state.resolution_us = max(state.resolution_us, drawn.resolution_us)
        taken, patience_ends = taken + count, patience_ends or time.monotonic() + _PATIENCE_S
        field.sort(key=state.median_us)
        state.ranking = field + [candidate for candidate in state.ranking if candidate not in field]
        # The runner-up and the default stay until their margins have intervals.
        owed = [default] if taken < _FOR_AN_INTERVAL else []
        field = field[:2] + [c for c in field[2:] if c in owed or not state.is_behind(c, slack)]
        clear = taken >= _FOR_AN_INTERVAL and all(state.margin_over(c).verdict != "unclear" for c in field[1:])
        if clear or time.monotonic() > (min(patience_ends, deadline) if taken >= _BEFORE_GIVING_UP else deadline):
            break
    return state
