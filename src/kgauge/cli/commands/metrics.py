"""`kgauge metrics`."""

import itertools
import textwrap
from typing import Annotated

import typer
from rich.console import Console

from kgauge.counters.metrics.catalog import Catalog, Metric, catalog_of, gpu_with_counters, parse_names
from kgauge.counters.metrics.overview import MEANINGS
from kgauge.cupti.profiler_host import KINDS
from kgauge.errors import InputError
from kgauge.runtime.selection import default_platform


def command(
    pattern: Annotated[str, typer.Argument(help="Part of a name or a description, or a name with * and ?.")] = "",
    chip: Annotated[str | None, typer.Option(help="A chip such as GH100. It needs no GPU and no privilege.")] = None,
    passes: Annotated[
        str | None, typer.Option(metavar="M1,M2", help="Print how many passes these metrics need.")
    ] = None,
) -> None:
    """List the hardware metrics of this GPU, or of a chip."""
    if passes is not None and pattern:
        raise InputError("Give a PATTERN or --passes, not both. Separate the metrics of --passes with commas.")
    if chip is None:
        platform, catalog = gpu_with_counters(default_platform())
        device = f"{platform.description} (cuda:{platform.device})"
    else:
        catalog, device = catalog_of(chip.strip().upper()), "none, chosen with --chip"
    if passes is not None:
        needed = catalog.schedule(parse_names(passes)).passes
        print(f"{needed} pass{'es' * (needed != 1)} on the {catalog.chip}")
        return
    found = catalog.search(pattern)
    if not found:
        guess = f" Did you mean {' or '.join(near)}?" if (near := catalog.suggest(pattern)) else ""
        raise InputError(f"No metric of the {catalog.chip} matches {pattern!r:.200}.{guess}")
    print(f"Device: {device}\nChip: {catalog.chip}")
    if not pattern:
        _print_overview(catalog)
    _print_metrics(found, Console().width)


def _print_overview(catalog: Catalog) -> None:
    print("\nThe overview (* is left out of live mode):")
    for name in catalog.overview:
        known = MEANINGS[name]
        print(f"  {name}{' *' * (name not in catalog.live_set)}\n      {known.name}: {known.meaning}")


def _print_metrics(metrics: list[Metric], width: int) -> None:
    # Metrics of one kind mostly share their sub-metrics, so each list is printed once, below those that have it.
    ordered = sorted(metrics, key=lambda metric: (KINDS.index(metric.kind), metric.sub_metrics))
    for (kind, sub_metrics), group in itertools.groupby(ordered, lambda metric: (metric.kind, metric.sub_metrics)):
        members = list(group)
        print(f"\n{kind.capitalize()} metrics ({len(members):,}):")
        for metric in members:
            print(f"  {metric.name}  [{metric.unit or 'no unit'}]  {' '.join(metric.description.split())}")
        print(textwrap.fill(" ".join(sub_metrics), width, initial_indent="  Sub-metrics: ", subsequent_indent=" " * 15))
