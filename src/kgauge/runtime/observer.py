"""The seam through which a trace sees, and may replace, the launches of users' and fused kernels."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from kgauge.runtime.compile.program import Program
from kgauge.runtime.platform import Function, LaunchConfig, Platform


class Launch(NamedTuple):
    platform: Platform
    program: Program
    function: Function  # `program`, loaded
    config: LaunchConfig
    arguments: Sequence[bytes]
    stream: int

    def run(self) -> None:
        self.function.launch(self.config, self.arguments, self.stream)


class LaunchObserver(Protocol):
    def launch(self, launch: Launch) -> None:
        """Carry out `launch`: by `launch.run()`, or with another build of its program."""


current: LaunchObserver | None = None
"""Set by a trace while it records. It applies to all threads."""


def dispatch(launch: Launch) -> None:
    if (watching := current) is None:
        launch.run()
    else:
        watching.launch(launch)
