"""A report as one self-contained page."""

import jinja2

from kgauge import __version__
from kgauge.display.table import one_line
from kgauge.explain.report import pictures
from kgauge.explain.report.changes import changes
from kgauge.explain.report.report import TraceReport


def render_report(report: TraceReport) -> str:
    # The explain page's folder holds the style that both share.
    folders = [jinja2.PackageLoader(package) for package in ("kgauge.explain.report", "kgauge.explain")]
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader(folders), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    templates.filters["one_line"] = one_line
    return templates.get_template("report.html").render(
        report=report,
        recorded=report.trace._result(),
        changes=changes(report.old, report.trace) if report.old else {},
        pictures=pictures,
        version=__version__,
    )
