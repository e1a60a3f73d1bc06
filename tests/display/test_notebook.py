import html
import re

import numpy as np

import kgauge as kg
from kgauge.counters.metrics.overview import DRAM_READ

NAME = "<img src=x> & $y$"


def rows(page):
    assert "<img" not in page
    lines = re.findall(r"<tr>(.*?)</tr>", page, re.DOTALL)
    header, *body = ([html.unescape(cell) for cell in re.findall(r"<t[hd]>(.*?)</t[hd]>", line)] for line in lines)
    return [dict(zip(header, cells, strict=True)) for cells in body]


def test_a_measurement_says_that_it_ran_on_sim():
    m = kg.bench(np.sin, (np.ones(1000),), max_time_s=0.01)
    (row,) = rows(m._repr_html_())
    assert row["median µs"] == f"{m.median_us:,.2f}" and "rate" not in row and "sim" in m._repr_html_()


def test_a_wrong_entry_of_a_comparison_has_no_speedup():
    entries = {NAME: np.sin, "same": np.sin, "other": np.cos}
    first, same, other = rows(kg.compare(entries, (np.ones(100),), check=kg.close(), max_time_s=0.01)._repr_html_())
    assert (first["entry"], first["verdict"]) == (NAME, "baseline") and same["speed-up"].endswith("×")
    assert (other["verdict"], other["speed-up"]) == ("wrong", "")


def test_a_long_count_report_is_cut_and_says_so():
    kernels = (kg.CountedKernel(NAME, {DRAM_READ: 4096.0}, duration_us=2),) * 53
    page = kg.CountReport(kernels, (DRAM_READ,), 1, "H100", "GH100", "cold")._repr_html_()
    assert (
        rows(page) == [{"kernel": NAME, "Time (µs)": "2.00", "DRAM read (bytes)": "4,096"}] * 50
        and "3 more rows" in page
    )


def test_a_tuning_result_puts_the_winner_first():
    def candidate(x, way):
        if way == "broken":
            raise ValueError(NAME)
        return x + 1

    found = rows(kg.tune(candidate, {"way": ["plain", "broken"]}, (np.ones(8),))._repr_html_())
    assert [(row["way"], row["status"]) for row in found] == [("plain", "best"), ("broken", "failed")]
    assert NAME in found[1]["message"]


def test_a_trace_summary_lists_zones():
    with kg.trace() as t, kg.zone(NAME):
        pass
    assert [(row["kind"], row["name"], row["count"]) for row in rows(t.summary()._repr_html_())] == [
        ("zone", NAME, "1")
    ]


def test_a_plan_shows_its_tiles():
    plan = kg.fuse(lambda x: x + 1, schedule="tma").plan(np.zeros(2048, np.float32), target="H100")
    (row,) = rows(plan._repr_html_())
    assert (row["schedule"], row["TMA domain"], row["TMA tile"]) == ("tma", "4 × 512", "4 × 256")
