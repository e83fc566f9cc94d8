"""Times calls in turns, so that a noisy moment falls on all of them alike."""

import gc
import math
from collections.abc import Callable, Mapping
from time import perf_counter

Call = Callable[[], object]

_TURN_SECONDS = 0.01  # long enough for small weights to come back into cache


def best_times(calls: Mapping[str, Call], quick: bool, seconds: float = 1.0) -> dict[str, float]:
    """Each call's best time in seconds, over at least five rounds and about `seconds` in all."""
    best = dict.fromkeys(calls, math.inf)
    rounds_left, deadline = (1, 0.0) if quick else (5, perf_counter() + seconds)
    gc.disable()
    try:
        while rounds_left > 0 or perf_counter() < deadline:
            rounds_left -= 1
            for name, call in calls.items():
                best[name] = min(best[name], _turn(call))
    finally:
        gc.enable()
    return best


def _turn(call: Call) -> float:
    best, end = math.inf, perf_counter() + _TURN_SECONDS
    while (start := perf_counter()) < end or best == math.inf:
        call()
        best = min(best, perf_counter() - start)
    return best
