"""CuPy's table of default generators. Tried with CuPy 14. Without it, timing and tuning advance them."""

import sys
from typing import Any


def default_generators() -> dict[int, Any]:
    """By device. CuPy makes a new one where it finds none. Empty if CuPy is not loaded."""
    return getattr(sys.modules.get("cupy.random._generator"), "_random_states", {})
