import dataclasses
import html
import re

import pytest
from recorded_kernels import analyse, kernel, recording

from kgauge.counters.analysis.profiles import Profile
from kgauge.explain import source_view
from kgauge.explain.findings import EntryFindings, Findings, PointFindings
from kgauge.explain.page import render_page
from kgauge.measure.bench import bench

ODD = "</code><script>alert(1)</script>"


@pytest.fixture(scope="module")
def page():
    timing = bench(lambda: None, max_time_s=0.001)
    recorded = recording("cuda_float64 fault")
    odd = analyse(dataclasses.replace(recorded, texts={"kernel.cu": {74: ODD}}))
    kernels = {"tail": kernel("cuda_tail_wave fault"), "odd": odd, "matmul": kernel("matmul")}
    entries = [EntryFindings(n, measurement=timing, profile=Profile((k,), "H200", "cold")) for n, k in kernels.items()]
    return render_page(Findings("suite.py", "H200", "cuda", [PointFindings("b", "b", {}, entries)]))


def test_the_page_leads_with_the_largest_gain_and_links_to_its_entry(page):
    lead = page[page.index('<section id="findings">') : page.index('<section id="benchmark-1">')]
    assert re.findall(r'data-code="(\w+)"', lead) == ["float64", "tail_wave"]
    assert re.findall(r'href="#([^"]+)"', lead) == ["entry-1", "entry-0"] and '<article id="entry-1"' in page
    assert "At their roof: b, matmul." in lead


def test_a_line_has_its_heat_and_its_machine_code_and_stays_text(page):
    (row,) = (
        row for row in re.findall(r'<details><summary class="row">.*?</details>', page, re.S) if html.escape(ODD) in row
    )
    assert re.search(r'<i style="width: 9\d\.\d%">', row) and "<em>float64</em>" in row and "F2F.F64.F32" in row
    assert "cooler instructions" in row and "<script" not in page


def test_a_listing_has_the_warm_lines_in_order_with_their_neighbours():
    ((file, rows),) = source_view.listing(kernel("triton_memory_latency fault"))
    numbers = [row.number for row in rows]
    assert file.endswith("planted.py") and numbers == list(range(numbers[0], numbers[-1] + 1))
    assert [row.text.split("(")[0] for row in rows if row.codes] == ["    v = tl.load"]
    ((file, rows),) = source_view.listing(kernel("matmul"))
    assert file is None and 1 < len(rows) <= source_view.MAX_LINES
