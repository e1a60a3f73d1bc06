"""Arguments and options that several commands share."""

import os
from pathlib import Path
from typing import Annotated

import typer

from kgauge import settings
from kgauge.errors import InputError
from kgauge.runtime.platform import Platform
from kgauge.runtime.selection import default_platform

CHECK_FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

BenchmarkFile = Annotated[Path, typer.Argument(metavar="FILE", help="A Python file with bench_* functions.")]
Keyword = Annotated[
    str | None, typer.Option("-k", help="Only rows whose label, such as swiglu[tokens=64], holds this.")
]
PlatformName = Annotated[str | None, typer.Option("--platform", help="Insist on cuda or sim.")]


def open_platform(name: str | None) -> Platform:
    if name is not None:
        settings.insist_on_platform(name)
    return default_platform()


def check_writable(*paths: Path | None) -> None:
    """Refuse an output path before the run, not after it."""
    for path in paths:
        if path is None:
            continue
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a directory.")
        if not path.resolve().parent.is_dir():
            raise InputError(f"Cannot write {path}: its directory does not exist.")
        if not os.access(path if path.exists() else path.resolve().parent, os.W_OK):
            raise InputError(f"Cannot write {path}: permission denied.")
