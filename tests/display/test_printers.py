import html
import io
import re

import pytest

from kgauge.display.markup import MAX_HTML_ROWS, as_html, as_markdown
from kgauge.display.table import Table, clipped, interval_text
from kgauge.display.text import as_text, show


def text_cells(table):
    header, _, *body = as_text([table]).splitlines()
    return [re.split(" {2,}", line.strip()) for line in (header, *body)]


def html_cells(table):
    lines = re.findall("<tr>(.*?)</tr>", as_html([table]))
    return [[html.unescape(cell) for cell in re.findall("<t[hd]>([^<>]*)</t[hd]>", line)] for line in lines]


def markdown_cells(table):
    header, _, *body = as_markdown([table]).splitlines()
    return [[re.sub(r"\\(.)", r"\1", cell) for cell in line[2:-2].split(" | ")] for line in (header, *body)]


each_reader = pytest.mark.parametrize("cells", [text_cells, html_cells, markdown_cells])
each_printer = pytest.mark.parametrize("printer", [as_text, as_html, as_markdown])
CONTROLS = {
    "a\x1b[2Jb": r"a\x1b[2Jb",
    "a\x00\x07\x7f\x9bb": r"a\x00\x07\x7f\x9bb",
    "a\u202e\u2066b": r"a\u202e\u2066b",
    "a\ud800b": r"a\ud800b",
    "a\r\n\tb\n": "a b",
}
MARKUP = ["[red]x[/blue]", ":smile:", "<img src=x> &amp;", "a | b", "*a* _b_ `c` [d](e) $f$ @g #1 ~h~ \\", "µs × é"]


@each_reader
def test_a_column_is_dropped_only_if_it_is_empty_throughout(cells):
    table = Table(("name", "empty", "zero", "blank", "some"), [("a", "", 0, " \n", "x"), ("b", "", 0, "", "")])
    header, first, second = cells(table)
    assert (header, first, second[:2]) == (["name", "zero", "some"], ["a", "0", "x"], ["b", "0"])


@each_reader
def test_a_table_without_rows_keeps_its_columns(cells):
    assert cells(Table(("a", "b"), [])) == [["a", "b"]]


@each_reader
@pytest.mark.parametrize(("given", "shown"), [*CONTROLS.items(), *zip(MARKUP, MARKUP, strict=True)], ids=ascii)
def test_headers_and_cells_stay_text(cells, given, shown):
    assert cells(Table((given, "next"), [(given, "end")])) == [[shown, "next"], [shown, "end"]]


@each_printer
@pytest.mark.parametrize(("given", "shown"), CONTROLS.items(), ids=ascii)
def test_control_characters_in_a_line_are_spelt_out(printer, given, shown):
    assert printer([given]) == printer([shown])


def test_markup_in_a_line_stays_text():
    line = "[red]<b>*a*</b> & $x$"
    assert as_text([line]) == line
    assert "<p>[red]&lt;b&gt;*a*&lt;/b&gt; &amp; $x$</p>" in as_html([line])
    assert "mathjax_ignore" in as_html([line])
    assert as_markdown([line]) == r"\[red\]\<b\>\*a\*\</b\> \& \$x\$"


@pytest.mark.parametrize("character", "\\`*_[]<>|~&#$@!")
def test_markdown_escapes_each_of_its_characters_in_a_cell(character):
    assert as_markdown([Table(("a",), [(character,)])]).splitlines()[-1] == f"| \\{character} |"


def test_numbers_stay_aligned_right_when_a_column_before_them_is_dropped():
    table = Table(("empty", "time", "name"), [("", 1, "a"), ("", 1000, "bcde")], numeric=[1])
    assert as_markdown([table]).splitlines()[1] == "| ---: | --- |"
    assert as_text([table]).splitlines()[2:] == ["   1   a", "1000   bcde"]


@each_printer
def test_parts_keep_their_order(printer):
    assert re.findall("before|cell|after", printer(["before", Table(("a",), [("cell",)]), "after"])) == [
        "before",
        "cell",
        "after",
    ]


@pytest.mark.parametrize("extra", [0, 2])
def test_only_html_cuts_a_long_table(extra):
    table = Table(("n",), [(n,) for n in range(MAX_HTML_ROWS + extra)])
    assert len(html_cells(table)) == 1 + MAX_HTML_ROWS
    assert re.findall(r"(\d+) more rows", as_html([table])) == [str(extra)] * bool(extra)
    assert len(text_cells(table)) == len(markdown_cells(table)) == 1 + MAX_HTML_ROWS + extra


def test_an_ascii_stream_takes_any_text():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    show(["3 µs"], stream)
    stream.flush()
    assert stream.buffer.getvalue() == b"3 ?s\n"


def test_clipping_and_intervals():
    assert [clipped(text, 4) for text in ("abcd", "abcde")] == ["abcd", "abc…"]
    assert interval_text(999.994, 1234.5) == "999.99 to 1,234.50"
    assert interval_text(0, float("inf")) == "too few samples"
