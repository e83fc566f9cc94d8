"""What a section found, and the Markdown that shows it."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

MISSING = "missing"


@dataclass(frozen=True)
class Figure:
    """A row of the table of targets."""

    measure: str
    against: str
    ratio: float | None  # None when it could not be measured
    target: float | None = None
    at_most: bool = False  # the ratio is a cost
    charted: bool = False

    @property
    def goal(self) -> str:
        return "" if self.target is None else f"{'≤' if self.at_most else '≥'} {self.target:g}x"

    @property
    def verdict(self) -> str:
        if self.ratio is None:
            return "**not measured**"
        if self.target is None:
            return ""
        return "met" if (self.ratio <= self.target if self.at_most else self.ratio >= self.target) else "**missed**"


@dataclass
class Report:
    parts: list[str] = field(default_factory=list)  # Markdown
    figures: list[Figure] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # a peer, and why

    def markdown(self) -> str:
        notes = [f"**Missing: {peer}** ({reason})." for peer, reason in self.missing.items()]
        return "\n\n".join([*self.parts, *notes])


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    rule = ["---" if index < text_columns else "--:" for index in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def targets_table(figures: Iterable[Figure]) -> str:
    rows = [[each.measure, each.against, times(each.ratio), each.goal, each.verdict] for each in figures]
    return table(["measure", "against", "measured", "target", ""], rows, text_columns=2)


def divide(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or denominator is None else numerator / denominator


def times(ratio: float | None) -> str:
    return MISSING if ratio is None else f"{ratio:.{1 if ratio >= 10 else 2}f}x"


def speedup(ratio: float | None) -> str:
    """A ratio to a peer, where under 1 is a loss."""
    return f"**{times(ratio)}, a loss**" if ratio is not None and ratio < 1 else times(ratio)


def microseconds(seconds: float | None) -> str:
    return MISSING if seconds is None else f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
