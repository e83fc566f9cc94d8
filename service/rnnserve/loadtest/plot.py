"""Latency against throughput, as a picture."""

import os
from pathlib import Path

from rnnserve.errors import Error, InputError
from rnnserve.loadtest.figures import Figures

_SUFFIXES = (".png", ".svg", ".pdf")
_LINES = (("p99", "#d55e00"), ("p95", "#e69f00"), ("p50", "#0072b2"))


def check_can_plot(path: Path) -> None:
    """Called before the run, so that a long one is not wasted."""
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise Error("--plot needs matplotlib; install it with: pip install 'rnnserve[plot]'") from None
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"--plot is {path}; expected a name that ends in {', '.join(_SUFFIXES)}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"--plot is {path}, which cannot be written; check that its folder exists")


def plot(path: Path, title: str, runs: list[Figures], knee: Figures | None) -> None:
    """Every run must have a success."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    figure = Figure(figsize=(8, 5), dpi=130, layout="constrained")
    axes = figure.subplots()
    throughputs = [run.requests_per_second for run in runs]
    for name, colour in _LINES:
        latencies = [getattr(run, f"{name}_ms") for run in runs]
        axes.plot(throughputs, latencies, color=colour, marker="o", markersize=5, label=name)
        for run, latency in zip(runs, latencies, strict=True):
            point = (run.requests_per_second, latency)
            if run.client_limit:
                axes.plot(*point, "o", color=colour, markerfacecolor="white", markersize=5)
            if name == "p50":
                axes.annotate(run.level, point, xytext=(6, -9), textcoords="offset points", fontsize=8, color=colour)
    if any(run.client_limit for run in runs):
        axes.plot([], [], "o", color="grey", markerfacecolor="white", markersize=5, label="the client was the limit")
    if knee:
        label = f"knee: {knee.level_name} {knee.level}"
        axes.axvline(knee.requests_per_second, color="grey", linestyle="--", linewidth=1, label=label, zorder=1)
    axes.set_title(title, parse_math=False)
    axes.set_xlabel(f"successful requests a second (points are labelled with their {runs[0].level_name})")
    axes.set(ylabel="latency, ms", yscale="log", xlim=(0, 1.1 * max(throughputs) or 1))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    try:
        figure.savefig(path)
    except OSError as error:
        raise Error(f"{path}: cannot write the plot: {error.strerror}") from None
