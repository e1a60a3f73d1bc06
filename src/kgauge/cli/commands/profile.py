"""`kgauge profile`."""

from pathlib import Path
from typing import Annotated

import typer

from kgauge.cli import CHECK_FAILED
from kgauge.cli.options import BenchmarkFile, Keyword, PlatformName, open_platform
from kgauge.cli.outputs import Outputs
from kgauge.counters.count import check_cache
from kgauge.display.text import show
from kgauge.suite.benchmark_file import load_points
from kgauge.suite.profiles import ProfileRow, profile_parts, profile_point, profiles_json


def command(
    file: BenchmarkFile,
    keyword: Keyword = None,
    platform: PlatformName = None,
    cache: Annotated[str, typer.Option(help="cold empties L2 before each call; warm does not.")] = "cold",
    json: Annotated[Path | None, typer.Option(help="Write the profiles here as JSON; - is standard output.")] = None,
) -> None:
    """Say which lines of each benchmark's kernels are slow, why, and what to try."""
    outputs = Outputs(file, json)
    check_cache(cache)
    device = open_platform(platform).description
    rows: list[ProfileRow] = []
    try:
        with outputs.keeping_stdout_clean():
            for point in load_points(file, keyword):
                for row in profile_point(point, cache):
                    show(profile_parts(*row))
                    rows.append(row)
    finally:
        if json and rows:
            outputs.write(json, profiles_json(rows, device, cache))
    if any(row.status == "failed" for row, _ in rows):
        raise typer.Exit(CHECK_FAILED)
