"""The trials of a run that has not finished, so that the next one resumes. It is disposable."""

import contextlib
import json
import os

import msgspec

from kgauge import settings
from kgauge.runtime.compile.cache import prune
from kgauge.tuner.trials import Trial, trial_from_json, trial_to_json

_VERSION = 1
_MAX_BYTES = 64 << 20


class Journal:
    def __init__(self, identity: str) -> None:
        self._path = settings.cache_dir() / "tuning" / "unfinished" / f"{identity}.v{_VERSION}.jsonl"
        self._descriptor: int | None = None

    def read(self) -> list[Trial]:
        """Configs come in their written form. A line that a kill has cut short is passed over."""
        trials = []
        with contextlib.suppress(OSError):
            for line in self._path.read_bytes().splitlines():
                with contextlib.suppress(ValueError, msgspec.ValidationError):
                    trials.append(trial_from_json(json.loads(line)))
        return trials

    def append(self, trial: Trial) -> None:
        with contextlib.suppress(OSError):  # without a writable cache, tuning only cannot resume
            if self._descriptor is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                prune(self._path.parent, _MAX_BYTES)
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            os.write(self._descriptor, b"\n" + json.dumps(trial_to_json(trial)).encode())

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
