"""A recording as bytes: a ZIP archive of NumPy arrays, and of one JSON document that refers to them by number."""

import dataclasses
import io
import json
import math
import types
import typing
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from kgauge.cupti.activity_rows import ROW
from kgauge.timeline.analysis.gaps import CAUSES
from kgauge.timeline.analysis.summary import ScopeTotals
from kgauge.timeline.recorded import KINDS, OPERATOR, POSITION, SPAN, Recorded
from kgauge.timeline.scopes.layout import SEGMENT

MAX_BYTES = 4 << 30  # unpacked
_DOCUMENT = "recording.json"
DAMAGE = (ValueError, TypeError, LookupError, EOFError, OverflowError, RecursionError, NotImplementedError)
DAMAGE += (AttributeError, zipfile.BadZipFile, zlib.error, msgspec.MsgspecError)  # type: ignore[assignment]


def pack(recorded: Recorded) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def plain(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                with archive.open(f"{(number := len(archive.filelist))}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, value, allow_pickle=False)
                return number
            if dataclasses.is_dataclass(value):
                return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return sorted(value) if isinstance(value, frozenset) else value.item()

        archive.writestr(_DOCUMENT, json.dumps(recorded, default=plain, separators=(",", ":")))
    return buffer.getvalue()


def unpack(data: bytes) -> Recorded:
    """A damaged archive raises one of DAMAGE."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.filelist) > MAX_BYTES:
            raise ValueError(f"it would unpack to more than {MAX_BYTES >> 30} GiB")
        document = json.loads(archive.read(_DOCUMENT))
        recorded: Recorded = _built(Recorded, document, archive)
        if recorded.scope_totals is not None:
            recorded.scope_totals = _built(ScopeTotals, recorded.scope_totals, archive)
    check(recorded)
    return recorded


def _array(archive: zipfile.ZipFile, number: int) -> Any:
    with archive.open(f"{number}.npy") as member:
        np.lib.format.read_magic(member)
        shape, by_columns, dtype = np.lib.format.read_array_header_1_0(member)
        return np.frombuffer(member.read(), dtype, math.prod(shape)).reshape(shape, order="F" if by_columns else "C")


_hints: dict[Any, dict[str, Any]] = {}


def _built(kind: Any, value: Any, archive: zipfile.ZipFile) -> Any:
    """`value` as the type `kind`. msgspec would refuse a name with a lone surrogate, and arrays."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind in (int, str, bool, float, Any):
        if kind is not Any and not isinstance(value, (int, float) if kind is float else kind):
            raise TypeError(f"{value!r:.40} stands where a value of type {kind.__name__} belongs")
        return value
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _built(parts[0], value, archive)
    if origin is dict:
        return {parts[0](key): _built(parts[1], item, archive) for key, item in value.items()}
    if origin is tuple and parts[-1] is not Ellipsis:
        return tuple(_built(part, item, archive) for part, item in zip(parts, value, strict=True))
    if origin in (list, tuple, frozenset):
        return origin(_built(parts[0], item, archive) for item in value)
    if origin is not None:
        return _array(archive, value)
    hints = _hints.get(kind) or _hints.setdefault(kind, typing.get_type_hints(kind))
    fields = value if isinstance(value, Mapping) else dict(zip(hints, value, strict=True))
    return kind(**{name: _built(hints[name], item, archive) for name, item in fields.items()})


def check(recorded: Recorded) -> None:
    """That each array has its type, and that each index points at something."""

    def require(what: str, rows: Any, dtype: Any, **counts: int) -> None:
        fits = rows.dtype == dtype and rows.ndim == 1
        if not (fits and all(((rows[name] >= 0) & (rows[name] < count)).all() for name, count in counts.items())):
            raise ValueError(f"its {what} do not fit together")

    for spans in (recorded.zones, recorded.ranges):
        require("zones", spans.rows, SPAN, name=len(spans.names))
    for found in recorded.activity.values():
        require("activity records", found.rows, ROW, label=len(found.labels), kind=len(KINDS))
    for launch in recorded.launches:
        require("scopes", launch.decoded.warps, SEGMENT)
        launch.start_ns(0) + launch.decoded.duration_ns + launch.decoded.scope + launch.decoded.depth
    if (operators := recorded.operators) is not None:
        texts = dict.fromkeys(("name", "overload", "inputs", "outputs"), len(operators.texts))
        require("operators", operators.rows, OPERATOR, site=len(operators.sites), **texts)
        for positions in (operators.calls, operators.stalls):
            require("lines", positions, POSITION, site=len(operators.sites))
        if not operators.sites or {site.doing for site in operators.sites} - {"", *CAUSES}:
            raise ValueError("its lines do not fit together")
    samples = recorded.samples
    if samples.times_ns.shape[1:] != (2,) or samples.values.shape != (len(samples.times_ns), len(samples.metrics)):
        raise ValueError("its samples do not fit together")
