"""Time, explain, tune and fuse GPU kernels. Only the names that this package itself exports are public."""

import importlib
import sys
from pathlib import Path
from typing import Any

from kgauge._moved import MovedModules

__version__ = "0.1.0"

# __init__.pyi is the one list of public names. Type checkers read it as it is; here each name loads on first use,
# so that `import kgauge` loads no framework and no CUDA library.
_IMPORTS = [line.split() for line in Path(__file__).with_suffix(".pyi").read_text().splitlines() if " import " in line]
_MODULES = {name: module for _, module, _, name, *_ in _IMPORTS}
# A star import must not need an optional framework.
__all__ = sorted(_MODULES.keys() - {"torch_backend"})
sys.meta_path.append(MovedModules())


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'kgauge' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*_MODULES, "__version__"]
