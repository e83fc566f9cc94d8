"""rnnserve loadtest"""

import json
import sys
from dataclasses import asdict
from enum import StrEnum
from math import isfinite
from pathlib import Path
from typing import Annotated, Any

import typer

from rnnserve.errors import InputError

_THRESHOLD_MISSED, _INTERRUPTED = 3, 130


class OutputSteps(StrEnum):
    all = "all"
    last = "last"
    none = "none"


def _finite(value: float | None) -> float | None:
    if value is not None and not isfinite(value):
        raise typer.BadParameter("expected a finite number")
    return value


def _option(meaning: str, **settings: Any) -> Any:
    check = _finite if "min" in settings else None
    return typer.Option(help=meaning, callback=check, **settings)


def _load(meaning: str, least: float, most: float, metavar: str = "N") -> Any:
    return _option(meaning, min=least, max=most, metavar=metavar)


def _threshold(meaning: str, most: float | None = None) -> Any:
    return _option(f"{meaning} Exit status 3 if missed.", min=0, max=most, metavar="N")


def loadtest(
    url: Annotated[str, typer.Argument(help="The server, such as http://127.0.0.1:8000.")],
    model: Annotated[str | None, _option("The model to call, if the server has several.", metavar="NAME")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="RNNSERVE_API_KEY", help="The server's API key.")] = None,
    concurrency: Annotated[
        int | None, _load("Closed loop: requests in flight. Default: 8, or up to 256 in a sweep.", 1, 50_000)
    ] = None,
    rate: Annotated[float | None, _load("Open loop: requests a second, whatever the replies do.", 0.001, 1e7)] = None,
    max_connections: Annotated[int | None, _load("The most that --rate may open. Default: 512.", 1, 50_000)] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Rise to --concurrency or --rate; find the knee.")] = False,
    duration: Annotated[float, _load("The time measured, at each load.", 0.1, 86_400, "SECONDS")] = 10,
    warmup: Annotated[float, _load("The time before that, not measured.", 0, 86_400, "SECONDS")] = 1,
    timeout: Annotated[float, _load("The time that a request may take.", 0.001, 3600, "SECONDS")] = 10,
    processes: Annotated[int, _load("Processes that share the load.", 1, 256)] = 1,
    length: Annotated[
        str | None, _option("Steps, or a range such as 1-200. Default: 32; 1 in a stream.", metavar="T")
    ] = None,
    sequences: Annotated[int | None, _option("Sequences in a request. Default: 1.", min=1, metavar="B")] = None,
    output_steps: Annotated[OutputSteps | None, _option("The outputs to ask for. Default: all.")] = None,
    stream: Annotated[bool, typer.Option("--stream", help="Send chunks, to a stream for each connection.")] = False,
    replay: Annotated[
        Path | None, _option("Send this file's JSON body, or each line's in turn.", metavar="FILE")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw latency against throughput: .png, .svg or .pdf.")
    ] = None,
    min_rps: Annotated[float | None, _threshold("Successful requests a second.")] = None,
    max_p50_ms: Annotated[float | None, _threshold("Median latency.")] = None,
    max_p95_ms: Annotated[float | None, _threshold("95th percentile of latency.")] = None,
    max_p99_ms: Annotated[float | None, _threshold("99th percentile of latency.")] = None,
    max_error_rate: Annotated[float | None, _threshold("The share of requests that fail.", 1)] = None,
) -> None:
    """Measure a running server's throughput and latency."""
    from rnnserve.loadtest import display, workload
    from rnnserve.loadtest import plot as plotting
    from rnnserve.loadtest.figures import Thresholds
    from rnnserve.loadtest.sweep import find_knee, has_seen_enough, levelling_off, rising_loads
    from rnnserve.loadtest.tally import Load
    from rnnserve.loadtest.target import read_target
    from rnnserve.loadtest.team import start_team

    if rate and concurrency:
        raise InputError("--concurrency is a closed loop and --rate an open one; give one, or --max-connections")
    if max_connections and not rate:
        raise InputError("--max-connections goes with --rate; a closed loop has --concurrency connections")
    if replay and (length or sequences or output_steps):
        raise InputError("--replay sends the file as it is; leave out --length, --sequences and --output-steps")
    if stream and (sequences or 1) > 1:
        raise InputError("a stream is one sequence; leave --sequences out, and raise --concurrency for more streams")
    if plot:
        plotting.check_can_plot(plot)

    target = read_target(url, model, timeout, api_key)
    info = target.describe()
    if replay:
        work = workload.replay(info, stream, replay)
    else:
        work = workload.generate(info, stream, length, sequences or 1, str(output_steps or "all"))
    connections = (max_connections or 512) if rate else (concurrency or (256 if sweep else 8))
    top = Load(connections, rate, warmup, duration)
    title = f"{target.model}: {work.description}"
    print(f"{title}, to {target.url}", file=sys.stderr)

    runs = []
    with start_team(target, min(processes, connections)) as team, display.show_progress() as progress:
        team.prepare(work)
        for load in rising_loads(top) if sweep else [top]:
            figures = team.measure(load, progress)
            if figures is None:
                break
            runs.append(figures)
            if has_seen_enough(runs):
                break

    knee = find_knee(runs)
    thresholds = Thresholds(min_rps, max_p50_ms, max_p95_ms, max_p99_ms, max_error_rate)
    missed = thresholds.missed_by(levelling_off(runs) or (runs[-1] if runs else None))
    if as_json:
        results = {
            "url": target.url,
            "model": target.model,
            "workload": work.description,
            "runs": [asdict(run) for run in runs],
            "knee": knee and asdict(knee),
            "interrupted": team.interrupted,
            "missed": missed,
        }
        print(json.dumps(results, indent=2))
    else:
        notes = ["Interrupted: these are the results so far."] if team.interrupted and runs else []
        print(display.describe(runs, knee, sweep), *notes, *(f"Missed: {miss}." for miss in missed), sep="\n")
    if plot and (drawable := [run for run in runs if run.succeeded]):
        plotting.plot(plot, title, drawable, knee)
    if team.interrupted or missed:
        raise typer.Exit(_INTERRUPTED if team.interrupted else _THRESHOLD_MISSED)
