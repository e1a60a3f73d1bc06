"""Runs Python, or the kgauge command, in a new process that imports this checkout."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run_python(*arguments, env=None, cwd=None, timeout=280):
    path = os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]).rstrip(
        os.pathsep
    )
    environment = {**os.environ, "PYTHONPATH": path, "COLUMNS": "160", **(env or {})}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=timeout)


def run_kgauge(*arguments, **options):
    return run_python("-m", "kgauge", *arguments, **options)
