"""What an H200 recorded of benchmarks/planted.py, from `python benchmarks/profile.py --save`.

The three graphs replay CUDA faults. Of cuBLAS's instructions only the mnemonics are kept, and of ncu's columns six.
"""

import functools
import gzip
import json
from pathlib import Path

import msgspec

from kgauge.counters.analysis.kernel_profile import analysed
from kgauge.counters.analysis.occupancy import HOPPER
from kgauge.counters.source.recording import KernelRecording

STORED = json.loads(gzip.decompress((Path(__file__).parent / "counters/samples/h200_recordings.json.gz").read_bytes()))
PLANTED = [name.removesuffix(" gain") for name in STORED if name.endswith(" gain")]


@functools.cache
def recording(name):
    return msgspec.convert(STORED[name][0][0], KernelRecording, str_keys=True)


def analyse(recorded):
    return analysed(recorded, HOPPER, 132)


@functools.cache
def kernel(name):
    return analyse(recording(name))
