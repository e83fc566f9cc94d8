"""GRU, LSTM and Elman through `Model.run` on one thread, beside the best of three runtimes."""

import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import models
from benchmarks.child import call_in_child
from benchmarks.environments import MissingPeerError, install
from benchmarks.fma_peak import build_fma_loop
from benchmarks.machine import pin_to_one_core
from benchmarks.models import TITLES, Array, Shape
from benchmarks.options import WIDTHS, Options
from benchmarks.report import Report, divide, first_line, mean, microseconds, progress, speedup, table
from benchmarks.runtimes import AVX2_ONLY, RUNTIMES, first_output
from benchmarks.timing import Call, best_times
from rnnserve.backends.cpu import available_variants

_ONE_STEP = Shape(32, 1, steps=1)  # shows the fixed cost of a call
_EXTRA_SHAPES = (Shape(100, 1), Shape(100, 32), _ONE_STEP)  # not in the means; 100 is no multiple of a vector's width
_MARKS = {"onnxruntime": "ᵒ", "openvino": "ᵛ", "tract": "ᵗ"}
_PEAK_FLOPS = 1e8


@dataclass
class Timings:
    seconds: dict[tuple[str, Shape], dict[str, float]] = field(default_factory=dict)
    peak: float = 0  # FLOP/s
    missing: dict[str, str] = field(default_factory=dict)


def measure(options: Options) -> Report:
    report = Report()
    python = install_runtimes(options, report)
    installed = list(report.versions)
    default, *others = available_variants()
    variants = [default] if "default" in options.variants else []
    if "avx2" in options.variants and "avx2" in (default, *others) and "avx2" not in variants:
        variants.append("avx2")
    found = {}
    for variant in variants:
        variables = {"RNNSERVE_CPU_KERNELS": variant} | ({} if variant == default else AVX2_ONLY)
        timings = call_in_child(time_all, options, variant, installed, python=python, variables=variables)
        report.missing |= timings.missing
        found[variant] = timings
    report.parts.append(_table(options.cells, found))
    return report


def install_runtimes(options: Options, report: Report) -> Path | None:
    """Gives their Python, and notes in `report` each one's version or why it is missing."""
    python = None
    for peer in (peer for peer in RUNTIMES if peer in options.peers):
        try:
            environment = install(peer)
            python, report.versions[peer] = environment.python, environment.versions()[peer]
        except MissingPeerError as error:
            report.missing[peer] = str(error)
    return python


def time_all(options: Options, variant: str, peers: list[str]) -> Timings:
    pin_to_one_core()
    shapes = [Shape(hidden, batch) for batch in options.batch for hidden in options.widths()]
    shapes += _EXTRA_SHAPES if options.hidden == WIDTHS and not options.quick else ()
    timings = Timings()
    with tempfile.TemporaryDirectory() as folder:
        fma_loop = build_fma_loop(variant, Path(folder), _PEAK_FLOPS)
        for cell in options.cells:
            for shape in shapes:
                progress(f"{variant}: {TITLES[cell]} {shape}")
                path = models.write_onnx(Path(folder, f"{cell}.onnx"), cell, shape)
                x = shape.inputs()
                calls = checked_calls(path, x, models.expected_outputs(path, x), peers, timings.missing)
                seconds = best_times(calls | {"peak": fma_loop}, options.quick)
                timings.peak = max(timings.peak, _PEAK_FLOPS / seconds.pop("peak"))
                timings.seconds[cell, shape] = seconds
                progress("  " + "; ".join(f"{name} {microseconds(each)} µs" for name, each in seconds.items()))
    return timings


def checked_calls(
    path: Path, sequences: Array, expected: Array, peers: list[str], missing: dict[str, str]
) -> dict[str, Call]:
    ours = partial(models.load(path).run, sequences)
    models.check("rnnserve", np.array(ours().outputs), expected)
    calls: dict[str, Call] = {"rnnserve": ours}
    for peer in peers:
        try:
            call = RUNTIMES[peer](path, models.time_major(sequences))
            models.check(peer, models.batch_major(first_output(call())), expected)
            calls[peer] = call
        except Exception as error:  # each runtime has its own
            missing.setdefault(f"{peer} on {TITLES[path.stem]}", first_line(error))
    return calls


def over_best_peer(seconds: dict[str, float], ours: str = "rnnserve") -> float | None:
    return divide(min((seconds[peer] for peer in RUNTIMES if peer in seconds), default=None), seconds[ours])


def _table(cells: tuple[str, ...], found: dict[str, Timings]) -> str:
    columns = {f"{TITLES[cell]}, {variant}": (cell, timings) for variant, timings in found.items() for cell in cells}
    cell, first = next(iter(columns.values()))
    shapes, rows = [shape for kind, shape in first.seconds if kind == cell], []
    for shape in shapes:
        ours, row = first.seconds[cell, shape]["rnnserve"], []
        for seconds in (timings.seconds[kind, shape] for kind, timings in columns.values()):
            best = min(seconds.keys() & _MARKS.keys(), key=seconds.__getitem__, default="")
            row.append(speedup(over_best_peer(seconds)) + _MARKS.get(best, ""))
        rows.append([str(shape), microseconds(ours), f"{shape.flops(cell) / ours / first.peak:.0%}", *row])
    usual = [shape for shape in shapes if shape not in _EXTRA_SHAPES]
    means = [
        mean(over_best_peer(timings.seconds[kind, shape]) for shape in usual) for kind, timings in columns.values()
    ]
    rows.insert(len(usual), ["mean of these", "", "", *map(speedup, means)])
    return table(["", f"our {TITLES[cell]}, µs", "of FMA peak", *columns], rows)
