"""Checks some ways of running one layer, and then times them in turns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

FP32_TOLERANCE = 1e-4
TF32_TOLERANCE = 2e-2
WARM_UPS = 3


@dataclass(frozen=True)
class Contender:
    outputs: NDArray[Any]  # [B, T, H], from the code that is timed
    run: Callable[[], float]  # runs once, and gives the seconds that it took
    tolerance: float = FP32_TOLERANCE


class WrongAnswerError(Exception):
    pass


def median_seconds(contenders: Mapping[str, Contender], expected: NDArray[Any], rounds: int) -> dict[str, float]:
    for name, contender in contenders.items():
        error = np.abs(contender.outputs - expected).max() / max(1, np.abs(expected).max())
        if not error <= contender.tolerance:
            raise WrongAnswerError(f"{name} is off by {error:.2g}, where {contender.tolerance:g} is allowed")
    turns = [{name: contender.run() for name, contender in contenders.items()} for _ in range(WARM_UPS + rounds)]
    return {name: median(turn[name] for turn in turns[WARM_UPS:]) for name in contenders}
