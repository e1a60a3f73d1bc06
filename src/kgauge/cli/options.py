"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from kgauge import settings
from kgauge.runtime.platform import Platform
from kgauge.runtime.selection import default_platform

BenchmarkFile = Annotated[Path, typer.Argument(metavar="FILE", help="A Python file with bench_* functions.")]
Keyword = Annotated[
    str | None, typer.Option("-k", help="Only rows whose label, such as swiglu[tokens=64], holds this.")
]
PlatformName = Annotated[str | None, typer.Option("--platform", help="Insist on cuda or sim.")]


def open_platform(name: str | None) -> Platform:
    if name is not None:
        settings.insist_on_platform(name)
    return default_platform()
