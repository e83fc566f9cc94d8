"""Holds a forecast of the written folder to a plain loop over the module.

Rounding grows from step to step in a chaotic model, so the two do not run side by side. The module is given the values
that were served so far, and must give the next ones.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnnserve.errors import Error, InputError, LoadError
from rnnserve.exporting.probed_module import ProbedModule
from rnnserve.exporting.verify import Trials
from rnnserve.loading.model import Model
from rnnserve.model.generation.arguments import GenerateOptions
from rnnserve.model.request.frames import find_columns

_RUNS = 3  # of the model, for one forecast
_BEFORE_WINDOW = 2  # steps of history that the server must leave out


def check_rollout(probed: ProbedModule, trials: Trials, model: Model, keys: dict[str, Any]) -> str | None:
    """Raises if the folder forecasts other numbers. Gives the reason if it makes no forecast."""
    head, first = probed.outputs[0].head, probed.inputs[0]
    if first.vocabulary_size or not first.example.is_floating_point():
        return None
    is_whole = model.info()["streamable"] and "window" not in keys
    window = 0 if is_whole else keys.get("window", probed.lengths[0])
    known = (window or probed.lengths[0]) + _BEFORE_WINDOW
    known = min(known, model.info()["max_steps"] or known)
    sample = probed.sample(probed.rows, known + _RUNS * head.horizon)
    request = trials.in_real_units(sample)
    series = request[first.name].float().reshape(*request[first.name].shape[:2], -1).clone()  # [B, T, I]
    targets = _target_columns(keys, series.shape[2])
    covariates = [column for column in range(series.shape[2]) if column not in targets]

    def part(start: int, stop: int) -> dict[str, Tensor]:
        whole = request | {first.name: series.reshape(sample[first.name].shape)}
        return {
            name: each[:, start:stop] if probed.has_steps(probed.axes[name]) else each for name, each in whole.items()
        }

    for steps in _lengths(head.horizon, window):
        options: GenerateOptions = {"steps": steps, "window": None if "window" in keys else window}
        if covariates:
            options["future"] = series[:, known : known + steps, covariates].numpy()
        try:
            generated = np.array(model.run(**trials.arguments(part(0, known), model), generate=options).generated)
            break
        except Error as error:  # a forecast that overflows may still be checked over fewer steps
            refusal = str(error).removeprefix("the model cannot generate: ")
    else:
        return refusal
    series[:, known : known + steps, targets] = torch.from_numpy(generated).float()

    # Where the last step's locations start, from the end: a module of one length gives all its steps as one.
    place = -min(head.parameters, 2) * head.horizon * len(targets)
    for fed, kept in _runs(steps, head.horizon, keys.get("last_run")):
        start = (known if keys.get("keep_state") else known + fed) - window if window else 0
        trial = trials.of_request(f"step {kept.start + 1} of a forecast", part(start, known + fed))
        values = generated[:, kept].reshape(len(generated), -1)
        if trial and (difference := trials.last_step_difference(trial, place, values)):
            raise LoadError(f"the folder does not forecast as a loop over the module does: {difference}")
    return None


def _lengths(horizon: int, window: int) -> Iterator[int]:
    """The first ends within a run, and at most a window into it: past that, darts reads values that are not served."""
    yield (_RUNS - 1) * horizon + min(horizon - horizon // 2, window or horizon)
    yield from range((_RUNS - 1) * horizon, 0, -horizon)


def _runs(steps: int, horizon: int, last_run: str | None) -> Iterator[tuple[int, slice]]:
    """For each run, how many of the forecast's values come before it, and which of them its first steps are."""
    starts = list(range(0, steps, horizon))
    fed = [*starts[:-1], max(0, steps - horizon)] if last_run else starts
    kept = fed if last_run == "darts" else starts
    return zip(fed, map(slice, kept, [*kept[1:], steps]), strict=True)


def _target_columns(keys: dict[str, Any], width: int) -> list[int]:
    """The features that the outputs are fed back into."""
    features, targets = keys.get("features"), keys.get("targets")
    if features and targets:
        with suppress(InputError):  # then the folder says why it makes no forecast
            return find_columns(features, targets, "`features`")
    return list(range(width))
