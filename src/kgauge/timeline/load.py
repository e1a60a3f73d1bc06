"""`load_trace`: a saved trace, ours or torch.profiler's, as a `Trace` again."""

import codecs
import contextlib
import gzip
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from kgauge.errors import InputError, StoredDataError
from kgauge.timeline.files import recording, torch_profiler, version1
from kgauge.timeline.files.chrome import RECORDING_KEY
from kgauge.timeline.files.tracks import FORMAT_NAME, FORMAT_VERSION
from kgauge.timeline.recorded import Recorded
from kgauge.timeline.trace import FilePath, Trace

MAX_FILE_BYTES = 8 << 30
MAX_EVENT_BYTES = 1 << 30  # of a file whose events must all be parsed, and of any gzipped one, unpacked
_JSON = re.compile(rb'\s*(\{\s*["}]|\[\s*[{\]])')


class _Document(msgspec.Struct, rename={"recording": RECORDING_KEY}):
    otherData: dict[str, Any] = {}
    traceEvents: msgspec.Raw = msgspec.Raw()
    recording: bytes = b""
    deviceProperties: list[dict[str, Any]] = []
    distributedInfo: dict[str, Any] = {}


def load_trace(path: FilePath) -> Trace:
    """Read a .pftrace or .json that kgauge saved, or the JSON of torch.profiler, gzipped or not."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"load_trace needs the path of a file, but got {path!r:.80}.")
    file = Path(path)
    try:
        with _contents(file) as data:
            return Trace._holding(_from_json(data, file) if _JSON.match(data[:4096]) else _from_perfetto(data, file))
    except (gzip.BadGzipFile, *recording.DAMAGE) as error:
        raise StoredDataError(f"{file} is damaged, or is no trace: {str(error)[:200]}. Record it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error


def _refuse_past(limit: int, size: int, file: Path, what: str) -> None:
    if size > limit:
        raise StoredDataError(f"{file} is larger than {limit >> 20:,} MiB, the limit for {what}. Trace fewer steps.")


@contextlib.contextmanager
def _contents(file: Path) -> Iterator[Any]:
    if file.exists() and not file.is_file():
        raise OSError(0, "it is not a regular file")
    with open(file, "rb") as stream:
        _refuse_past(MAX_FILE_BYTES, size := file.stat().st_size, file, "a trace")
        if not size:
            raise ValueError("it is empty")
        data: Any = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        if data[:2] == b"\x1f\x8b":
            unpacked, data = gzip.GzipFile(fileobj=stream), bytearray()
            while part := unpacked.read(1 << 24):
                data += part
                _refuse_past(MAX_EVENT_BYTES, len(data), file, "a gzipped trace, unpacked")
        if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # as PowerShell saves it
            _refuse_past(MAX_EVENT_BYTES, len(data), file, "a trace in UTF-16")
            data = codecs.decode(data, "utf-16").encode()
        yield memoryview(data)[len(codecs.BOM_UTF8) * (data[:3] == codecs.BOM_UTF8) :]


def _version_of(about: dict[str, Any], file: Path) -> int:
    if about.get("format") != FORMAT_NAME or not isinstance(version := about.get("version"), int) or version < 1:
        raise ValueError(f'it does not name the format "{FORMAT_NAME}" and a version')
    if version > FORMAT_VERSION:
        raise StoredDataError(
            f"{file} has format version {version}, and this kgauge reads {FORMAT_VERSION}. Upgrade kgauge."
        )
    return version


def _from_json(data: memoryview, file: Path) -> Recorded:
    if not re.match(rb'\s*\{\s*"otherData"', data[:4096]):
        _refuse_past(MAX_EVENT_BYTES, len(data), file, "another tool's trace")
    document = msgspec.json.decode(data, type=_Document)
    is_ours = "format" in document.otherData
    if is_ours and _version_of(document.otherData, file) > 1:
        return recording.unpack(document.recording)
    if not document.traceEvents:
        raise ValueError('it has no "traceEvents"')
    _refuse_past(MAX_EVENT_BYTES, len(data), file, "a trace of version 1")
    if is_ours:
        return version1.from_chrome(document.otherData, document.traceEvents)
    return torch_profiler.read(document.traceEvents, document.deviceProperties, document.distributedInfo.get("rank"))


def _from_perfetto(data: memoryview, file: Path) -> Recorded:
    from kgauge.timeline.files import perfetto

    about = perfetto.read_about(data)
    if _version_of(about, file) > 1:
        return recording.unpack(perfetto.read_recording(data))
    _refuse_past(MAX_EVENT_BYTES, len(data), file, "a trace of version 1")
    return version1.from_perfetto(about, perfetto.packets(data))
