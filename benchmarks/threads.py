"""Two threads beside one, on a batch of 32."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import machine, models
from benchmarks.child import call_in_child
from benchmarks.fma_peak import build_fma_loop
from benchmarks.models import TITLES, Shape
from benchmarks.options import Options
from benchmarks.report import Figure, Report, microseconds, progress, speedup, table, times
from benchmarks.timing import Call, best_times
from rnnserve.backends.cpu import available_variants

_WIDTHS = (128, 256, 512)
_TARGET = 1.7


def measure(options: Options) -> Report:
    figure = partial(Figure, "Two threads, B = 32, H ≥ 128, worst shape", "one thread", target=_TARGET)
    if len(machine.cores()) < 2:
        return Report(figures=[figure(None)], missing={"a second core": "this process may use only one"})
    rows = call_in_child(time_all, options)
    ratios = {name: seconds["one"] / seconds["two"] for name, seconds in rows.items()}
    cells = [
        [
            name,
            microseconds(seconds["one"]),
            microseconds(seconds["two"]),
            speedup(ratios[name]),
            times(2 * seconds["one loop"] / seconds["two loops"]),
        ]
        for name, seconds in rows.items()
    ]
    header = ["µs", "one thread", "two threads", "speed-up", "the FMA loop's speed-up"]
    return Report([table(header, cells)], [figure(min(ratios.values(), default=None))])


def time_all(options: Options) -> dict[str, dict[str, float]]:
    rows = {}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        loop = build_fma_loop(available_variants()[0], Path(folder), 1e9)

        def two_loops() -> None:
            other = pool.submit(loop)
            loop()
            other.result()

        for cell in options.cells:
            for hidden in options.widths(_WIDTHS):
                shape = Shape(hidden, 32)
                progress(f"threads: {TITLES[cell]} {shape}")
                path, sequences = models.write_onnx(Path(folder, f"{cell}.onnx"), cell, shape), shape.inputs()
                expected = models.expected_outputs(path, sequences)
                calls: dict[str, Call] = {"one loop": loop, "two loops": two_loops}
                for name, threads in (("one", 1), ("two", 2)):
                    calls[name] = run = partial(models.load(path, threads=threads).run, sequences)
                    models.check("rnnserve", np.array(run().outputs), expected)
                rows[f"{TITLES[cell]} {shape}"] = best_times(calls, options.quick, seconds=2)
    return rows
