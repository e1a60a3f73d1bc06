"""`kg.autotune`, and what it gives."""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from sys import modules
from types import MethodType
from typing import Any

from kgauge.compat.torch import DYNAMO
from kgauge.errors import InputError
from kgauge.runtime.bounded import BoundedDict
from kgauge.tuner.candidates.choice import tunable_for
from kgauge.tuner.candidates.runners import Runner, RunnersTunable
from kgauge.tuner.candidates.signatures import Reader, make_reader, pattern_of
from kgauge.tuner.candidates.tunables import Args, Kwargs, Tunable
from kgauge.tuner.options import gather_options
from kgauge.tuner.resolver import Policy, Resolver
from kgauge.tuner.search.spaces import SpaceLike
from kgauge.tuner.session import current_session, remembering
from kgauge.tuner.trials import TuneResult
from kgauge.tuner.values import Config, label_of, text_of

MAX_SIGNATURES = 8192
# triton.autotune's own timing and caching, which kgauge replaces.
_SUPERSEDED = ("warmup", "rep", "use_cuda_graph", "do_bench", "cache_results")

Bound = tuple[Callable[..., Any], Config]


def _no_reader(args: Args, kwargs: Kwargs) -> None:
    return None


class Autotuned:
    """Call it as the candidate, without the tuned parameters."""

    def __init__(self, tunable: Tunable, policy: Policy) -> None:
        self.__setstate__((tunable, policy))
        self.__name__ = self._resolver.name  # making the resolver reports bad options now, not at the first call
        if callable(tunable.candidate) and not isinstance(tunable, RunnersTunable):
            functools.update_wrapper(self, tunable.candidate, updated=())

    def __setstate__(self, state: tuple[Tunable, Policy]) -> None:
        """It must not look inside the tunable, which may be only half unpickled."""
        self._tunable, self._policy = state
        self._read: Reader = _no_reader
        self._readers: BoundedDict[Hashable, Reader] = BoundedDict(64)
        self._hits: BoundedDict[Hashable, Bound] = BoundedDict(MAX_SIGNATURES)
        self._stand_ins: BoundedDict[Hashable, Bound] = BoundedDict(MAX_SIGNATURES)
        self._bound: BoundedDict[str, Bound] = BoundedDict(256)
        remembering.add(self)
        self._forced: Bound | None = None
        self._last: Bound | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if DYNAMO in modules and modules["torch"].compiler.is_dynamo_compiling():
            # A graph break, since Dynamo would compile the tuner itself. A custom operator avoids it.
            return modules["torch"].compiler.disable(self.__call__)(*args, **kwargs)
        try:
            bound = self._hits[self._read(args, kwargs)]
        except (KeyError, RuntimeError):  # torch raises the second for a tensor without strides
            bound = None
        self._last = bound = bound or self._find(args, kwargs)
        return bound[0](*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        # Its state comes second, so that a function can refer to its own decorated name.
        return object.__new__, (type(self),), (self._tunable, self._policy)

    @functools.cached_property
    def _resolver(self) -> Resolver:
        resolver = Resolver(self._tunable, self._policy)
        resolver.on_new_entry = self._stand_ins.clear
        return vars(self).setdefault("_resolver", resolver)  # type: ignore[no-any-return]  # threads get the same one

    def __repr__(self) -> str:
        return f"<autotuned {self._resolver.name}>"

    @property
    def best_config(self) -> Any:
        """The config of the latest call; None before the first."""
        return self._last and dict(self._last[1])

    @property
    def last_result(self) -> TuneResult | None:
        """The latest tuning run of this function in this process."""
        return self._resolver.last_result

    def config_for(self, *args: Any, **kwargs: Any) -> Config:
        """The config that a call would run. It tunes if the call would."""
        return dict(self._find(args, kwargs)[1])

    @contextlib.contextmanager
    def forced(self, config: Mapping[str, Any]) -> Iterator[None]:
        """For tests: inside the block every call, from any thread, runs `config`."""
        before, self._forced = self._forced, self._bind(dict(config))
        self._hits.clear()
        try:
            yield
        finally:
            self._forced = before

    def each_config(self, *args: Any, **kwargs: Any) -> Iterator[Config]:
        """For tests: forces each config or tactic that is valid for these arguments, for one turn of a loop."""
        space, allows = self._tunable.space(args, kwargs), self._tunable.constraint(args, kwargs)
        for config in map(space.config, space.in_order()):
            if allows is None or allows(config):
                with self.forced(config):
                    yield config

    def _forget_calls(self) -> None:
        self._hits.clear()
        self._stand_ins.clear()

    def _bind(self, config: Config) -> Bound:
        text = text_of(config)
        try:
            return self._bound.get(text) or self._bound.put(text, (self._tunable.bind(config), config))
        except KeyError as error:
            raise InputError(f"{label_of(config)} is not a config of {self._resolver.name}.") from error

    def _signature(self, args: Args, kwargs: Kwargs) -> Hashable:
        pattern, rule = pattern_of(args, kwargs), self._resolver.rule
        read = self._readers.get(pattern) or self._readers.put(pattern, make_reader(self._tunable, rule, args, kwargs))
        try:
            signature = read(args, kwargs)
        except RuntimeError:
            read = self._readers.put(pattern, make_reader(self._tunable, rule, args, kwargs, inline=False))
            signature = read(args, kwargs)
        self._read = read
        return signature

    def _find(self, args: Args, kwargs: Kwargs) -> Bound:
        if self._forced:
            return self._forced
        signature, session = self._signature(args, kwargs), current_session()
        serving = session is None and self._policy.on_miss != "tune"
        if bound := self._hits.get(signature) or (self._stand_ins.get(signature) if serving else None):
            return bound
        config, settled = self._resolver.resolve(args, kwargs)
        bound = self._bind(config)
        if settled or serving:
            (self._hits if settled else self._stand_ins).put(signature, bound)
        return bound


class AutotunedKernel(Autotuned):
    """Launched as `kernel[grid](...)`, with the attributes that `triton.heuristics` and callers expect."""

    _tunable: Any  # a TritonKernel, whose module needs Triton

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.__call__, grid=grid)

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        return self.warmup(*args, grid=grid, **kwargs) if warmup else self(*args, grid=grid, **kwargs)

    def warmup(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Compile every config, and launch none."""
        space = self._tunable.shortlist(args, kwargs)
        args = tuple(map(modules["triton"].runtime.MockTensor.wrap_dtype, args))  # a dtype may stand for a tensor
        return [self._tunable.compile(space.config(point), args, kwargs) for point in space.in_order()]

    @property
    def fn(self) -> Any:
        return self._tunable.candidate

    @property
    def arg_names(self) -> list[str]:
        return list(self._tunable.names)

    @property
    def configs(self) -> list[Any]:
        listed: list[Any] = self._tunable.listed
        return listed

    @property
    def best_config(self) -> Any:
        """The `triton.Config` of the latest launch."""
        return self._last and self._tunable.original(self._last[1])


def autotune(
    space: SpaceLike | None = None,
    key: Sequence[str] | Callable[..., Any] | None = None,
    *,
    buckets: Any = None,
    name: str | None = None,
    version: str | int | None = None,
    on_miss: str = "tune",
    store: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Callable[[Any], Autotuned]:
    """Tune a function, a Triton kernel or a `kg.Kernel` for each new key, and keep the results on disk.

    It takes `kg.tune`'s options and `triton.autotune`'s. `on_miss` is "tune", or says what a miss does outside
    `with kg.tuning():`: "default", "nearest" or "error". docs/tune.md has the rest.
    """
    space = options.pop("configs", None) if space is None else space
    if space is None or callable(space):
        raise InputError('autotune needs a space, as in @kg.autotune({"BLOCK": [64, 128]}).')
    if options.pop("post_hook", None):
        raise InputError("post_hook is not needed, since kgauge restores the arguments itself. Leave it out.")
    policy = Policy(key=key, buckets=buckets, name=name, version=version, on_miss=on_miss, store=store)
    gathered = gather_options({option: value for option, value in options.items() if option not in _SUPERSEDED})
    listed = list(space) if isinstance(space, Iterator) else space

    def decorate(candidate: Any) -> Autotuned:
        tunable = tunable_for(candidate, listed, gathered)
        return (AutotunedKernel if tunable.takes_grid else Autotuned)(tunable, policy)

    return decorate


def autotune_runners(runners: Sequence[Runner], **options: Any) -> Autotuned:
    """One operation that runs the best pair of runner and tactic for each key. It takes `autotune`'s options."""
    names = ("key", "buckets", "name", "version", "on_miss", "store")
    policy = Policy(**{name: options.pop(name) for name in names if name in options})
    return Autotuned(RunnersTunable(runners, gather_options(options)), policy)
