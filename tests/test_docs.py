"""The README's and the docs' code runs, their links lead somewhere, and the examples work."""

import re
import runpy

import pytest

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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_operator_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "operator_table.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/operator_table.py"


def test_the_demo_needs_no_torch_without_a_gpu(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('the demo must not import torch')")
    done = run_kgauge("bench", ROOT / "examples" / "swiglu.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(word in done.stdout for word in ("sim", "kgauge vector", "kgauge tma"))


def test_the_llama_example_finds_and_fuses_chains(device):
    done = run_python(ROOT / "examples" / "llama_block.py")
    assert done.returncode == 0, done.stderr[-3000:]
    assert "Fusing silu, mul" in done.stderr
    assert re.search("the fused block is (faster|slower|same|unclear)", done.stdout)
