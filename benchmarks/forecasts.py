"""10,000 series from CSV to CSV: `rnnserve run --horizon`, beside pandas with neuralforecast's `predict`."""

import logging
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from statistics import median
from timeit import timeit
from typing import Any

import numpy as np

import rnnserve
from benchmarks.child import ROOT, call_in_child
from benchmarks.environments import install
from benchmarks.options import Options
from benchmarks.report import Report, speedup, table
from rnnserve.backends.cpu import usable_cores

ROWS, WINDOW, HORIZON, HIDDEN = 200, 56, 28, 64
OURS, COMMAND = "rnnserve", "`rnnserve run`, with its start-up"
PEER_BATCHES = {"neuralforecast": None, "neuralforecast, in batches of 1,024": 1024}
_TRAINER = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def measure(options: Options) -> Report:
    environment, threads = install("neuralforecast"), str(usable_cores())
    variables = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
    seconds = call_in_child(time_all, options, sys.executable, python=environment.python, variables=variables)
    rows = [
        [name, f"{each:.2f}", speedup(each / seconds[OURS]) if name in PEER_BATCHES else ""]
        for name, each in seconds.items()
    ]
    versions = {name: environment.versions()[name] for name in ("neuralforecast", "torch", "pandas")}
    return Report([table(["", "seconds", "rnnserve is faster by"], rows)], versions)


def time_all(options: Options, own_python: str) -> dict[str, float]:
    import pandas as pd

    from rnnserve.tables.model import TableModel
    from rnnserve.tables.options import Options as TableOptions
    from rnnserve.tables.run import run_table

    sys.executable = own_python  # for the process that runs onnxruntime, which must find this build of rnnserve
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        given, ours, theirs = (Path(name, each) for each in ("in.csv", "ours.csv", "theirs.csv"))
        series = _series(200 if options.quick else 10_000)
        series.to_csv(given, index=False)
        fitted = _fit(series[: 32 * ROWS])
        folder = _export(fitted, Path(name))
        model = rnnserve.load(folder, "cpu")
        asked = TableOptions(group_by=["unique_id"], time=["ds"], horizon=HORIZON)

        def run() -> None:
            with tempfile.TemporaryDirectory() as scratch:
                run_table(TableModel(model.signature, model.backend.advance), given, asked, ours, Path(scratch))

        def predict(batch_size: int | None) -> None:
            net = fitted.models[0]
            net.valid_batch_size = batch_size or net.batch_size
            fitted.predict(pd.read_csv(given, parse_dates=["ds"])).to_csv(theirs, index=False)

        flags = ["--group-by=unique_id", "--time=ds", f"--horizon={HORIZON}", "--device=cpu", "-o", ours]
        command = list(map(os.fspath, [own_python, "-m", "rnnserve", "run", folder, given, *flags]))
        players: dict[str, Callable[[], object]] = {
            OURS: run,
            **{label: partial(predict, size) for label, size in PEER_BATCHES.items()},
            COMMAND: partial(subprocess.run, command, check=True, capture_output=True),
        }
        for play in players.values():
            play()
        _check(pd.read_csv(ours), pd.read_csv(theirs))
        rounds = [
            {label: timeit(play, number=1) for label, play in players.items()} for _ in range(1 if options.quick else 5)
        ]
    return {label: median(each[label] for each in rounds) for label in players}


def _series(count: int) -> Any:
    import pandas as pd

    rng, days = np.random.default_rng(0), np.arange(ROWS)
    values = rng.uniform(20, 500, (count, 1)) * (
        1 + 0.2 * np.sin(2 * np.pi * days / 7) + rng.normal(0, 0.05, (count, ROWS))
    )
    names, dates = [f"store{at:05}" for at in range(count)], pd.date_range("2025-01-01", periods=ROWS)
    return pd.DataFrame(
        {"unique_id": np.repeat(names, ROWS), "ds": np.tile(dates, count), "y": values.ravel().round(2)}
    )


def _fit(series: Any) -> Any:
    from neuralforecast import NeuralForecast
    from neuralforecast.models import LSTM

    sizes = {"encoder_hidden_size": HIDDEN, "decoder_hidden_size": HIDDEN}
    net = LSTM(HORIZON, WINDOW, max_steps=5, num_lr_decays=1, accelerator="cpu", **sizes, **_TRAINER)
    (fitted := NeuralForecast([net], "D")).fit(series)
    return fitted


def _export(fitted: Any, scratch: Path) -> Path:
    """Runs the recipe as the manual prints it."""
    import torch

    section = (ROOT / "docs/recipes.md").read_text(encoding="utf-8").partition("### neuralforecast")[2]
    recipe = section.partition("```python\n")[2].partition("```")[0]
    with chdir(scratch):
        exec(recipe, {"fitted": fitted, "rnnserve": rnnserve, "torch": torch, "nn": torch.nn})
    return scratch / "models/lstm"


def _check(ours: Any, theirs: Any) -> None:
    if not ours[["unique_id", "ds"]].equals(theirs[["unique_id", "ds"]]):
        raise RuntimeError("the two forecasts have different series or dates")
    if not np.allclose(ours.y, theirs.LSTM, rtol=1e-4, atol=0):
        raise RuntimeError("the two forecasts differ")
