import base64
import html
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

from kgauge.counters.analysis.occupancy import SmLimits
from kgauge.counters.analysis.roofs import Roofs
from kgauge.counters.analysis.verdict import Evidence, judge
from kgauge.counters.launches import Work
from kgauge.counters.metrics.overview import OVERVIEW
from kgauge.counters.results import CountedKernel, CountReport
from kgauge.explain.findings import Amount, EntryFindings, Findings, PointFindings
from kgauge.explain.page import render_page
from kgauge.explain.scope_map import BINS, scope_maps
from kgauge.measure.bench import bench

from processes import ROOT, run_kgauge

ODD_NAME = "_<script>document.title='ran'</script> $x^$ & \"\x07"
BENCHMARKS = '''
import numpy as np
import kgauge as kg

SCOPED = kg.Kernel("""#include <kgauge/scope.cuh>
extern "C" __global__ void twice(float* x) {
  KG_TRACE_KERNEL();
  KG_SCOPE("double it");
  x[blockIdx.x * 32 + threadIdx.x] *= 2;
}""", "twice")

@kg.axes(n=[64, 4096, 0], dtype=["float32", "float64"])
def bench_sum(n, dtype):
    if not n:
        kg.skip("nothing to add")
    return kg.Case({"sum": np.sum, "off by one": lambda x: x.sum() + 99, "broken": lambda x: 1 / 0},
                   args=(np.ones(n, dtype),), check=kg.close())

def bench_scoped():
    return kg.Case({"twice": lambda x: SCOPED.launch(4, 32, x)}, args=(np.zeros(128, np.float32),))
'''


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", page.partition("<body>")[2])).split())


def charts_of(page, kind):
    urls = re.findall(rf'<img class="{kind}" src="data:image/svg\+xml;base64,([^"]+)"', page)
    return [" ".join(ElementTree.fromstring(base64.b64decode(url)).itertext()) for url in urls]


def scopes(*rows):
    names = ("name", "kernel", "launch", "sm", "start_ns", "duration_ns", "instant")
    kinds = (object, object, int, int, float, float, bool)
    return {name: np.array([row[i] for row in rows], kinds[i]) for i, name in enumerate(names)}


@pytest.fixture(scope="module")
def sim_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explain")
    (folder / "suite.py").write_text(BENCHMARKS)
    done = run_kgauge("explain", "suite.py", "-o", "page.html", "--platform", "sim", cwd=folder)
    return done, (folder / "page.html").read_text()


@pytest.fixture
def gpu_page():
    """The shapes and counters are an H200's for a 4096³ bfloat16 matmul."""
    work = [Work(f"void {ODD_NAME}(int)", "kernel", 174.6, (2, 66, 1), (384, 1, 1), 168, 213_000)]
    values = dict(zip(OVERVIEW, (90.08, 0.12, 69.67, 21.09, float("nan"), 14.62, 11.99), strict=True))
    kernel = CountedKernel(work[0].name, values, "kernel", *work[0][2:7])
    counters = CountReport((kernel,), OVERVIEW, 9, "NVIDIA H200", "GH100", "cold")
    timing = bench(lambda: None, max_time_s=0.001)
    whole = EntryFindings(ODD_NAME, measurement=timing, work=work, counters=counters)
    whole.nbytes, whole.flops = Amount(180e6, "counted"), Amount(2 * 4096**3, "declared")
    whole.verdict = judge(Evidence(work, 174.6, 132, counted=counters))
    whole.scopes = scope_maps(scopes((ODD_NAME, "k", 0, 3, 0, 100, False)))
    refused = EntryFindings("other", measurement=timing, work=work, missing={"Counters": "No permission."})
    points = [PointFindings(ODD_NAME, ODD_NAME, {ODD_NAME: n}, [whole, refused]) for n in (ODD_NAME, None)]
    hopper = SmLimits(64, 32, 65536, 228 << 10, 1024)
    return render_page(Findings(ODD_NAME, "NVIDIA H200", "cuda", points, Roofs(4.243e12, 63.6e12, 795e12), hopper))


def test_without_a_gpu_the_rest_still_shows(sim_run):
    _, page = sim_run
    text = text_of(page)
    assert "Kernels, counters, rooflines and verdicts: not available." in text and "host µs (sim)" in text
    assert len(charts_of(page, "samples")) == 5 and not charts_of(page, "roofline")
    (sweep,) = charts_of(page, "sweep")
    assert "dtype=float32" in sweep and "4096" in sweep and "off by one" not in sweep
    assert "double it" in charts_of(page, "scopes")[0]


def test_failed_wrong_and_skipped_rows_are_named_and_fail_the_command(sim_run):
    done, page = sim_run
    assert done.returncode == 1, done.stderr
    for part in ("failed: ZeroDivisionError", "wrong: its result differs", "skipped: nothing to add"):
        assert part in text_of(page) and part in done.stdout


def test_a_gpu_page_has_every_part(gpu_page):
    text = text_of(gpu_page)
    for part in (
        "Bound by compute: compute is at 90% of its peak and memory at 70%.",
        "registers 168 shared memory 213,000 bytes occupancy at most 19%, set by registers",
        "Compute throughput 90% Instructions per cycle 0.12",
        "L2 hit rate n/a",
        "137,438,953,472 floating-point operations (declared)",
        "Counters: not available. No permission.",
    ):
        assert part in text
    assert 'style="width: 90.1%"' in gpu_page
    assert all(part in charts_of(gpu_page, "roofline")[0] for part in ("4,243 GB/s", "float32: 64", "cores: 795"))


def test_names_stay_text_and_nothing_is_fetched(gpu_page):
    assert "<script" not in gpu_page and ODD_NAME in text_of(gpu_page)
    assert all("_<script>" in charts_of(gpu_page, kind)[0] for kind in ("samples", "roofline", "sweep", "scopes"))
    urls = re.findall(r'(?:src|href)="([^"]*)"', gpu_page)
    assert urls and all(url.startswith(("data:", "#")) for url in urls)


def test_chromium_draws_every_chart_and_bar(gpu_page, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    # The page itself allows no script, so another one holds it in a frame and measures it.
    (tmp_path / "frame.html").write_text(f"""<meta charset="utf-8"><pre id="out"></pre>
        <iframe width="1200" height="900" srcdoc="{html.escape(gpu_page)}" onload="
          const page = this.contentDocument, bar = page.querySelector('.bar');
          const drawn = [...page.images].filter(image => image.naturalWidth > 0).length;
          const filled = Math.round(100 * bar.offsetWidth / bar.parentNode.offsetWidth);
          const tooWide = page.documentElement.scrollWidth > 1200;
          out.textContent = ['seen', drawn, filled, tooWide, page.title == 'ran'].join();
        "></iframe>""")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "frame.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    drawn, filled, too_wide, script_ran = re.search(r'"out">seen,([^<]*)', shown)[1].split(",")
    assert (int(drawn), too_wide, script_ran) == (7, "false", "false") and 88 <= int(filled) <= 92


def test_a_scope_map_counts_the_warps_inside_each_scope():
    (picture,) = scope_maps(
        scopes(
            ("load", "k", 0, 0, 1000, BINS, False),
            ("load", "k", 0, 0, 1010.5, 2, False),
            ("store", "k", 0, 2, 1100, 1, False),
            ("ready", "k", 0, 1, 1000, 0, True),
            ("load", "k", 1, 0, 9000, 50, False),
        )
    )
    assert picture.span_us == BINS / 1e3 and list(picture.warps) == ["load", "store"]
    assert picture.warps["load"][0, 9:14].tolist() == [1, 1.5, 2, 1.5, 1]
    assert np.argwhere(picture.warps["store"]).tolist() == [[2, 100]]
    assert scope_maps(scopes()) == []


@pytest.mark.parametrize(
    "output, message", [("no/page.html", "does not exist"), ("big.py", "would overwrite"), ("page.html", "Choose some")]
)
def test_bad_input_is_refused_before_anything_runs(tmp_path, output, message):
    (tmp_path / "big.py").write_text("import kgauge as kg\n@kg.axes(n=range(201))\ndef bench_a(n): raise SystemExit")
    done = run_kgauge("explain", "big.py", "-o", output, cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.gpu
def test_the_verdicts_for_a_copy_a_matmul_one_block_and_tiny_launches(monkeypatch):
    from kgauge.explain.gather import gather
    from kgauge.runtime.selection import default_platform
    from kgauge.suite.benchmark_file import load_points

    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    findings = gather("counters.py", load_points(ROOT / "benchmarks/counters.py"), default_platform())
    entries = [entry for point in findings.points for entry in point.entries]
    assert [entry.missing for entry in entries] == [{}] * 5 and not findings.missing
    assert [entry.verdict.bound for entry in entries] == ["memory", "memory", "compute", "idle SMs", "launches"]
    assert entries[2].flops == (pytest.approx(2 * 4096**3, rel=0.01), "counted")
    assert len(charts_of(render_page(findings), "roofline")) == 4
