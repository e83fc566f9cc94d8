"""`precision="int16"` beside our float32, the best float32 peer, and onnxruntime's int8 LSTM, each with its error."""

import logging
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import product
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

import rnnserve
from benchmarks import models
from benchmarks.child import call_in_child
from benchmarks.kernels import checked_calls, install_runtimes, over_best_peer
from benchmarks.machine import pin_to_one_core
from benchmarks.models import TITLES, Array, Shape
from benchmarks.options import Options
from benchmarks.report import Report, mean, progress, speedup, table, times
from benchmarks.runtimes import RUNTIMES, first_output
from benchmarks.timing import Call, best_times

_WIDE = (Shape(256, 1), Shape(512, 1), Shape(128, 32), Shape(256, 32), Shape(512, 32))


class Entry(NamedTuple):
    seconds: dict[str, float]
    errors: dict[str, float]  # the largest in any output, of "int16" and "int8"

    @property
    def gain(self) -> float:
        return self.seconds["rnnserve"] / self.seconds["int16"]


Entries = dict[tuple[str, Shape], Entry]


def measure(options: Options) -> Report:
    report = Report()
    python = install_runtimes(options, report)
    entries, missing = call_in_child(time_all, options, list(report.versions), python=python)
    report.missing |= missing
    cells, shapes = (list(dict.fromkeys(each)) for each in zip(*entries, strict=True))

    def row(title: str, among: list[Shape]) -> list[str]:
        return [title, *(text for cell in cells for text in _columns([entries[cell, each] for each in among]).values())]

    header = [f"{TITLES[cell]}: {name}" for cell in cells for name in _columns([entries[cell, shapes[0]]])]
    rows = [row(f"{shape}{' *' if shape in _WIDE else ''}", [shape]) for shape in shapes] + [row("mean of all", shapes)]
    if wide := [shape for shape in shapes if shape in _WIDE]:
        rows.append(row("mean of those with *", wide))
    report.parts.append(table(["", *header], rows))
    return report


def time_all(options: Options, peers: list[str]) -> tuple[Entries, dict[str, str]]:
    pin_to_one_core()
    cells = [cell for cell in ("gru", "lstm") if cell in options.cells] or ["gru"]
    entries, missing = Entries(), dict[str, str]()
    with tempfile.TemporaryDirectory() as folder:
        for cell, batch, hidden in product(cells, options.batch, options.widths()):
            progress(f"int16: {TITLES[cell]} {(shape := Shape(hidden, batch))}")
            path, x = models.write_onnx(Path(folder, f"{cell}.onnx"), cell, shape), shape.inputs()
            expected = models.expected_outputs(path, x)
            calls = checked_calls(path, x, expected, peers, missing)
            calls["int16"] = ours = partial(rnnserve.load(path, "cpu", 1, precision="int16").run, x)
            answer = np.array(ours().outputs)
            models.check("int16", answer, expected, 1e-3)
            errors = {"int16": float(np.abs(answer - expected).max())}
            if cell == "lstm" and "onnxruntime" in peers:  # it has no int8 GRU
                errors["int8"], calls["int8"] = min(_in_int8(path, x, expected), key=itemgetter(0))
            entries[cell, shape] = Entry(best_times(calls, options.quick, seconds=2), errors)
    return entries, missing


def _in_int8(path: Path, x: Array, expected: Array) -> Iterator[tuple[float, Call]]:
    """With a scale for each output, in 8 bits and in 7: without VNNI, sums of 8-bit weights saturate."""
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)
    for reduce_range in (False, True):
        quantize_dynamic(path, target := path.with_stem("int8"), per_channel=True, reduce_range=reduce_range)
        call = RUNTIMES["onnxruntime"](target, models.time_major(x))
        yield float(np.abs(models.batch_major(first_output(call())) - expected).max()), call


def _columns(entries: list[Entry]) -> dict[str, str]:
    """Of one cell: means of ratios, and the largest errors."""

    def error(name: str) -> str:
        return f"{max(each.errors[name] for each in entries):.0e}"

    columns = {
        "over our float32": times(mean(each.gain for each in entries)),
        "over the best peer": speedup(mean(over_best_peer(each.seconds, "int16") for each in entries)),
        "error": error("int16"),
    }
    if "int8" in entries[0].errors:
        over_int8 = mean(each.seconds["int8"] / each.seconds["int16"] for each in entries)
        columns |= {"over int8": speedup(over_int8), "int8's error": error("int8")}
    return columns
