"""JAX's private names. Without them, a trace does not wait for work that JAX has not queued yet."""

import sys


def is_started() -> bool:
    """Asking JAX itself would start it, and it would take most of the GPU's memory."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and getattr(bridge, "backends_are_initialized", lambda: True)()
