"""Cells written as Python loops, with their data on the GPU, beside torch running the loop."""

import tempfile
import warnings
from argparse import Namespace
from pathlib import Path

import torch

import rnnserve
from benchmarks.cells import hand_written_cells
from benchmarks.gpu import ours, peers
from benchmarks.gpu.contest import median_seconds
from benchmarks.gpu.results import Row, markdown
from benchmarks.models import Shape
from benchmarks.report import progress


def measure(options: Namespace) -> str:
    hidden, rows = options.hidden[0] if options.hidden else 128, []
    example = Shape(hidden, 2).inputs()[:, : options.steps]
    _, steps, inputs = example.shape
    for name, module in hand_written_cells(Shape(hidden, 1)).items():
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            path = rnnserve.export(module.eval(), torch.from_numpy(example), Path(folder, "cell"))
            model, layer = rnnserve.load(path, "cuda"), peers.like_a_layer(module)
        for batch in options.batch or (1, 32, 256):
            progress(shape := f"{name}, B = {batch}")
            x = Shape(hidden, batch).inputs()[:, :steps]
            contenders = {"rnnserve": ours.on_device(model, x), **peers.on_device(layer, x)}
            seconds = median_seconds(contenders, peers.expected_outputs(layer, x), options.rounds)
            rows.append(Row(shape, model.info()["kernels"], {name: each / steps for name, each in seconds.items()}))
    return f"{inputs}→{hidden}, T = {steps}, with the data on the GPU: µs a step, by CUDA events.\n\n{markdown(rows)}"
