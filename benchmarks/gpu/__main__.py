"""Measures the CUDA backend beside torch.nn.GRU and LSTM on cuDNN, and the ncps CfC. Prints Markdown."""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import rnnserve
from benchmarks.gpu import ours
from benchmarks.gpu.contest import WrongAnswerError, median_seconds
from benchmarks.gpu.results import Row, markdown
from benchmarks.machine import describe
from benchmarks.report import progress
from rnnserve.backends.cuda import why_unusable

WIDTHS = {"gru": (64, 128, 256, 512, 1024), "lstm": (64, 96, 256, 512, 1024), "cfc": (32, 64)}
_HOST_ROUNDS = 3  # the CPU takes seconds over the largest shapes


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--cells", nargs="+", choices=list(WIDTHS), default=list(WIDTHS))
    parser.add_argument("--hidden", nargs="+", type=positive, help="default: a range for each cell")
    parser.add_argument("--batch", nargs="+", type=positive, default=[1, 32, 256])
    parser.add_argument("--steps", type=positive, default=256)
    parser.add_argument("--rounds", type=positive, default=20)
    options = parser.parse_args(arguments)
    has_torch = find_spec("torch") is not None
    if has_torch:  # before CuPy, which then shares the CUDA libraries that torch was built for
        import_module("torch")
    if reason := why_unusable(0):
        sys.exit(f"This benchmark needs a GPU: {reason}.")
    if not has_torch:
        sys.exit("This benchmark needs torch: pip install torch ncps")
    from benchmarks.gpu import peers

    if not peers.has_gpu():
        sys.exit("This torch cannot use the GPU; install a CUDA build of it.")
    notes, rows = [f"{peers.describe()}; {describe()}."], list[Row]()
    for cell in options.cells:
        if cell == "cfc" and find_spec("ncps") is None:
            notes.append("**Missing: cfc** (pip install ncps).")
            continue
        for hidden in options.hidden or WIDTHS[cell]:
            try:
                rows += _measure(cell, hidden, options)
            except (WrongAnswerError, rnnserve.Error) as error:
                sys.exit(f"{cell}, H = {hidden}: {error}")
    print(*notes, markdown(rows, options.steps), sep="\n\n")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _measure(cell: str, hidden: int, options: argparse.Namespace) -> Iterator[Row]:
    from benchmarks.gpu import peers

    with tempfile.TemporaryDirectory() as folder:
        layer = peers.make_layer(cell, hidden, Path(folder))
        models = {device: rnnserve.load(folder, device) for device in ("cuda", "cpu")}
    for batch in options.batch:
        progress(f"{cell}, H = {hidden}, B = {batch}")
        x = np.random.default_rng(0).standard_normal((batch, options.steps, hidden), np.float32)
        expected = peers.expected_outputs(layer, x)
        on_device = {"rnnserve": ours.on_device(models["cuda"], x), **peers.contenders(layer, x)}
        device_seconds = median_seconds(on_device, expected, options.rounds)
        del on_device  # its device memory
        host_to_host = {device: ours.host_to_host(model, x) for device, model in models.items()}
        host_seconds = median_seconds(host_to_host, expected, min(options.rounds, _HOST_ROUNDS))
        yield Row(cell, hidden, batch, models["cuda"].info()["kernels"], device_seconds, host_seconds)


if __name__ == "__main__":
    main()
