"""The README's and the docs' code runs, their links lead somewhere, and the examples work."""

import inspect
import json
import re
import runpy
import statistics

import pytest

import kgauge as kg
from kgauge.stats.uneven import means_contradict

from processes import ROOT, run_kgauge, run_python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def runnable_blocks(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [block for block in blocks if not block.startswith("# needs a GPU")]


@pytest.mark.parametrize("page", [page for page in PAGES if runnable_blocks(page)], ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(runnable_blocks(page)))
    done = run_python("page.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)


def test_the_patterns_find_code_blocks_and_links():
    assert sum(bool(runnable_blocks(page)) for page in PAGES) >= 5
    assert len(links(ROOT / "README.md")) >= 5
    assert any(anchor for page in PAGES for _, anchor in links(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_make_bench_runs_every_benchmark_that_gives_a_figure():
    cited = {name for page in PAGES for name in re.findall(r"python benchmarks/(\w+)\.py", page.read_text())}
    recipe = re.search(r"^BENCHMARKS :=.*?\n\n", (ROOT / "Makefile").read_text(), re.MULTILINE | re.DOTALL)[0]
    assert "timers" in cited
    assert cited - set(re.findall(r"\w+", recipe)) == set()


def own_docstring(thing):
    """Not one that a class inherits, nor the signature that a dataclass or a named tuple gets in its place."""
    text = (vars(thing).get("__doc__") if isinstance(thing, type) else thing.__doc__) or ""
    return "" if text.startswith(f"{thing.__name__}(") else text


def test_every_public_name_and_method_has_a_docstring():
    public = {name: getattr(kg, name) for name in kg.__all__}
    for name, kind in [(name, kind) for name, kind in public.items() if isinstance(kind, type)]:
        for member, method in inspect.getmembers(kind, inspect.isfunction):
            if not member.startswith("_") and method.__module__.startswith("kgauge"):
                public[f"{name}.{member}"] = method
    assert "Worker.run" in public
    assert [name for name, thing in public.items() if not own_docstring(thing)] == []


def test_every_public_name_has_a_place_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES if page.parent.name == "docs")
    assert set(kg.__all__) - set(re.findall(r"\bkg\.(\w+)", manual)) == set()


def test_tritons_scopes_have_docstrings_and_a_place_in_the_manual():
    pytest.importorskip("triton")
    from kgauge.integrations import triton_scopes

    page = (ROOT / "docs" / "trace.md").read_text()
    for name in triton_scopes.__all__:
        assert getattr(triton_scopes, name).fn.__doc__ and f"scopes.{name}(" in page, name


def test_the_operator_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "operator_table.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/operator_table.py"


def test_the_demo_needs_no_torch_without_a_gpu(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('the demo must not import torch')")
    done = run_kgauge("bench", ROOT / "examples" / "swiglu.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(word in done.stdout for word in ("sim", "kgauge vector", "kgauge tma"))


SHOWING_THE_COMPARISON = """
import json, runpy, sys, kgauge as kg

def compare(*args, real=kg.compare, **options):
    eager, fused = (found := real(*args, **options)).values()
    print("figures:", json.dumps([eager.measurement.samples_us, fused.measurement.samples_us, fused.speedup_ci]))
    return found

kg.compare = compare
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def test_the_llama_example_finds_and_fuses_chains(device):
    done = run_python("-c", SHOWING_THE_COMPARISON, ROOT / "examples" / "llama_block.py")
    assert done.returncode == 0, done.stderr[-3000:]
    assert "Fused silu, mul at" in done.stderr
    eager_us, fused_us, (low, high) = json.loads(re.search("figures: (.*)", done.stdout)[1])
    verdict, speedup = re.search(r"the fused block is (\w+): ([\d.]+)× eager's speed", done.stdout).groups()
    ratio = statistics.median(eager / fused for eager, fused in zip(eager_us[::-1], fused_us[::-1], strict=False))
    assert float(speedup) == pytest.approx(ratio, rel=0.02, abs=0.01)
    assert low - 0.005 <= float(speedup) <= high + 0.005
    holds = {"faster": low > 1.01, "slower": high < 1 / 1.01, "same": low >= 1 / 1.01 and high <= 1.01}
    by_interval = next((word for word in holds if holds[word]), "unclear")
    assert verdict == by_interval or (verdict == "unclear" and means_contradict(by_interval, eager_us, fused_us, 2))
