"""Finds the config for a call: in memory, in the store, by tuning, or as a stand-in."""

import collections
import dataclasses
import functools
import itertools
import logging
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kgauge.errors import InputError, StoredDataError, TuneError, TuningMissError, check_choice
from kgauge.runtime.arrays.libraries import current_stream
from kgauge.runtime.bounded import BoundedDict, once
from kgauge.runtime.platform import Platform
from kgauge.tuner.candidates.dependencies import Dependencies
from kgauge.tuner.candidates.keys import KeyRule, all_sizes
from kgauge.tuner.candidates.sources import OWN_COMPILER, Source, source_of
from kgauge.tuner.candidates.tunables import Args, Kwargs, Tunable
from kgauge.tuner.candidates.warm_up import calls_for_all_buckets
from kgauge.tuner.driver import TuningRun, one_at_a_time, open_executor
from kgauge.tuner.executors.distributed import DistributedExecutor
from kgauge.tuner.options import gather_options
from kgauge.tuner.race.evaluator import Task, platform_for
from kgauge.tuner.search.spaces import first_allowed
from kgauge.tuner.session import Lookup, Session, current_session
from kgauge.tuner.store.directory import Store
from kgauge.tuner.store.entries import Entry, Key, distance, entry_from_json, entry_of, entry_to_json
from kgauge.tuner.trials import TuneResult
from kgauge.tuner.values import Config, digest_of, label_of

ON_MISS = ("tune", "default", "nearest", "error")
_MAX_KEYS, _MANY_RUNS = 4096, 100
_log = logging.getLogger("kgauge")
_shared_names: dict[str, Iterator[int]] = collections.defaultdict(lambda: itertools.count(1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Policy:
    key: Any = None
    buckets: Any = None
    name: str | None = None
    version: str | int | None = None
    on_miss: str = "tune"
    store: Any = None

    def __post_init__(self) -> None:
        check_choice("on_miss", self.on_miss, ON_MISS)
        if not (self.name is None or (isinstance(self.name, str) and self.name)):
            raise InputError(f"name must be a string that is not empty, but is {self.name!r:.80}.")
        if self.version is not None and (self.name is None or not isinstance(self.version, str | int)):
            raise InputError("version is a string or a whole number, and needs a name= to go with it.")


class Choice(NamedTuple):
    config: Config
    settled: bool  # False for a stand-in, which a later call may replace


def compiler_of(source: Source, platform: Platform) -> str:
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in source.packages}
    found = [f"{name} {version}" for name, version in versions.items() if version]
    return ", ".join(found + [platform.compiler_version() for name in source.packages if name == OWN_COMPILER])


def is_capturing(platform: Platform, arrays: Sequence[Any]) -> bool:
    return platform.is_capturing(current_stream(platform.device, arrays))


class Resolver:
    def __init__(self, tunable: Tunable, policy: Policy, source: Source | None = None) -> None:
        self.tunable, self.policy = tunable, policy
        self.name = policy.name or tunable.name
        self.rule = KeyRule(tunable, policy.key, policy.buckets)
        self.last_result: TuneResult | None = None
        self.on_new_entry: Callable[[], None] = lambda: None
        self._given_source, self._store, self._runs = source, Store(policy.store), 0
        self._entries: BoundedDict[str, Entry] = BoundedDict(_MAX_KEYS)
        self._depends_on: dict[str, str] = {}  # of all keys: a file that one run has read, the next may have cached
        self._name_among_ranks = once(functools.partial(_next_name_among_ranks, self.name))
        self._logged: BoundedDict[str, None] = BoundedDict(_MAX_KEYS)

    @functools.cached_property
    def source(self) -> Source:
        """Read at the first call, when the functions that the candidate calls have all been defined."""
        self.tunable.reach  # noqa: B018
        return self._given_source or source_of([*self.tunable.code(), self.rule.function])

    @functools.cached_property
    def _dependencies(self) -> Dependencies:
        return Dependencies(self.tunable.reach)

    def tune(self, args: Args, kwargs: Kwargs) -> TuneResult:
        """Measure, whatever is stored, and store nothing."""
        self.tunable.refuse_conflicts(args, kwargs)
        task = Task(self.tunable, args, kwargs)
        if is_capturing(platform := platform_for(task.arrays), task.arrays):
            raise TuneError("Nothing can be tuned while a graph is being captured. Tune before the capture.")
        key, executor = self._key(task, platform), self.tunable.options.executor
        # Ranks agree on one winner even where their sizes differ.
        ranks = self._ranks(dataclasses.replace(key, arguments={}, key={})) if executor == "distributed" else None
        with one_at_a_time(platform):
            return self._carry_out(task, key, executor, ranks)

    def resolve(self, args: Args, kwargs: Kwargs) -> Choice:
        self.tunable.refuse_conflicts(args, kwargs)
        session = current_session()
        if session and session.all_buckets and self.rule.bucketings:
            task = Task(self.tunable, args, kwargs)
            if not is_capturing(platform_for(task.arrays), task.arrays):
                self.rule.bucketed(args, kwargs)  # its errors are the clearer ones
                for call in calls_for_all_buckets(self.tunable, self.rule, args, kwargs):
                    self._resolve(Task(self.tunable, *call), session, for_real=False)
        return self._resolve(Task(self.tunable, args, kwargs), session, for_real=True)

    def _resolve(self, task: Task, session: Session | None, *, for_real: bool) -> Choice:
        arrays = task.arrays
        platform = platform_for(arrays)
        key = self._key(task, platform)
        may_tune = (not session.only_looks if session else self.policy.on_miss == "tune") and not is_capturing(
            platform, arrays
        )
        executor = (session and session.executor) or self.tunable.options.executor
        found = self._look_up(key, executor, may_tune)
        if found and self._valid(found, task) is None:  # none of the bucket's best configs suits these sizes
            exact = all_sizes(self.tunable.arguments(task.args, task.kwargs))
            key = dataclasses.replace(key, key={**key.key, **exact, "exact": True})
            found = self._look_up(key, executor, may_tune)
        if found and (config := self._valid(found, task)) is not None:
            _report(session, Lookup(key, "stored", found))
            return Choice(config, True)
        if not may_tune:
            return self._miss(task, key, session)
        if executor == "ray" and session and session.executor == "ray":
            if not session.is_pending(key.digest):
                run, opened = TuningRun(task, self._run_identity(key)), open_executor(task, executor)
                session.in_background(key.digest, lambda: self._keep(key, run.carry_out(opened), session))
            return Choice(self._fallback(task), False)
        with one_at_a_time(platform):
            waited_for = self._entries.get(key.digest)  # another thread may have tuned it meanwhile
            if waited_for and (config := self._valid(waited_for, task)) is not None:
                return Choice(config, True)
            result = self._carry_out(task, key, executor, self._ranks(key) if executor == "distributed" else None)
            config = self._valid(self._keep(key, result, session), task)
        config = self._fallback(task) if config is None else config
        if for_real:
            self.tunable.after_tuning(config, task.args, task.kwargs)
        return Choice(config, True)

    def _key(self, task: Task, platform: Platform) -> Key:
        trusted = self.policy.version is not None
        return Key(
            name=self.name,
            version=str(self.policy.version) if trusted else None,
            source=None if trusted else self.source.digest,
            compiler=None if trusted else compiler_of(self.source, platform),
            space=self.tunable.declared.digest,
            platform=platform.name,
            gpu="none" if platform.simulated else platform.description,
            arguments=self.rule.layouts(task.args, task.kwargs),
            key=self.rule.bucketed(task.args, task.kwargs),
        )

    def _run_identity(self, key: Key) -> str:
        return digest_of([key.digest, self.source.digest, self.tunable.options.sampling.timer])

    def _ranks(self, key: Key) -> DistributedExecutor:
        # Not the source, which may hold a rank's own number, nor the card.
        return DistributedExecutor(digest_of([self._name_among_ranks(), key.space, key.arguments, key.key]))

    def _look_up(self, key: Key, executor: str | None, may_tune: bool) -> Entry | None:
        if entry := self._entries.get(key.digest):
            return entry
        entry = self._store.get(key, self._is_current)
        if executor == "distributed":
            agreed = self._ranks(key).agree_on_stored(entry and entry_to_json(entry), will_tune=may_tune)
            entry = agreed and dataclasses.replace(entry_from_json(agreed), key=key)
        self._depends_on |= entry.depends_on if entry else {}
        return entry and self._entries.put(key.digest, entry)

    def _is_current(self, entry: Entry) -> bool:
        if changed := entry.depends_on and self._dependencies.changed(entry.depends_on):
            _log.info("The entry of %s for %s is void: %s has changed.", self.name, label_of(entry.key.key), changed)
        return not changed

    def _valid(self, entry: Entry, task: Task) -> Config | None:
        """The entry's best config among those that are valid for these arguments."""
        space, allows = self.tunable.space(task.args, task.kwargs), self.tunable.constraint(task.args, task.kwargs)
        points = (space.find(config) for config in (entry.config, *entry.alternatives))
        configs = (space.config(point) for point in points if point is not None)
        return next((config for config in configs if allows is None or allows(config)), None)

    def _fallback(self, task: Task) -> Config:
        return first_allowed(
            self.tunable.space(task.args, task.kwargs), self.tunable.constraint(task.args, task.kwargs)
        )

    def _miss(self, task: Task, key: Key, session: Session | None) -> Choice:
        _report(session, Lookup(key, "miss"))
        described = f"{self.name} is not tuned for {label_of(key.key)} with {label_of(key.arguments)} on {key.platform}"
        cure = "Call it once inside `with kg.tuning():`, or run `kgauge tune run`"
        if session and session.only_looks:
            return Choice(self._fallback(task), False)
        if self.policy.on_miss == "error":
            raise TuningMissError(f"{described}. {cure}, outside any graph capture.")
        config = self._nearest(task, key) if self.policy.on_miss == "nearest" else None
        using = "the fallback" if config is None else "the nearest tuned shape's config"
        config = self._fallback(task) if config is None else config
        if key.digest not in self._logged:
            self._logged.put(key.digest, None)
            if session or self.policy.on_miss == "tune":
                cure = "Nothing can be tuned during a graph capture, so call it once before that"
            _log.warning("%s, so it runs %s (%s). %s.", described, using, label_of(config), cure)
        return Choice(config, False)

    def _nearest(self, task: Task, key: Key) -> Config | None:
        known = [entry for entry in list(self._entries.values()) if entry.key.arguments == key.arguments]
        relatives = [entry for entry in known if entry.key.family == key.family]
        if self.tunable.options.executor != "distributed":  # ranks have agreed only on those in memory
            relatives += filter(self._is_current, self._store.relatives(key))
        near = sorted(((distance(entry.key.key, key.key), at) for at, entry in enumerate(relatives)))
        configs = (self._valid(relatives[at], task) for apart, at in near if apart < math.inf)
        return next((config for config in configs if config is not None), None)

    def _carry_out(self, task: Task, key: Key, executor: str | None, ranks: DistributedExecutor | None) -> TuneResult:
        run, opened = TuningRun(task, self._run_identity(key)), open_executor(task, executor)
        return run.carry_out(opened) if ranks is None else ranks.tune(run.carry_out, run.space, opened, key)

    def _keep(self, key: Key, result: TuneResult, session: Session | None) -> Entry:
        self._depends_on |= result._depends_on or {}
        entry = self._entries.put(key.digest, entry_of(key, dataclasses.replace(result, _depends_on=self._depends_on)))
        self.last_result, self._runs = result, self._runs + 1
        self.on_new_entry()
        _log.info("Tuned %s for %s: %s", self.name, label_of(key.key), result)
        for warning in result.warnings:
            _log.warning("Tuning %s: %s", self.name, warning)
        if self._runs == _MANY_RUNS and not session:
            _log.warning("%s has been tuned %d times. Narrow its key=, or give it buckets=.", self.name, _MANY_RUNS)
        try:
            if result.device == key.gpu or key.platform == "sim":  # another rank's card may be another model
                self._store.put(entry)
        except StoredDataError as error:
            if session and session.report:
                raise
            _log.warning("The result for %s is kept only in memory. %s", self.name, error)
        _report(session, Lookup(key, "tuned", entry, result))
        return entry


def _next_name_among_ranks(name: str) -> str:
    """Ranks run the same program, so the n-th thing of one name is the same thing in all of them."""
    return f"{name}#{next(_shared_names[name])}"


def _report(session: Session | None, lookup: Lookup) -> None:
    if session and session.report:
        session.report(lookup)


def choose_config(
    candidate: Callable[..., Any], configs: Sequence[Config], args: Args, *, source: str, **options: Any
) -> Choice:
    """For kgauge's own generated kernels: one of `configs` for one call, from the store or by tuning.

    `source` stands for the code. It does not run the winner, and it remembers nothing: cache a choice that is settled.
    """
    key, name, on_miss = options.pop("key", None), options.pop("name"), options.pop("on_miss", "tune")
    policy = Policy(key=None if key is None else lambda *_: key, name=name, on_miss=on_miss)
    tunable = Tunable(candidate, configs, gather_options(options))
    return Resolver(tunable, policy, Source(digest_of(source), (OWN_COMPILER,))).resolve(args, {})
