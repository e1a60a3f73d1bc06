"""Which kind of `Tunable` a candidate is."""

import sys
from typing import Any

from kgauge.errors import InputError
from kgauge.runtime.kernel import Kernel
from kgauge.tuner.candidates.tunables import KernelTunable, Tunable
from kgauge.tuner.options import TuneOptions


def tunable_for(candidate: Any, space: Any, options: TuneOptions) -> Tunable:
    if "triton" in sys.modules and not isinstance(candidate, Kernel):
        from kgauge.tuner.candidates.triton import adapt

        if found := adapt(candidate, space, options):
            return found
    if isinstance(candidate, Kernel):
        tunable: Tunable = KernelTunable(candidate, space, options)
    elif callable(candidate):
        tunable = Tunable(candidate, space, options)
    else:
        raise InputError(f"Cannot tune a {type(candidate).__name__}. Pass a function, a kg.Kernel or a Triton kernel.")
    if options.prune_configs_by:
        raise InputError("prune_configs_by needs a list of triton.Config. For another space, pass constraint=.")
    return tunable
