"""Triton kernels and lists of `triton.Config`, so that `kg.autotune` can replace `triton.autotune`."""

import concurrent.futures
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import triton

from kgauge.compat import triton as compat
from kgauge.errors import InputError, TuneError
from kgauge.runtime.arrays.libraries import current_stream, gpu_libraries, view_of
from kgauge.runtime.arrays.nested import arrays_in
from kgauge.tuner.candidates.arguments import by_name
from kgauge.tuner.candidates.sources import source_of
from kgauge.tuner.candidates.tunables import Args, Kwargs, Tunable, compile_pool
from kgauge.tuner.options import TuneOptions
from kgauge.tuner.search.spaces import Space
from kgauge.tuner.values import Config, text_of

_COMPILER_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")
_PRUNING = ("early_config_prune", "perf_model", "top_k")


class TritonLauncher(Tunable):
    """A function in a program that uses Triton. Its space may be a list of `triton.Config`."""

    def __init__(self, candidate: Any, space: Any, options: TuneOptions) -> None:
        self.listed = list(space) if _lists_configs(space) else []
        self._pruning = dict(options.prune_configs_by or {})
        if self._pruning and (not self.listed or self._pruning.keys() - set(_PRUNING)):
            raise InputError(f"prune_configs_by takes {', '.join(_PRUNING)}, and needs a list of triton.Config.")
        self.candidate, self._originals = candidate, dict[str, Any]()
        if isinstance(options.default, triton.Config):
            options = dataclasses.replace(options, default=self._plain(options.default))
        super().__init__(candidate, [self._plain(config) for config in self.listed] if self.listed else space, options)

    def _plain(self, config: Any) -> Config:
        """A function gets only the compiler's options that it has parameters for."""
        values = {n: v for n, v in config.all_kwargs().items() if n in config.kwargs or self._takes_option(n)}
        self._originals[text_of(values)] = config
        return values

    def _takes_option(self, name: str) -> bool:
        return self.accepts(name)

    def original(self, config: Config) -> Any:
        options = {name: value for name, value in config.items() if name in _COMPILER_OPTIONS}
        made = triton.Config({name: value for name, value in config.items() if name not in options}, **options)
        return self._originals.get(text_of(config), made)

    def code(self) -> list[Any]:
        hooks = dict.fromkeys(config.pre_hook for config in self.listed if config.pre_hook)
        return [*super().code(), *self._pruning.values(), *hooks]

    def _early(self, args: Args, kwargs: Kwargs) -> list[Any]:
        if not (prune := self._pruning.get("early_config_prune")):
            return self.listed
        if not (configs := list(prune(list(self.listed), by_name(self.names, args, {}), **kwargs))):
            raise TuneError(f"early_config_prune has left no config of {self.name}. It must keep at least one.")
        return configs

    def _space_of(self, configs: Sequence[Any]) -> Space:
        plain = [self._plain(config) for config in configs]
        default = self.declared.config(self.declared.default)
        return Space(plain, default if default in plain else None)

    def space(self, args: Args, kwargs: Kwargs) -> Space:
        return self._space_of(self._early(args, kwargs)) if self._pruning.get("early_config_prune") else self.declared

    def shortlist(self, args: Args, kwargs: Kwargs) -> Space:
        if not (model := self._pruning.get("perf_model")):
            return self.space(args, kwargs)
        top_k, configs = self._pruning.get("top_k", 1.0), self._early(args, kwargs)
        count = max(1, int(len(self.listed) * top_k) if isinstance(top_k, float) and top_k <= 1 else int(top_k))
        named = by_name(self.names, args, kwargs)
        best = sorted(configs, key=lambda config: model(**named, **config.all_kwargs()))[:count]
        space = self._space_of(configs)
        return Space([space.config(space.default), *map(self._plain, best)])

    def bind(self, config: Config) -> Callable[..., Any]:
        call, names = self._call(config), self.names
        if not (hook := getattr(self._originals.get(text_of(config)), "pre_hook", None)):
            return call

        def hooked(*args: Any, **kwargs: Any) -> Any:
            hook({**by_name(names, args, kwargs), **config})
            return call(*args, **kwargs)

        return hooked

    def _call(self, config: Config) -> Callable[..., Any]:
        return functools.partial(self.candidate, **config)

    def build_all(
        self, configs: Sequence[Config], args: Args, kwargs: Kwargs, rehearse: Callable[[Config], None]
    ) -> list[BaseException | None]:
        if not self.compiles and len(configs) > 1 and self._launches_triton():
            _compile_by_rehearsal(configs, rehearse)
        return super().build_all(configs, args, kwargs, rehearse)

    def _launches_triton(self) -> bool:
        return "triton" in source_of([self.candidate]).packages and not triton.knobs.runtime.interpret

    def reducers(self) -> dict[type, Callable[[Any], Any]]:
        return {triton.JITFunction: _reduce_kernel}


class TritonKernel(TritonLauncher):
    launch_options = launch_keywords = ("grid",)
    takes_grid = True

    def __init__(self, candidate: Any, space: Any, options: TuneOptions) -> None:
        super().__init__(candidate, space or [triton.Config({})], options)
        inner = candidate
        while hasattr(inner, "fn"):
            inner = inner.fn
        self.name, self.names, self.compiles = inner.__name__, list(candidate.arg_names), True

    def _takes_option(self, name: str) -> bool:
        return True

    def accepts(self, name: str) -> bool:
        return name in self.names

    def refuse_conflicts(self, args: Args, kwargs: Kwargs) -> None:
        if "grid" not in kwargs and "grid" not in self.options.launch:
            raise InputError(f"{self.name} needs a grid. Launch it as {self.name}[grid](...), or give kg.tune grid=.")
        super().refuse_conflicts(args, kwargs)

    def _call(self, config: Config) -> Callable[..., Any]:
        return functools.partial(self.candidate.run, warmup=False, **self.options.launch, **config)

    def build(self, config: Config, args: Args, kwargs: Kwargs) -> None:
        super().build(config, args, kwargs)
        # Python 3.11's parser can raise SystemError when threads share it. The trial then compiles the config.
        with _on_device_of(args, kwargs), contextlib.suppress(SystemError):
            self._compile(config, args, kwargs)

    def _compile(self, config: Config, args: Args, kwargs: Kwargs) -> None:
        self.candidate.run(*args, **{**self.options.launch, **kwargs}, warmup=True, **config)

    def _is_compiled(self, config: Config, args: Args, kwargs: Kwargs) -> bool:
        with compat.compiling_through(_Refusing()) as works, contextlib.suppress(_StillCompiling, Exception):
            if works and not self.options.build:
                self._compile(config, args, kwargs)
                return True
        return False

    def build_all(
        self, configs: Sequence[Config], args: Args, kwargs: Kwargs, rehearse: Callable[[Config], None]
    ) -> list[BaseException | None]:
        kernel = self.candidate
        while not isinstance(kernel, triton.JITFunction) and hasattr(kernel, "fn"):
            kernel = kernel.fn
        if isinstance(kernel, triton.JITFunction):  # threads would race to make its cache, and lose kernels
            compat.make_device_cache(kernel)
        # Starting threads takes longer than a whole race, so those that have nothing to do are not started.
        due = [at for at, config in enumerate(configs) if not self._is_compiled(config, args, kwargs)]
        errors = dict(zip(due, super().build_all([configs[at] for at in due], args, kwargs, rehearse), strict=True))
        return [errors.get(at) for at in range(len(configs))]


@contextlib.contextmanager
def _on_device_of(args: Args, kwargs: Kwargs) -> Iterator[None]:
    """A new thread starts on device 0, and Triton compiles for the current one."""
    with contextlib.ExitStack() as stack:
        for array in arrays_in((args, dict(kwargs)))[:1]:
            if (device := view_of(array).device) > 0:
                stack.enter_context(gpu_libraries([array])[0].use_stream(current_stream(device), device))
        yield


class _StillCompiling(BaseException):
    """Leaves a launcher at the first kernel that it would have to wait for."""


class _Deferring:
    """Takes the place of Triton's `AsyncCompileMode`, which lets only `warmup` calls go on without their kernel."""

    def __init__(self, pool: concurrent.futures.Executor) -> None:
        self._pool = pool
        self.jobs: dict[Any, tuple[concurrent.futures.Future[Any], list[Callable[[Any], None]]]] = {}

    def submit(self, key: Any, compile_kernel: Callable[[], Any], keep: Callable[[Any], None]) -> None:
        if key not in self.jobs:
            self.jobs[key] = self._pool.submit(compile_kernel), []
        self.jobs[key][1].append(keep)
        raise _StillCompiling


class _Refusing:
    def submit(self, *job: Any) -> None:
        raise _StillCompiling


def _compile_by_rehearsal(configs: Sequence[Config], rehearse: Callable[[Config], None]) -> None:
    """Compile the kernels that a launcher asks for side by side. Whatever fails here, its trial meets again."""
    pool, waiting = compile_pool(), list(configs)
    with contextlib.ExitStack() as stack:
        stack.callback(pool.shutdown, cancel_futures=True)
        if not stack.enter_context(compat.compiling_through(mode := _Deferring(pool))):
            return
        for _ in range(8):  # one pass for each kernel that a launcher calls in turn
            stopped: list[Config] = []
            for tried, config in enumerate(waiting):
                if tried == 3 and not stopped:  # compiled already, it seems, and rehearsing takes time too
                    break
                try:
                    rehearse(config)
                except _StillCompiling:
                    stopped.append(config)
            compiled = [(job.result(), keeps) for job, keeps in mode.jobs.values() if job.exception() is None]
            for kernel, keeps in compiled:
                while keeps:
                    keeps.pop()(kernel)
            if len(compiled) < len(mode.jobs) or not (waiting := stopped):
                return


def _reduce_kernel(kernel: Any) -> tuple[Any, ...]:
    names = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata")
    return functools.partial(triton.JITFunction, **{name: getattr(kernel, name) for name in names}), (kernel.fn,)


def _lists_configs(space: Any) -> bool:
    return isinstance(space, list | tuple) and bool(space) and all(isinstance(c, triton.Config) for c in space)


def adapt(candidate: Any, space: Any, options: TuneOptions) -> Tunable | None:
    if isinstance(candidate, triton.runtime.Autotuner):
        raise InputError("This kernel is under triton.autotune already. Replace that decorator, or pass its .fn.")
    if isinstance(candidate, triton.runtime.KernelInterface) or type(candidate).__name__ == "InterpretedFunction":
        return TritonKernel(candidate, space if isinstance(space, Mapping) else list(space), options)
    return TritonLauncher(candidate, space, options) if callable(candidate) else None
