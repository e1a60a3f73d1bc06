"""The output of `kgauge rounds`. Scripts parse the summary lines and the JSON, so both are stable."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kgauge.display.table import one_line
from kgauge.storage.formats import Format
from kgauge.suite.results import Row
from kgauge.suite.rounds import Rounds

ROUNDS = Format("kgauge-rounds", 1)
_COLUMNS = ("Host", "Device", "Orch", "Sched", "Elapsed")


def rounds_lines(row: Row, rounds: Rounds | None, device: str) -> Iterator[str]:
    yield one_line(f"== {row.label} on {device}")
    if rounds is None:
        yield one_line(f"{row.status}: {row.message}")
        return
    yield f"{'Round':>6}" + "".join(f"{f'{name} (us)':>15}" for name in _COLUMNS)
    for index, values in enumerate(rounds.rounds):
        yield f"{index:>6}" + "".join(f"{value:>15.3f}" for value in values)
    for kind, summary in (("Avg", rounds.average()), ("Trimmed Avg", rounds.trimmed_average())):
        for name, value in zip(_COLUMNS, summary or (), strict=False):
            yield f"{'' if name == 'Elapsed' else f'{name} '}{kind}: {value:.3f} us"
    if rounds.seen.other_streams:
        yield "Warning: the work uses another stream, which Device and Sched see only if the current one waits for it."


def rounds_json(environment: Mapping[str, Any], found: Sequence[tuple[Row, Rounds | None]]) -> str:
    rows = []
    for row, rounds in found:
        fields = row.head()
        if rounds is not None:
            trimmed = rounds.trimmed_average()
            fields |= {
                "rounds": [each._asdict() for each in rounds.rounds],
                "avg": rounds.average()._asdict(),
                "trimmed_avg": trimmed and trimmed._asdict(),
                "clock_error_us": rounds.clock_error_us,
                "other_streams": rounds.seen.other_streams,
            }
        rows.append(fields)
    return ROUNDS.dumps(environment=environment, rows=rows)
