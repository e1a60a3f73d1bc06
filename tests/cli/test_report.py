import html
import re

import pytest
import torch

import kgauge as kg

from processes import ROOT, run_python

FIXTURES = ROOT / "tests/timeline/fixtures"


def test_the_first_finding_has_its_cost_line_and_cure_in_the_text_and_on_the_page(cli, tmp_path):
    done = cli("report", FIXTURES / "h100_pageable.pftrace", "-o", "page.html")
    lines, page = done.out.splitlines(), (tmp_path / "page.html").read_text()
    assert done.status == 0 and "The GPU was busy for" in lines[0]
    assert re.match(r"1\. A copy from or to pageable memory .*: [\d.]+ ms, [\d.]+%, \d+ times", lines[2])
    assert "host.cuda()" in lines[3] and "pin_memory=True" in lines[4]
    assert "host.cuda()" in page and page.count('src="data:image/svg') == 3
    assert not re.search(r"<script|(src|href)=\"(?!data:)", page)


@pytest.mark.parametrize(
    "name", ["h100_sampled.json", "h100_v1.pftrace", "h100_torch_profiler.json.gz", "scopes_v1.json"]
)
def test_every_kind_of_trace_gets_a_page(cli, tmp_path, name):
    done = cli("report", FIXTURES / name, "--against", FIXTURES / "h100_clean.pftrace", "-o", "page.html")
    assert (done.status, "What changed" in (tmp_path / "page.html").read_text()) == (0, True), done.err


def test_against_follows_a_line_that_has_moved_and_users_text_stays_text(cli, tmp_path):
    hostile = "<script>alert(1)</script>"
    for name, first in (("old", ""), ("new", f"x.cos()  # {hostile}\n")):
        (tmp_path / f"{name}.py").write_text(code := first + "x.sin()\n")
        with kg.trace(ops=True, output=f"{name}.json"), kg.zone(hostile):
            exec(compile(code, str(tmp_path / f"{name}.py"), "exec"), {"x": torch.ones(9)})
    out = cli("report", "new.json", "--against", "old.json", "-o", "page.html").out
    assert all(re.search(row, out) for row in (r"aten::cos +0 to 1 ", r"new.py:1 +0 to 1 ", r"new.py:2 +1 to 1 "))
    page = (tmp_path / "page.html").read_text()
    assert hostile not in page and html.escape(hostile) in page


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.json"], "Cannot read"),
        (["a.json", "-o", "a.json"], "overwrite"),
        (["a.json", "a.json"], "no rank's"),
        (["a.json", "a.json", "--against", "a.json"], "one trace"),
        (["a.json", "--fuse"], "--ops"),
        ([FIXTURES / "h100_item.pftrace", "--fuse"], "must be timed there"),
    ],
)
def test_bad_input(cli, arguments, cause):
    with kg.trace(output="a.json"):
        pass
    done = cli("report", *arguments)
    assert (done.status, done.out, cause in done.err) == (2, "", True), done.err


JOB = """import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
for _ in range(6):
    time.sleep(0.25 * (dist.get_rank() == 1))
    model(torch.ones(2, 8)).sum().backward()
dist.destroy_process_group()
"""


def test_under_torchrun_each_rank_has_a_file_and_the_report_names_the_straggler(cli, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    with kg.trace(ops=True):  # builds the observer once, and not in each rank
        pass
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    command = "-m", "kgauge", "trace", "--ops", "job.py", "-o", "run.{rank}.pftrace"
    done = run_python(*launcher, *command, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr[-3000:]
    lines = cli("report", "run.0.pftrace", "run.1.pftrace", "-o", "page.html").out.splitlines()
    assert lines[0].startswith("Rank 1 is the straggler") and lines[1].endswith("at job.py:5.")
    assert "Rank 1 is the straggler" in (tmp_path / "page.html").read_text()
    assert "is rank 0, as" in cli("report", "run.0.pftrace", "run.0.pftrace").err
