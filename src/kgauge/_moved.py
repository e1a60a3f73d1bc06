"""Where the classes that released versions pickled are now. A pickle names a class by its module of the time."""

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module and the one that holds its classes today. A module that still exists keeps its own old names.
_MODULES = {
    "counters.placement": "counters.live.placement",
    "integrations.triton_autotune": "tuner.candidates.triton",
    "measure.benchmarks": "suite.case",
    "measure.checks": "verify.tolerances",
    "measure.comparison": "measure.compare",
    "pointwise": "fusion",
    "pointwise.emit": "fusion.codegen.emit",
    "pointwise.fused": "fusion.fuse",
    "pointwise.layout": "fusion.ir.layout",
    "pointwise.plan": "fusion.plan",
    "pointwise.schedules": "fusion.schedule",
    "pointwise.schedules.base": "fusion.schedule.base",
    "runtime.program": "runtime.compile.program",
    "timeline.decoding": "timeline.scopes.decoding",
    "timeline.layout": "timeline.scopes.layout",
    "timeline.summary": "timeline.analysis.summary",
    "timeline.tracing": "timeline.trace",
    "tuner.decorator": "tuner.autotune",
    "tuner.runners": "tuner.candidates.runners",
    "tuner.searching": "tuner.search.search",
    "tuner.spaces": "tuner.search.spaces",
    "tuner.tunables": "tuner.candidates.tunables",
}
_CLASSES = {  # those that have another name, or went another way than their module
    ("integrations.triton_autotune", "AutotunedKernel"): "tuner.autotune.AutotunedKernel",
    ("pointwise.plan", "Options"): "fusion.plan.FuseOptions",
    ("timeline.layout", "Layout"): "timeline.scopes.layout.BufferLayout",
    ("timeline.summary", "Entry"): "timeline.analysis.summary.SummaryRow",
}


class MovedModules:
    """An import finder that answers for the old modules."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self, is_package=True) if package == "kgauge" and old in _MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """The default module will do."""

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.partition(".")[2]

        def find(name: str) -> Any:
            place, _, name = _CLASSES.get((old, name), f"{_MODULES[old]}.{name}").rpartition(".")
            return getattr(importlib.import_module(f"kgauge.{place}"), name)

        vars(module)["__getattr__"] = find
