"""What a user should know about a tuning run, beyond its winner."""

import collections
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from kgauge.tuner.candidates.dependencies import is_cut_short
from kgauge.tuner.candidates.keys import argument_of
from kgauge.tuner.race.racing import Race
from kgauge.tuner.trials import Trial
from kgauge.tuner.values import label_of

K = TypeVar("K")
_MANY_WRONG = 0.25  # of those that ran
_IN_GRAPHS = 'If the calls will be replayed from a graph, tune with mode="graph".'


def about_dependencies(labels: Collection[str]) -> Iterator[str]:
    if is_cut_short(labels):
        yield (
            "The run used more of your definitions or files than an entry records, so an edit to the others will not "
            "void the stored entry. Pass name= and version=, and raise the version with each edit."
        )


def about_wrong_configs(trials: Collection[Trial]) -> Iterator[str]:
    """So many are seldom all broken. More often the check asks for more than the kernel promises."""
    wrong, ran = [t for t in trials if t.status == "wrong"], sum(t.status in ("ok", "wrong") for t in trials)
    if len(wrong) < max(2, _MANY_WRONG * ran):
        return
    counts = collections.Counter(name for trial in wrong for name in dict.fromkeys(map(argument_of, trial._differs_in)))
    names = [name for name, count in counts.items() if 2 * count >= len(wrong) and name.isidentifier()]
    text = f"{len(wrong)} of {ran} configs were left out as wrong, such as {label_of(wrong[0].config)}: "
    text += f"{wrong[0].message}. "
    if names:
        text += (
            f"If what {' and '.join(names)} should hold depends on the config, as with partial sums or working "
            f"memory, pass scratch={names}. "
        )
    yield text + "If they only round otherwise, pass a looser check=kg.close(rtol=..., atol=...)."


def about_host_cost(state: Race[K], label: Callable[[K], str]) -> Iterator[str]:
    winner = state.leader
    tempting = [(drawn.median_us, at) for at, drawn in enumerate(state.passed_over.values())]
    if tempting and min(tempting)[0] < winner.median_us:
        candidate, drawn = list(state.passed_over.items())[min(tempting)[1]]
        cause = f"costs the host {drawn.host_us:,.0f} µs a call, for {drawn.median_us:,.2f} µs on the GPU. {_IN_GRAPHS}"
        yield f"{label(candidate)} was passed over, since it {'does no work on the GPU.' if drawn.idle else cause}"
    for rival in state.ranking[1:]:
        if winner.waits_for_host(drawn := state.drawn[rival], factor=1.25, extra_us=25):
            yield (
                f"The winner costs the host {winner.host_us:,.0f} µs a call. Outside a graph, {label(rival)} may be "
                f"faster: it needs {drawn.host_us:,.0f} µs on the host, and {drawn.median_us:,.2f} on the GPU."
            )
            return
