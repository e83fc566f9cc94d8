"""From a live PyTorch module to a model folder. Only this package imports torch, and only once `export` is called."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from rnnserve.errors import LoadError


def export(
    module: Any,
    example: Any,
    folder: str | PathLike[str],
    scaler: Any = None,
    target_scaler: Any = None,
    features: Iterable[object] | None = None,
    targets: Iterable[object] | None = None,
    labels: Iterable[object] | None = None,
    *,
    states: Mapping[str, int] | None = None,
    window: int | None = None,
    horizon: int | None = None,
    last_run: str | None = None,
    distribution: str | None = None,
    lead: Iterable[object] | None = None,
    keep_state: bool = False,
    nan_when: str | None = None,
    description: str | None = None,
    float32_inputs: bool = False,
) -> Path:
    """Write a `torch.nn.Module` to `folder`, for `rnnserve serve` or `load`, and return that path.

    `example` is a batch-first tensor, or a tuple of `forward`'s arguments. `scaler` and `target_scaler` are the fitted
    scikit-learn scalers of the first input and the first output; requests are then in real units. `features` names that
    input's columns, `targets` that output's, and `labels` its classes. `description` says in a sentence what it does.
    `float32_inputs` says that float32 holds the inputs well enough, though a column lies far from zero. `states` gives,
    for an argument of `forward` that is a state, the place of its next value among the tensors that `forward` returns;
    it is needed only where `export` asks for it. `nan_when` is for a module that refuses some inputs by giving NaN: it
    says which, and the error repeats it.

    For forecasts, `window` is the number of steps that it was trained on. It slides, unless `keep_state` says that
    only the history is cut to it. `horizon` says that the output is that many steps at once, as [horizon, targets].
    `last_run`, "darts" or "neuralforecast", ends a longer forecast as that library does, by moving its last run back.
    `distribution` is "normal" for an output of [means | deviations], or "student_t" for [df | locations | scales]; a
    `forward` that returns torch's `Normal` or `StudentT` needs none. `lead` names the covariates that are read one
    step ahead.

    The folder is compared with the module on other inputs first. Any failure is a LoadError, and writes nothing.
    """
    from rnnserve.exporting.exporter import export_module
    from rnnserve.exporting.stated import Options

    stated: dict[str, Any] = {key: text for key, text in (("description", description), ("nan_when", nan_when)) if text}
    for key, names in (("features", features), ("targets", targets), ("labels", labels), ("lead", lead)):
        if names is not None:
            stated[key] = [names] if isinstance(names, str) else list(map(str, names))
    for key, steps in (("window", window), ("horizon", horizon)):
        if steps is not None:
            if not (isinstance(steps, Integral) and int(steps) > 0):
                raise LoadError(f"`{key}` is {steps!r}; expected a whole number from 1")
            stated[key] = int(steps)
    if keep_state not in (True, False):
        raise LoadError(f"`keep_state` is {keep_state!r}; expected True or False")
    others = {"last_run": last_run, "distribution": distribution, "keep_state": bool(keep_state)}
    stated |= {key: each for key, each in others.items() if each}
    options = Options(scaler, target_scaler, stated, float32_inputs, dict(states or {}))
    export_module(module, example, Path(folder).resolve(), options)
    return Path(folder)
