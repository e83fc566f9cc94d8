"""What one run measured, and whether that is good enough."""

from dataclasses import dataclass

import numpy as np

from rnnserve.loadtest.tally import Load, Tally

_BUSY_SHARE = 0.8  # beyond it, requests mostly queue inside the client
_HELD_BACK_SHARE = 0.01


@dataclass(frozen=True)
class Figures:
    """The field names are the keys of --json."""

    concurrency: int | None
    rate: float | None
    seconds: float
    succeeded: int
    failed: int
    error_rate: float
    errors: dict[str, int]
    error_messages: dict[str, str]
    requests_per_second: float
    steps_per_second: float
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    max_ms: float | None
    mean_batch_size: float | None
    client_busy: float
    client_limit: str | None

    @property
    def level(self) -> str:
        return str(self.concurrency) if self.rate is None else f"{self.rate:,.6g}"

    @property
    def level_name(self) -> str:
        return "concurrency" if self.rate is None else "rate"


def summarise(load: Load, seconds: float, tally: Tally, mean_batch_size: float | None) -> Figures:
    succeeded, failed = len(tally.latencies), tally.errors.total()
    p50, p95, p99, longest = percentiles_ms(tally, [50, 95, 99, 100])
    busy = max(tally.busy.values(), default=0.0)
    limit = None
    if busy > _BUSY_SHARE:
        limit = f"a load process was busy {busy:.0%} of the time; use more --processes, on cores of their own"
    elif tally.held_back > _HELD_BACK_SHARE * succeeded:
        limit = (
            f"requests had to wait for one of its {load.connections} connections, so the server saw less than the "
            "rate; lower --rate if the server is full, or raise --max-connections"
        )
    return Figures(
        concurrency=load.connections if load.rate is None else None,
        rate=load.rate,
        seconds=seconds,
        succeeded=succeeded,
        failed=failed,
        error_rate=failed / max(1, succeeded + failed),
        errors=dict(tally.errors.most_common()),
        error_messages=tally.messages,
        requests_per_second=tally.replies / seconds,
        steps_per_second=tally.steps / seconds,
        p50_ms=p50,
        p95_ms=p95,
        p99_ms=p99,
        max_ms=longest,
        mean_batch_size=mean_batch_size,
        client_busy=busy,
        client_limit=limit,
    )


def percentiles_ms(tally: Tally, ranks: list[int], latest: int = 0) -> list[float | None]:
    """Each is a latency that some request had. `latest` leaves out all but that many."""
    if not tally.latencies:
        return [None] * len(ranks)
    return [1000 * float(seconds) for seconds in np.percentile(tally.latencies[-latest:], ranks, method="inverted_cdf")]


@dataclass(frozen=True)
class Thresholds:
    min_rps: float | None = None
    max_p50_ms: float | None = None
    max_p95_ms: float | None = None
    max_p99_ms: float | None = None
    max_error_rate: float | None = None

    def missed_by(self, figures: Figures | None) -> list[str]:
        if figures is None or not figures.succeeded:
            return ["no request succeeded in the measured time"]
        missed = []
        if self.min_rps is not None and figures.requests_per_second < self.min_rps:
            missed.append(f"{figures.requests_per_second:.6g} requests a second is under --min-rps {self.min_rps:g}")
        for name in ("p50_ms", "p95_ms", "p99_ms", "error_rate"):
            value, limit = getattr(figures, name), getattr(self, f"max_{name}")
            if limit is not None and value > limit:
                missed.append(f"{value:.6g} is over --max-{name.replace('_', '-')} {limit:g}")
        return missed
