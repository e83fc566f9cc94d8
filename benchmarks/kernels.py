"""GRU, LSTM and Elman through `Model.run` on one thread, beside the best of three runtimes."""

import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks import models
from benchmarks.child import call_in_child
from benchmarks.environments import MissingPeerError, install
from benchmarks.fma_peak import build_fma_loop
from benchmarks.machine import pin_to_one_core
from benchmarks.models import TITLES, Shape
from benchmarks.options import Options
from benchmarks.report import Figure, Report, divide, first_line, microseconds, progress, speedup, table
from benchmarks.runtimes import AVX2_ONLY, RUNTIMES, first_output
from benchmarks.timing import Call, best_times
from rnnserve.backends.cpu import available_variants

_MEAN_TARGETS = {"gru": 2.0, "lstm": 1.5, "elman": 1.5}
_WORST_TARGETS = {"gru": 1.2}
_ONE_STEP = Shape(32, 1, steps=1)  # shows the fixed cost of a call; not in the means
_PEAK_FLOPS = 1e8


@dataclass
class Timings:
    seconds: dict[tuple[str, Shape], dict[str, float]] = field(default_factory=dict)
    peak: float = 0  # FLOP/s
    missing: dict[str, str] = field(default_factory=dict)


def measure(options: Options) -> Report:
    report, python = Report(), None
    peers = [peer for peer in RUNTIMES if peer in options.peers]
    for peer in peers:
        try:
            environment = install(peer)
            python, report.versions[peer] = environment.python, environment.versions()[peer]
        except MissingPeerError as error:
            report.missing[peer] = str(error)
    installed = list(report.versions)
    default, *others = available_variants()
    variants = [default] if "default" in options.variants else []
    if "avx2" in options.variants and "avx2" in (default, *others) and "avx2" not in variants:
        variants.append("avx2")
    for variant in variants:
        variables = {"RNNSERVE_CPU_KERNELS": variant} | ({} if variant == default else AVX2_ONLY)
        timings = call_in_child(time_all, options, variant, installed, python=python, variables=variables)
        report.missing |= timings.missing
        report.parts.append(_introduction(variant, variant != default, timings.peak))
        for cell in options.cells:
            rows = {shape: seconds for (kind, shape), seconds in timings.seconds.items() if kind == cell}
            report.parts.append(_table(cell, rows, peers, timings.peak))
            report.figures += _figures(cell, variant, variant == default, rows)
    return report


def time_all(options: Options, variant: str, peers: list[str]) -> Timings:
    pin_to_one_core()
    shapes = [Shape(hidden, batch) for batch in options.batch for hidden in options.widths()]
    shapes += [_ONE_STEP] if Shape(_ONE_STEP.hidden, _ONE_STEP.batch) in shapes else []
    timings = Timings()
    with tempfile.TemporaryDirectory() as folder:
        fma_loop = build_fma_loop(variant, Path(folder), _PEAK_FLOPS)
        for cell in options.cells:
            for shape in shapes:
                progress(f"{variant}: {TITLES[cell]} {shape}")
                path = models.write_onnx(Path(folder, f"{cell}.onnx"), cell, shape)
                calls = _checked_calls(path, shape, peers, timings.missing)
                seconds = best_times(calls | {"peak": fma_loop}, options.quick)
                timings.peak = max(timings.peak, _PEAK_FLOPS / seconds.pop("peak"))
                timings.seconds[cell, shape] = seconds
    return timings


def _checked_calls(path: Path, shape: Shape, peers: list[str], missing: dict[str, str]) -> dict[str, Call]:
    sequences = shape.inputs()
    expected = models.expected_outputs(path, sequences)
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


def _ratio(seconds: dict[str, float]) -> float | None:
    return divide(min((seconds[peer] for peer in RUNTIMES if peer in seconds), default=None), seconds["rnnserve"])


def _introduction(variant: str, held_back: bool, peak: float) -> str:
    text = f"### The `{variant}` kernels\n\nThe core's FMA peak at this vector width was {peak / 1e9:.0f} GFLOP/s."
    if held_back:
        text += (
            " This CPU has AVX-512, so rnnserve, OpenVINO and tract were held to AVX2 by their own switches."
            " onnxruntime has none and kept AVX-512, which counts against rnnserve wherever it is the best peer."
        )
    return text


def _table(cell: str, rows: dict[Shape, dict[str, float]], peers: list[str], peak: float) -> str:
    names = ["rnnserve", *peers]
    return table(
        [f"{TITLES[cell]}, µs", *names, "best peer / rnnserve", "share of peak"],
        [
            [
                str(shape),
                *(microseconds(seconds.get(name)) for name in names),
                speedup(_ratio(seconds)),
                f"{shape.flops(cell) / seconds['rnnserve'] / peak:.0%}",
            ]
            for shape, seconds in rows.items()
        ],
    )


def _figures(cell: str, variant: str, has_targets: bool, rows: dict[Shape, dict[str, float]]) -> list[Figure]:
    counted = [seconds for shape, seconds in rows.items() if shape != _ONE_STEP]
    ratios = [ratio for seconds in counted if (ratio := _ratio(seconds))]
    mean, worst = (geometric_mean(ratios), min(ratios)) if ratios and len(ratios) == len(counted) else (None, None)
    ran = [peer for peer in RUNTIMES if all(peer in seconds for seconds in counted)]
    against = f"the best of {', '.join(ran or RUNTIMES)}"
    name = f"{TITLES[cell]}, {variant}"
    mean_target, worst_target = (_MEAN_TARGETS[cell], _WORST_TARGETS.get(cell)) if has_targets else (None, None)
    return [
        Figure(f"{name}, mean of {len(counted)} shapes", against, mean, mean_target, charted=True),
        Figure(f"{name}, worst shape", against, worst, worst_target),
    ]
