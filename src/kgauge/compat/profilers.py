"""The private names that say whether Proton or JAX is profiling. Tried with Triton 3.6 and JAX 0.10.

Without them, such a profile is noticed only by its subscription to CUPTI, and only where torch is not imported.
"""

import sys


def proton_has_started() -> bool:
    """It stays true after a session that was finalised by its number."""
    module = sys.modules.get("triton.profiler.flags")
    return bool(getattr(getattr(module, "flags", module), "profiling_on", False))  # once a global of the module


def jax_is_profiling() -> bool:
    state = getattr(sys.modules.get("jax._src.profiler"), "_profile_state", None)
    return getattr(state, "profile_session", None) is not None
