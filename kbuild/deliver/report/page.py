"""The report as one HTML page that needs no other file."""

from __future__ import annotations

from pathlib import Path

import jinja2

from kbuild.deliver.report.findings import Findings
from kbuild.measure.bench.counts import TOTALS
from kbuild.plan.artifact import RESOURCES
from kbuild.recipe.cases import describe


def fill(template: str, **values: object) -> bytes:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template(template).render(values).encode(errors="replace")


def page(findings: Findings) -> bytes:
    from plotly.offline import get_plotlyjs

    from kbuild.deliver.report import charts

    library = get_plotlyjs() if findings.cards or findings.spaces or findings.sweeps else ""
    columns = {"totals": TOTALS, "resources": RESOURCES}
    return fill(
        "page.html", found=findings, charts=charts, describe=describe, library=library, **columns
    )
