"""A CfC through `Model.run` on one thread, beside ncps on torch and its ONNX export on onnxruntime."""

import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks import models
from benchmarks.child import call_in_child
from benchmarks.environments import MissingPeerError, install
from benchmarks.machine import pin_to_one_core
from benchmarks.models import Shape
from benchmarks.options import Options
from benchmarks.report import Figure, Report, divide, first_line, microseconds, progress, speedup, table
from benchmarks.runtimes import onnxruntime_session
from benchmarks.timing import Call, best_times
from rnnserve.backends.cpu import available_variants

_PEERS = {"torch": ("ncps on torch", 10.0), "onnxruntime": ("the ONNX export of ncps on onnxruntime", 3.0)}
_MANIFEST = 'weights = "cfc.pt"\nlayers = [{ type = "cfc", mode = "default", backbone_activation = "lecun_tanh" }]\n'

Rows = dict[Shape, dict[str, float]]


def measure(options: Options) -> Report:
    report = Report()
    default, *others = available_variants()
    variants = [default, *(["avx2"] if "avx2" in others and "avx2" in options.variants else [])]
    rows: Rows = {}
    try:
        environment = install("torch")  # which also makes the model
        report.versions = {name: environment.versions()[name] for name in ("torch", "ncps", "onnxruntime")}
        rows, report.missing = call_in_child(time_all, options, variants, python=environment.python)
        report.parts.append(_table(rows, variants))
    except MissingPeerError as error:
        report.missing["torch"] = str(error)
    for variant in variants:
        for peer, (against, target) in _PEERS.items():
            ratios = [seconds[peer] / seconds[variant] for seconds in rows.values() if peer in seconds]
            mean = geometric_mean(ratios) if ratios and len(ratios) == len(rows) else None
            name, first = f"CfC, {variant}, mean of {len(rows)} shapes", variant == default
            report.figures.append(Figure(name, against, mean, target if first else None, charted=first))
    return report


def time_all(options: Options, variants: list[str]) -> tuple[Rows, dict[str, str]]:
    import torch

    pin_to_one_core()
    torch.set_num_threads(1)
    rows: Rows = {}
    missing: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as folder:
        for hidden in options.widths():
            for shape, calls in _checked_calls(Path(folder), hidden, options.batch, variants, missing):
                progress(f"CfC {shape}")
                with torch.inference_mode():
                    rows[shape] = best_times(calls, options.quick)
    return dict(sorted(rows.items(), key=lambda row: row[0].batch)), missing


def _checked_calls(
    folder: Path, hidden: int, batches: tuple[int, ...], variants: list[str], missing: dict[str, str]
) -> Iterator[tuple[Shape, dict[str, Call]]]:
    import torch
    from ncps.torch import CfC

    torch.manual_seed(0)
    example = Shape(hidden, 2)
    module = CfC(example.input, hidden).eval().requires_grad_(False)
    torch.save(module.state_dict(), folder / "cfc.pt")
    (folder / "model.toml").write_text(_MANIFEST)
    export = folder / f"{hidden}.onnx"
    try:
        with warnings.catch_warnings(action="ignore"):  # both exporters unroll the steps; this one takes seconds
            inputs, axes = (torch.from_numpy(example.inputs()),), {"X": {0: "batch"}}
            torch.onnx.export(module, inputs, export, input_names=["X"], dynamic_axes=axes, dynamo=False)
    except Exception as error:
        missing.setdefault("onnxruntime", f"the export failed: {first_line(error)}")

    for batch in batches:
        shape = Shape(hidden, batch)
        sequences = shape.inputs()
        theirs = partial(module, torch.from_numpy(sequences))
        expected = theirs()[0].numpy()
        calls: dict[str, Call] = {"torch": theirs}
        for variant in variants:
            calls[variant] = ours = partial(models.load(folder, variant=variant).run, sequences)
            models.check("rnnserve", np.array(ours().outputs), expected)
        try:
            exported = partial(onnxruntime_session(export, batch=batch).run, None, {"X": sequences})
            models.check("onnxruntime", exported()[0], expected)
            calls["onnxruntime"] = exported
        except Exception as error:
            missing.setdefault("onnxruntime", first_line(error))
        yield shape, calls


def _table(rows: Rows, variants: list[str]) -> str:
    header = ["CfC, µs", *(f"rnnserve, {variant}" for variant in variants), *_PEERS]
    return table(
        [*header, *(f"{peer} / {variants[0]}" for peer in _PEERS)],
        [
            [
                str(shape),
                *(microseconds(seconds.get(name)) for name in (*variants, *_PEERS)),
                *(speedup(divide(seconds.get(peer), seconds[variants[0]])) for peer in _PEERS),
            ]
            for shape, seconds in rows.items()
        ],
    )
