"""Ranks split the candidates, and agree on one winner.

They talk through the process group's key-value store, not through collectives: the first value under a name wins. So
a rank that comes late or never, or that has a stored entry while the others tune, cannot make any of them hang.
"""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kgauge.compat import torch as compat
from kgauge.errors import SetupError
from kgauge.tuner.executors.local import Executor, Standing
from kgauge.tuner.search.spaces import Space
from kgauge.tuner.store.entries import Key, entry_of, entry_to_json
from kgauge.tuner.trials import Trial, TuneResult, result_from_json, result_to_json, trial_from_json, trial_to_json
from kgauge.tuner.values import Config, digest_of

ARRIVAL_S = 10.0  # how long a rank without an entry waits to hear whether the others have one
PATIENCE_S = 120.0  # how long it waits for the next of another rank's trials, before it runs that itself
_POLL_S = 0.005


class DistributedExecutor:
    """What the ranks say about one key, whose name is `topic` in all of them."""

    def __init__(self, topic: str) -> None:
        try:
            import torch.distributed as dist
        except ImportError as error:
            raise SetupError('executor="distributed" needs torch. Install it.') from error
        if not (dist.is_available() and dist.is_initialized()):
            raise SetupError('executor="distributed" needs a process group. Call init_process_group first.')
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self._store = dist.PrefixStore(f"kgauge/{topic}", compat.default_store())

    def propose(self, name: str, value: Any) -> Any:
        """The first value that any rank has proposed under `name`."""
        return json.loads(self._store.compare_set(name, "", json.dumps(value)))

    def heard(self, name: str) -> Any:
        return json.loads(self._store.get(name)) if self._store.check([name]) else None

    def agree_on_stored(self, entry: Any, *, will_tune: bool) -> Any:
        """The entry that all ranks use, if any of them has one."""
        mode = "tuning" if will_tune else "serving"
        if entry is not None:
            self.propose("stored", entry)
        self._store.set(f"{mode}/here/{self.rank}", "1")
        everyone = [f"{mode}/here/{rank}" for rank in range(self.ranks)]
        _wait_until(lambda: any(map(self._store.check, (["stored"], ["tuned"], [mode], everyone))), ARRIVAL_S)
        return self.heard("tuned") or self.propose(mode, self.heard("stored"))

    def tune(
        self, carry_out: Callable[[Executor], TuneResult], space: Space, executor: Executor, key: Key
    ) -> TuneResult:
        try:
            result = carry_out(_Share(self, executor, digest_of([key.gpu, key.arguments, key.key])))
        finally:
            self._store.set(f"left/{self.rank}", "1")
        result = result_from_json(self.propose("result", result_to_json(result)), space)
        self.propose("tuned", entry_to_json(entry_of(key, result)))
        return result


class _Share:
    """One rank's part of the trials. Only ranks with the same card and sizes, the same `team`, share any."""

    def __init__(self, ranks: DistributedExecutor, inner: Executor, team: str) -> None:
        self._ranks, self._inner, self._team = ranks, inner, team
        self.draw, self.finish, self.close = inner.draw, inner.finish, inner.close

    def _name(self, what: str, config: Config) -> str:
        return f"{self._team}/{what}/{digest_of(config)}"

    def _owner(self, config: Config) -> int:
        return int(self._ranks.propose(self._name("owner", config), self._ranks.rank))

    def _run(self, configs: Sequence[Config], standing: Standing) -> Iterator[Trial]:
        for trial in self._inner.screen(configs, standing):
            # All go by the same trials, so that their searches ask for the same configs next.
            yield trial_from_json(self._ranks.propose(self._name("trial", trial.config), trial_to_json(trial)))

    def screen(self, configs: Sequence[Config], standing: Standing) -> Iterator[Trial]:
        pending, ranks = list(configs), self._ranks
        while pending and standing.baseline is None:  # each rank checks against its own run of it
            yield from self._run([pending.pop(0)], standing)
        mine = [config for config in pending[ranks.rank :: ranks.ranks] if self._owner(config) == ranks.rank]
        yield from self._run(mine, standing)
        for config in reversed([config for config in pending if config not in mine]):
            if (written := self._await(config)) is None:
                yield from self._run([config], standing)
            else:
                yield trial_from_json(written)

    def _await(self, config: Config) -> Any:
        """Another rank's trial; None if nobody has taken it, or if its rank has given up."""
        name, ranks = self._name("trial", config), self._ranks
        if (owner := self._owner(config)) != ranks.rank:
            gone = f"gone/{owner}"
            if not _wait_until(lambda: any(map(ranks.heard, (name, f"left/{owner}", gone))), PATIENCE_S):
                ranks.propose(gone, True)
        return ranks.heard(name)


def _wait_until(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return met
