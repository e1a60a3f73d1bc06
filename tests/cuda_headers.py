"""Flags for the C files that tests build against NVTX."""

from pathlib import Path

from kgauge.runtime.compile import toolkit


def nvtx_flags():
    folders = toolkit.header_dirs()
    own_wheel = Path(folders[0]).parents[1] / "nvtx/include"  # in CUDA 12
    return [f"-I{path}" for path in (*folders, own_wheel)]
