"""The README's chart, as plain SVG: a bar for each ratio, growing from 1x on a log scale."""

import math
from collections.abc import Sequence
from html import escape
from itertools import groupby

from benchmarks.report import Figure, times

_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 800, 300, 720, 88, 22
_INK, _FAINT, _GRID, _WIN, _LOSS = "#1f2328", "#59636e", "#d8dee4", "#2f7bd9", "#d1432f"


def draw(figures: Sequence[Figure], hardware: str) -> str:
    values = [value for figure in figures for value in (figure.ratio, figure.target) if value]
    low, high = math.floor(math.log2(min([1, *values]))), math.ceil(math.log2(max([2, *values])))

    def x(ratio: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (math.log2(ratio) - low) / (high - low), 1)

    rows, y = [], _TOP
    peers = list(dict.fromkeys(figure.against for figure in figures))
    for against, group in groupby(
        sorted(figures, key=lambda each: peers.index(each.against)), lambda each: each.against
    ):
        rows.append(_text(16, y + 15, f"Against {against}", 'font-weight="600"'))
        y += _ROW
        for figure in group:
            rows.append(_text(28, y + 15, figure.measure))
            if figure.ratio:
                start, end = sorted((x(1), x(figure.ratio)))
                colour = _WIN if figure.ratio >= 1 else _LOSS
                rows.append(f'<rect x="{start}" y="{y + 3}" width="{end - start:.1f}" height="15" fill="{colour}"/>')
            if figure.target:
                rows.append(f'<path d="M{x(figure.target)} {y + 1}v19" stroke="{_INK}" stroke-width="2"/>')
            rows.append(_text(_WIDTH - 16, y + 15, times(figure.ratio), 'text-anchor="end" font-weight="600"'))
            y += _ROW
        y += 4

    grid = []
    for tick in (2.0**power for power in range(low, high + 1)):
        grid.append(f'<path d="M{x(tick)} {_TOP + _ROW - 2}V{y}" stroke="{_FAINT if tick == 1 else _GRID}"/>')
        grid.append(_text(x(tick), y + 16, f"{tick:g}x", f'text-anchor="middle" fill="{_FAINT}"'))
    size = f'width="{_WIDTH}" height="{y + 30}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {_WIDTH} {y + 30}" fill="{_INK}"'
        ' font-family="Helvetica, Arial, sans-serif" font-size="13">',
        f'<rect {size} rx="6" fill="#fff"/>',
        _text(16, 30, "rnnserve's speed as a multiple of each peer's, on one core", 'font-size="17" font-weight="600"'),
        _text(16, 52, f"{hardware}. Same weights, float32, measured in turns.", f'fill="{_FAINT}"'),
        _text(16, 70, "Log scale. Blue is faster, red is slower; a black mark is the target.", f'fill="{_FAINT}"'),
        *grid,
        *rows,
        "</svg>\n",
    ]
    return "\n".join(lines)


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(words, quote=False)}</text>'
