"""Scripts parse what `kgauge rounds --json` writes, so it keeps every field of the version 1 sample."""

import json
from pathlib import Path

from json_fields import fields
from processes import run_kgauge

SAMPLE = Path(__file__).with_name("samples") / "rounds_v1.json"


def write_rounds(folder, target):
    (folder / "tiny.py").write_text("def bench_sum():\n    return lambda: sum(range(100))\n")
    done = run_kgauge("rounds", "tiny.py", "--rounds", 21, "--json", target, cwd=folder)
    assert done.returncode == 0, done.stderr


def test_rounds_keep_the_fields_of_version_1(tmp_path):
    write_rounds(tmp_path, "new.json")
    old, new = (json.loads(path.read_text()) for path in (SAMPLE, tmp_path / "new.json"))
    assert (new["format"], ("trimmed_avg", "elapsed_us") in fields(old["rows"])) == (old["format"], True)
    assert fields(old["rows"]) <= fields(new["rows"])
