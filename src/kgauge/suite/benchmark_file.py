"""Imports a benchmark file and lists its rows. `bench`, `rounds`, `count`, `tune` and `explain` share it."""

import importlib.machinery
import importlib.util
import itertools
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from kgauge.errors import InputError
from kgauge.suite.case import Case, Point, points_of

MAX_ROWS = 100_000
_PREFIX = "bench_"


@dataclass(frozen=True)
class BenchmarkPoint:
    """One benchmark at one combination of its parameters."""

    benchmark: str
    parameters: Point
    function: Callable[..., Any]

    @property
    def label(self) -> str:
        values = ", ".join(f"{name}={value}" for name, value in self.parameters.items())
        return f"{self.benchmark}[{values}]" if values else self.benchmark

    def build(self) -> Case:
        """Run the set-up. It raises `Skipped` for a row to leave out."""
        made = self.function(**self.parameters)
        return made if isinstance(made, Case) else Case(made)


def load_points(path: Path, keyword: str | None = None) -> list[BenchmarkPoint]:
    """The points of every `bench_*` callable in the file, whose label holds `keyword`."""
    named = {name: value for name, value in vars(_import(path)).items() if name.startswith(_PREFIX)}
    for name in (name for name, value in named.items() if isinstance(value, Case)):
        raise InputError(f"{name} in {path} is a kg.Case. Make it a function that returns one.")
    functions = {name: value for name, value in named.items() if callable(value)}
    if not functions:
        raise InputError(f"{path} has no benchmark. Define a function whose name starts with {_PREFIX}.")
    every = (BenchmarkPoint(n.removeprefix(_PREFIX), p, f) for n, f in functions.items() for p in points_of(f))
    points = list(itertools.islice(every, MAX_ROWS + 1))
    if len(points) > MAX_ROWS:
        raise InputError(f"{path} has over {MAX_ROWS:,} rows. Use fewer values on its axes.")
    points = [point for point in points if (keyword or "") in _PREFIX + point.label]
    if not points:
        raise InputError(f"No benchmark in {path} matches {keyword!r}. It has: {', '.join(functions)}.")
    return points


def _import(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"The benchmark file {path} {'is not a file' if path.exists() else 'does not exist'}.")
    # Under its own name where that is free, so that a spawned worker can import what it defines.
    name, folder = path.stem, str(path.resolve().parent)
    if not name.isidentifier() or name in sys.modules or name in sys.stdlib_module_names:
        name = "kgauge_benchmark_file"
    loader = importlib.machinery.SourceFileLoader(name, str(path.resolve()))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=loader.path))
    module.__file__ = loader.path
    if folder not in sys.path:
        sys.path.insert(0, folder)
    sys.modules[name] = module
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == loader.path]
        place = f" at line {lines[-1]}" if lines else ""
        raise InputError(
            f"The benchmark file {path} does not import{place}: {type(error).__name__}: {error}"
        ) from error
    return module
