"""Finds the fastest of some candidates: interleaved rounds, with losers dropped and samples spent on the leaders."""

import statistics
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from kgauge.stats.verdicts import Judgement, judge

K = TypeVar("K", bound=Hashable)

# Each round: the samples that it adds, and how far behind the leader a candidate may then be.
_ROUNDS = ((3, 0.12), (3, 0.05), (4, 0.025), (6, 0.015), (8, 0.01), (12, 0.01), (16, 0.01), (20, 0.01), (24, 0.01))
_FOR_AN_INTERVAL, _BEFORE_GIVING_UP = 10, 16
_PATIENCE_S = 0.08  # leaders that cannot be told apart in this time are as good as equal
_STALL_S = 0.05  # two looks that are this far apart do not fall into one stall
_MAX_FIELD = 64


def may_win(time_us: float, lead_us: float) -> bool:
    """Whether a first look, taken at another moment than the leader's, leaves a candidate a chance."""
    return time_us <= 2 * lead_us + 2


class Drawn(NamedTuple):
    samples_us: list[float]
    resolution_us: float = 0.0
    host_us: float = 0.0  # the least that a call has cost the host
    idle: bool = False  # it does no work on the GPU
    restarts: int = 0  # the sampler's: samples with another count were measured in another way

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)

    def waits_for_host(self, rival: "Drawn", factor: float = 1.5, extra_us: float = 100) -> bool:
        """Whether its calls, one after another, would take clearly longer than the rival's, through the host alone."""
        return self.host_us > max(self.median_us, factor * max(rival.median_us, rival.host_us) + extra_us)

    def is_outclassed_by(self, rival: "Drawn") -> bool:
        """Whatever the GPU's times say."""
        return not rival.idle and (self.idle or self.waits_for_host(rival))


Draw = Callable[[Sequence[K], int], Sequence[Drawn]]


@dataclass
class Race(Generic[K]):
    ranking: list[K]  # the winner first
    drawn: dict[K, Drawn] = field(default_factory=dict)  # samples with the same index are from the same round
    passed_over: dict[K, Drawn] = field(default_factory=dict)  # outclassed, and so not in the ranking
    second_looks: dict[K, Drawn] = field(default_factory=dict)

    @property
    def leader(self) -> Drawn:
        return self.drawn[self.ranking[0]]

    @property
    def samples_us(self) -> dict[K, list[float]]:
        return {candidate: drawn.samples_us for candidate, drawn in self.drawn.items()}

    def margin_over(self, rival: K) -> Judgement:
        theirs, ours = self.drawn[rival].samples_us, self.leader.samples_us
        return judge(theirs, ours[: len(theirs)], resolution_us=self.leader.resolution_us)

    def is_behind(self, rival: Drawn, slack: float) -> bool:
        """Noise only ever adds time, so a loser's quick samples must lose too."""
        lead_us, ordered = self.leader.median_us, sorted(rival.samples_us)
        return rival.median_us > lead_us * (1 + slack) + rival.resolution_us and ordered[len(ordered) // 4] > lead_us

    def deserves_a_place(self, look: Drawn) -> bool:
        if self.leader.is_outclassed_by(look):
            return True
        return not (look.is_outclassed_by(self.leader) or self.is_behind(look, _ROUNDS[0][1]))


def race(
    first_look_us: Mapping[K, float], default: K, draw: Draw[K], deadline: float, settled: Collection[K] = ()
) -> Race[K]:
    """`draw(candidates, count)` gives that many new samples of each. `deadline` is on `time.monotonic`'s clock.

    No candidate is dropped on one look, unless it is `settled` or the deadline has passed.
    """
    ordered, screened = sorted(first_look_us, key=first_look_us.__getitem__), time.monotonic()
    runners = ordered[:2] + [c for c in ordered[2:_MAX_FIELD] if may_win(first_look_us[c], first_look_us[ordered[0]])]
    looks: dict[K, Drawn] = {}
    passed_over: dict[K, Drawn] = {}
    recalled: list[K] = []
    while True:
        runners = list(dict.fromkeys([*runners, *recalled, *[default] * (default in first_look_us)]))
        if (state := _run_rounds(runners, first_look_us, default, draw, deadline)) is None:
            continue
        passed_over = {c: drawn for c, drawn in (passed_over | state.passed_over).items() if c not in state.ranking}
        looks = {c: look for c, look in looks.items() if look.restarts == state.leader.restarts}
        others = [c for c in ordered if c not in state.ranking and c not in settled]
        if (due := [c for c in others if c not in looks]) and time.monotonic() < deadline:
            time.sleep(max(0.0, min(screened + _STALL_S, deadline) - time.monotonic()))
            looks |= zip(due, draw(due, 1), strict=True)
            if looks[due[0]].restarts != state.leader.restarts:
                continue
        promising = [c for c in others if c in looks and c not in recalled and state.deserves_a_place(looks[c])]
        if not promising:
            state.passed_over, state.second_looks = passed_over, looks
            return state
        recalled += sorted(promising, key=lambda c: looks[c].median_us)[:_MAX_FIELD]
        runners = state.ranking[:2]


def _run_rounds(
    runners: list[K], first_look_us: Mapping[K, float], default: K, draw: Draw[K], deadline: float
) -> Race[K] | None:
    """None if the way of measuring has changed on the way."""
    state, taken, patience_ends = Race(list(runners)), 0, None
    for count, slack in _ROUNDS:
        for candidate, new in zip(runners, draw(runners, count), strict=True):
            old = state.drawn.get(candidate, new._replace(samples_us=[]))
            if old.restarts != new.restarts:
                return None
            samples_us, host_us = old.samples_us + new.samples_us, min(old.host_us, new.host_us)
            state.drawn[candidate] = new._replace(samples_us=samples_us, host_us=host_us)
        taken, patience_ends = taken + count, patience_ends or time.monotonic() + _PATIENCE_S
        runners = _ranked(state, runners, default)
        # The runner-up and the default stay until their margins have intervals.
        owed = [default] if taken < _FOR_AN_INTERVAL else []
        if taken == count:  # one round is one look, so the first look must agree with it
            owed += [c for c in runners if first_look_us[c] < state.leader.median_us]
        runners = runners[:2] + [c for c in runners[2:] if c in owed or not state.is_behind(state.drawn[c], slack)]
        clear = taken >= _FOR_AN_INTERVAL and all(state.margin_over(c).verdict != "unclear" for c in runners[1:])
        if clear or time.monotonic() > (min(patience_ends, deadline) if taken >= _BEFORE_GIVING_UP else deadline):
            break
    return state


def _ranked(state: Race[K], runners: list[K], default: K) -> list[K]:
    """Bring the ranking up to date, and give those of `runners` that are in it, in its order."""
    drawn = state.drawn
    steadiest = min((drawn[c] for c in runners), key=lambda d: (d.idle, max(d.median_us, d.host_us)))
    state.passed_over |= {c: drawn[c] for c in runners if drawn[c].is_outclassed_by(steadiest)}
    runners = sorted((c for c in runners if c not in state.passed_over), key=lambda c: drawn[c].median_us)
    state.ranking = runners + [c for c in state.ranking if c not in runners and c not in state.passed_over]
    # Medians and paired samples can disagree under drift. The margins are paired, so they have the last word.
    for rival in (*runners[1:2], default):
        if rival in runners and state.margin_over(rival).speedup < 1:
            state.ranking.insert(0, state.ranking.pop(state.ranking.index(rival)))
    return state.ranking[: len(runners)]
