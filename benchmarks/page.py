"""Writes results between the markers of docs/performance.md, and redraws its chart."""

import json
import platform
import re
from dataclasses import asdict
from datetime import date
from importlib.metadata import version
from pathlib import Path

from benchmarks import machine
from benchmarks.chart import draw
from benchmarks.report import Figure, Report, targets_table

# Each section keeps its figures in a comment, so that one can be measured again without the others.
_RECORD = re.compile(r"<!-- figures (.*?) -->")


def publish(page: Path, section: str, report: Report) -> None:
    hardware = machine.describe()
    versions = {"rnnserve": version("rnnserve"), "Python": platform.python_version()} | report.versions
    software = ", ".join(f"{name} {number}" for name, number in versions.items())
    record = {"hardware": hardware, "figures": [asdict(figure) for figure in report.figures]}
    body = (
        f"{report.markdown()}\n\nMeasured on {date.today()}: {hardware}, {platform.system()}; {software}.\n\n"
        f"<!-- figures {json.dumps(record)} -->"
    )
    text = _replace(page.read_text(encoding="utf-8"), section, body)

    records = [json.loads(found) for found in _RECORD.findall(text)]
    figures = [Figure(**figure) for record in records for figure in record["figures"]]
    machines = "; ".join(dict.fromkeys(record["hardware"] for record in records))
    summary = f"{targets_table(figures)}\n\nHardware: {machines}."
    if charted := [figure for figure in figures if figure.charted]:
        chart = page.with_suffix(".svg")
        chart.write_text(draw(charted, machines), encoding="utf-8")
        summary = f"![rnnserve's speed as a multiple of each peer's]({chart.name})\n\n{summary}"
    page.write_text(_replace(text, "summary", summary), encoding="utf-8")


def _replace(text: str, section: str, body: str) -> str:
    start, end = f"<!-- {section}:start -->", f"<!-- {section}:end -->"
    before, _, rest = text.partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"the page has no {start} followed by {end}")
    return f"{before}{start}\n\n{body}\n\n{end}{after}"
