"""On a GPU: the tests, compute-sanitizer, and the CUDA backend beside cuDNN, torch and mosec. Writes one report."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from datetime import date
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from benchmarks.machine import describe
from benchmarks.report import first_line, progress
from rnnserve.backends.cuda import why_unusable

PARTS = {
    "tests": ("checks", "tests"),
    "sanitizer": ("checks", "sanitizer"),
    "layers": ("layers", "measure"),
    "cells": ("cells", "measure"),
    "calls": ("calls", "measure"),
    "http": ("http", "measure"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--cells", nargs="+", choices=["gru", "lstm", "cfc"], default=["gru", "lstm", "cfc"])
    parser.add_argument("--hidden", nargs="+", type=positive, help="default: a range for each table")
    parser.add_argument("--batch", nargs="+", type=positive, help="likewise")
    parser.add_argument("--steps", type=positive, help="likewise")
    parser.add_argument("--rounds", type=positive, default=7)
    options = parser.parse_args(arguments)
    has_torch = find_spec("torch") is not None
    if has_torch:  # before CuPy, which then shares the CUDA libraries that torch was built for
        import_module("torch")
    if reason := why_unusable(0):
        sys.exit(f"This benchmark needs a GPU: {reason}.")
    if not has_torch:
        sys.exit("This benchmark needs torch: pip install torch ncps mosec")
    from benchmarks.gpu import peers

    if not peers.has_gpu():
        sys.exit("This torch cannot use the GPU; install a CUDA build of it.")
    sections, failed = ["# rnnserve on a GPU", f"{date.today()}: {peers.describe()}; {describe()}."], []
    for part in options.parts:
        progress(part)
        module, function = PARTS[part]
        try:
            text = getattr(import_module(f"benchmarks.gpu.{module}"), function)(options)
        except Exception as error:  # the other parts are still worth having
            traceback.print_exc()
            text = f"**Failed:** {first_line(error)}"
            failed.append(part)
        sections.append(f"## {part}\n\n{text}")
        options.output.write_text("\n\n".join(sections) + "\n", encoding="utf-8")  # as it goes, in case time runs out
    print(*sections, sep="\n\n")
    return int(bool(failed))


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
