"""One terminal table per benchmark."""

from collections import defaultdict
from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from kgauge.measure.rows import Row
from kgauge.stats.location import geometric_mean


def bench_table(points: Sequence[Sequence[Row]], ran_on: str) -> Table:
    names = list(dict.fromkeys(name for rows in points for name in rows[0].parameters))
    table = Table(title=Text(f"{points[0][0].benchmark} on {ran_on}"), box=box.SIMPLE_HEAD, title_justify="left")
    for name in (*names, "entry"):
        table.add_column(Text(name))
    for name in ("median µs", "95% interval", "GB/s", "speed-up"):
        table.add_column(name, justify="right")
    speedups: dict[str, list[tuple[float, list[str]]]] = defaultdict(list)
    for rows in points:
        values = [str(rows[0].parameters.get(name, "")) for name in names]
        for row in rows:
            cells = [f"{row.status}: {row.message}"]
            if row.status == "ok" and (m := row.measurement):
                rate = f"{row.nbytes / m.median_us / 1e3:,.1f}" if row.nbytes else ""
                cells = [f"{m.median_us:,.2f}", f"{m.ci_us[0]:,.2f} to {m.ci_us[1]:,.2f}", rate]
                if first := rows[0].measurement:
                    cells.append(f"{first.median_us / m.median_us:.2f}×")
                    speedups[row.entry].append((first.median_us / m.median_us, values))
            table.add_row(*map(Text, (*values, row.entry, *cells)))
    lines = [
        f"{entry}: geometric mean {geometric_mean([s for s, _ in found]):.2f}×, "
        f"worst {min(found)[0]:.2f}× at {', '.join(min(found)[1])}"
        for entry, found in list(speedups.items())[1:]
        if len(found) > 1
    ]
    table.caption, table.caption_justify = Text("\n".join(lines)), "left"
    return table
