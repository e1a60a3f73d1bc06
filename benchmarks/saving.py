"""What saving a trace of many zones costs. It needs no GPU: `python benchmarks/saving.py [ZONES]`."""

import resource
import sys
import tempfile
import time
from pathlib import Path

from targets import target

import kgauge as kg

if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 4_000_000
    with kg.trace() as t:
        for _ in range(count):
            with kg.zone("step"):
                pass
    with tempfile.TemporaryDirectory() as folder:
        for path in (Path(folder, "run.json"), Path(folder, "run.pftrace")):
            start = time.perf_counter()
            t.save(path)
            print(f"      {path.suffix}: {time.perf_counter() - start:.1f} s, {path.stat().st_size / 1e6:.0f} MB")
        peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        target(
            f"a process that records and saves {count:,} zones stays under 1 GiB", f"{peak_mib} MiB", peak_mib < 1024
        )
        start = time.perf_counter()
        loaded = kg.load_trace(path).summary()["step"].count
        target("they are all read back", f"{loaded:,} in {time.perf_counter() - start:.1f} s", loaded == count)
