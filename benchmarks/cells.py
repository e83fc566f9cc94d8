"""Cells written as Python loops, on one thread, beside torch and beside onnxruntime on the unrolled loop."""

import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import rnnserve
from benchmarks import models
from benchmarks.child import call_in_child
from benchmarks.environments import install
from benchmarks.machine import pin_to_one_core
from benchmarks.models import Shape
from benchmarks.options import Options
from benchmarks.report import Report, mean, microseconds, progress, speedup, table
from benchmarks.runtimes import onnxruntime_session
from benchmarks.timing import Call, best_times

_HIDDEN = 128
_BY_HAND, _BUILT_IN = "LSTM by hand", "rnnserve, from nn.LSTM"

Rows = dict[tuple[str, int], dict[str, float]]


def measure(options: Options) -> Report:
    report, environment = Report(), install("torch")
    report.versions = {name: environment.versions()[name] for name in ("torch", "onnxruntime")}
    rows: Rows = call_in_child(time_all, options, python=environment.python)
    lines, ratios = dict[str, list[str]](), dict[int, list[float | None]]()
    for (name, batch), seconds in rows.items():
        ratio = min(seconds["onnxruntime"], seconds["torch"]) / seconds["rnnserve"]
        ratios.setdefault(batch, []).append(ratio)
        lines.setdefault(name, [name]).extend([microseconds(seconds["rnnserve"]), speedup(ratio)])
    lines["mean"] = ["geometric mean", *(text for each in ratios.values() for text in ("", speedup(mean(each))))]
    header = [text for batch in ratios for text in (f"B = {batch}, µs", "against the better peer")]
    built_in = " and ".join(f"{microseconds(rows[_BY_HAND, batch][_BUILT_IN])} µs" for batch in ratios)
    report.parts += [table(["cell", *header], lines.values()), f"Exported from `nn.LSTM`, that LSTM takes {built_in}."]
    return report


def time_all(options: Options) -> Rows:
    import torch

    pin_to_one_core()
    torch.set_num_threads(1)
    logging.getLogger("rnnserve").setLevel(logging.ERROR)
    rows: Rows = {}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"), torch.no_grad():

        def ours(module: Any, name: str) -> Any:
            example = torch.from_numpy(Shape(_HIDDEN, 2).inputs())
            model = rnnserve.load(rnnserve.export(module, example, Path(folder, name)), "cpu", 1)
            if model.info()["kernels"] == "onnxruntime":
                raise RuntimeError(f"{name} was exported for onnxruntime, and not for our kernels")
            return model.run

        for name, module in hand_written_cells(Shape(_HIDDEN, 1)).items():
            run, path = ours(module.eval(), name), Path(folder, "unrolled.onnx")
            for batch in options.batch:
                progress(f"{name}, B = {batch}")
                tensor = torch.from_numpy(x := Shape(_HIDDEN, batch).inputs())
                torch.onnx.export(module, (tensor,), path, input_names=["X"], dynamo=False)
                unrolled, expected = partial(onnxruntime_session(path).run, None, {"X": x}), module(tensor).numpy()
                models.check("rnnserve", np.array(run(x).outputs), expected)
                models.check("onnxruntime", unrolled()[0], expected)
                calls: dict[str, Call] = {"rnnserve": partial(run, x), "onnxruntime": unrolled}
                calls["torch"] = partial(module, tensor)
                if name == _BY_HAND:
                    calls[_BUILT_IN] = partial(ours(torch.nn.LSTM(x.shape[2], _HIDDEN, batch_first=True), "nn"), x)
                rows[name, batch] = best_times(calls, options.quick)
    return rows


def hand_written_cells(shape: Shape) -> dict[str, Any]:
    import torch

    from tests.export import cells

    torch.manual_seed(0)
    kinds = {
        "minGRU": cells.MinGru,
        "IndRNN": cells.IndRnn,
        _BY_HAND: cells.Lstm,
        "LayerNorm-LSTM": cells.LayerNormLstm,
        "sLSTM": cells.SLstm,
        "selective scan, 16 states": cells.SelectiveScan,
        "mLSTM, 4 heads": cells.MLstm,
    }
    return {name: kind(shape.input, shape.hidden) for name, kind in kinds.items()}
