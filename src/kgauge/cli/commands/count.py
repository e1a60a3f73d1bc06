"""`kgauge count`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from kgauge.cli.options import CHECK_FAILED, BenchmarkFile, Keyword, PlatformName, check_writable, open_platform
from kgauge.counters.count import check_cache
from kgauge.counters.metrics.catalog import parse_names
from kgauge.counters.metrics.device import gpu_with_counters
from kgauge.counters.metrics.overview import OVERVIEW
from kgauge.suite.benchmark_file import load_points
from kgauge.suite.count_table import count_view, legend, write_counts
from kgauge.suite.counts import count_point


def command(
    file: BenchmarkFile,
    keyword: Keyword = None,
    platform: PlatformName = None,
    metrics: Annotated[str | None, typer.Option(metavar="M1,M2", help="These, in place of the overview.")] = None,
    cache: Annotated[str, typer.Option(help="cold empties L2 before each pass; warm does not.")] = "cold",
    json: Annotated[Path | None, typer.Option(help="Write the values here as JSON.")] = None,
) -> None:
    """Read hardware counters for each kernel of each benchmark in FILE."""
    check_writable(json)
    check_cache(cache)
    names = OVERVIEW if metrics is None else parse_names(metrics)
    gpu, catalog = gpu_with_counters(open_platform(platform))
    catalog.schedule(names)
    console, rows = Console(), []
    for point in load_points(file, keyword):
        for row in count_point(point, names, cache):
            console.print(count_view(row))
            rows.append(row)
    console.print(legend(names))
    if json:
        write_counts(json, rows, gpu.description, catalog.chip)
    if any(row.status == "failed" for row in rows):
        raise typer.Exit(CHECK_FAILED)
