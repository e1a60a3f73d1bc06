"""NVTX ranges, for Nsight and other tools. They cost nothing unless such a tool is attached."""

import ctypes
import importlib.util
from pathlib import Path
from typing import Any

from kgauge import settings

_LIBRARIES = {"libnvtx3interop.so.1": "cu13/lib", "libnvToolsExt.so.1": "nvtx/lib"}  # and their folders in the wheels


def attached_library() -> Any:
    """The NVTX library, or None. A tool attaches by naming itself in NVTX's own variable before the process starts."""
    if not settings.nvtx_is_watched():
        return None
    wheels = importlib.util.find_spec("nvidia")
    roots = list(wheels.submodule_search_locations or ()) if wheels else []
    for name, folder in _LIBRARIES.items():
        for path in (*(str(Path(root, folder, name)) for root in roots), name):
            try:
                return ctypes.CDLL(path)
            except OSError:
                continue
    return None
