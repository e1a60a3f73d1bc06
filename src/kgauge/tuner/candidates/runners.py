"""Choosing between implementations of one operation, each with its own tactics."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from kgauge.errors import InputError, TuneError
from kgauge.tuner.candidates.arguments import keywords_for, positional_names
from kgauge.tuner.candidates.tunables import Args, Kwargs, Tunable
from kgauge.tuner.options import TuneOptions
from kgauge.tuner.search.spaces import Space
from kgauge.tuner.values import Config, text_of


@dataclass(frozen=True)
class Runner:
    """One implementation, called as `run(*args, tactic=tactic)`, or as `run(*args)` if it has no `tactics`.

    `tactics` is a list, or a function of the arguments that lists those that are valid for them; an empty list
    takes the runner out. The fallback is the first one, unless `fallback` names a tactic that is always valid.
    """

    name: str
    run: Callable[..., Any]
    _: KW_ONLY
    tactics: Sequence[Any] | Callable[..., Iterable[Any]] | None = None
    fallback: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not callable(self.run):
            raise InputError('A runner needs a name and a function, as in kg.Runner("cublas", run, tactics=[0, 1]).')
        if not (self.tactics is None or callable(self.tactics) or isinstance(self.tactics, list | tuple | range)):
            raise InputError(f"The tactics of {self.name} must be a list or a function, not {self.tactics!r:.80}.")

    def _configs(self, args: Args, kwargs: Kwargs) -> list[Config]:
        if self.tactics is None:
            return [{"runner": self.name}]
        given = self.tactics
        tactics = list(given(*args, **keywords_for(given, kwargs)) if callable(given) else given)
        first = [self.fallback] if tactics and self.fallback is not None else []
        return [{"runner": self.name, "tactic": tactic} for tactic in first + tactics]


class RunnersTunable(Tunable):
    def __init__(self, runners: Sequence[Runner], options: TuneOptions) -> None:
        if not (isinstance(runners, list | tuple) and runners and all(isinstance(r, Runner) for r in runners)):
            raise InputError("Pass a list of one or more kg.Runner.")
        self._runners = {runner.name: runner for runner in runners}
        if len(self._runners) < len(runners):
            raise InputError("Two runners have the same name. Stored entries go by name, so give each its own.")
        if options.default is not None:
            raise InputError("The default is the first runner's fallback. Leave default= out, and order the runners.")
        listed = {r.name: [] if callable(r.tactics) else sorted(map(text_of, r.tactics or ())) for r in runners}
        super().__init__(
            runners[0].run, [{"runner": name, "tactic": tactics} for name, tactics in listed.items()], options
        )
        self.name = " | ".join(self._runners)
        self.names = [name for name in positional_names(runners[0].run) if name != "tactic"]
        self.depends_on_arguments |= any(callable(runner.tactics) for runner in runners)

    def code(self) -> list[Any]:
        functions = [(r.run, r.tactics if callable(r.tactics) else None) for _, r in sorted(self._runners.items())]
        return [*functions, *super().code()[1:]]

    def space(self, args: Args, kwargs: Kwargs) -> Space:
        configs = [config for runner in self._runners.values() for config in runner._configs(args, kwargs)]
        if not configs:
            raise TuneError(f"No runner of {self.name} has a tactic for these arguments. Add one that takes any.")
        return Space(configs)

    def bind(self, config: Config) -> Callable[..., Any]:
        tactic = {"tactic": config["tactic"]} if "tactic" in config else {}
        return functools.partial(self._runners[config["runner"]].run, **tactic)
