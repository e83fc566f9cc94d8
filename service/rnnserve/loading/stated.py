"""Adds to a model's signature what its manifest states, and what its file fixes: names, lengths and units."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rnnserve.errors import LoadError
from rnnserve.loading.manifest.file import Manifest
from rnnserve.model.head import PARAMETERS, Head
from rnnserve.model.request.frames import fold
from rnnserve.model.signature import Names, Signature, StepLimit

_MOST_VALUES = 2**28  # 1 GiB, in the shortest sequence that a model takes
_ANY_LENGTH = (
    ". An export for one length can hide its use, as in y[:, 11] or sum / sqrt(T); if the model has none, "
    "put any_length = true in a manifest"
)


class FileFacts(NamedTuple):
    steps: range | None = None  # the lengths that give an ONNX file the one that it was exported for
    scales_one_side: bool = False
    usual_steps: int | None = None  # the length that its file gives, even if it takes others


def with_stated(signature: Signature, manifest: Manifest, facts: FileFacts) -> Signature:
    is_one_sided = facts.scales_one_side if manifest.same_units is None else not manifest.same_units
    signature = replace(
        signature,
        names=Names(manifest.features, manifest.targets, manifest.labels),
        horizon=manifest.horizon,
        last_run=manifest.last_run,
        distribution=manifest.distribution,
        lead=manifest.lead,
        window=manifest.window,
        keep_state=manifest.keep_state,
        file_steps=manifest.fixed_steps or facts.usual_steps,
        nan_when=manifest.nan_when,
        same_units=not is_one_sided,
    )
    _check_head(signature)
    _check_names(signature)
    _check_target_scale(manifest)
    if facts.steps:
        signature = _limited(signature, facts.steps, "the ONNX file", _ANY_LENGTH)
    if steps := manifest.fixed_steps:
        signature = _limited(signature, range(steps, steps + 1), "its manifest (fixed_steps)")
    if steps := manifest.max_steps:
        signature = replace(signature, longest=_least(signature.longest, StepLimit(steps, "its manifest (max_steps)")))
    low, high = signature.shortest, signature.longest
    if low and high and low.steps > high.steps:
        raise LoadError(
            f"no sequence fits: {low.layer} needs at least {low.steps} steps, and {high.layer} at most {high.steps}"
        )
    if (window := manifest.window) and (limit := _broken_by(window, low, high)):
        bound = "needs at least" if limit is low else "takes at most"
        raise LoadError(f"`window` is {window}, and {limit.layer} {bound} {limit.steps} steps")
    if manifest.keep_state and not signature.streamable:
        raise LoadError(f"`keep_state` needs a model that can be streamed, and it {signature.why_not_streamable}")
    if manifest.last_run and not manifest.horizon:
        raise LoadError("`last_run` is for a model that gives several steps at once; state its `horizon` too")
    if low and low.steps * signature.input_columns > _MOST_VALUES:
        raise LoadError(f"{low.layer} needs {low.steps} steps in each sequence, which is over 1 GiB; it may be damaged")
    return signature


def _broken_by(steps: int, low: StepLimit | None, high: StepLimit | None) -> StepLimit | None:
    return low if low and steps < low.steps else high if high and steps > high.steps else None


def _limited(signature: Signature, steps: range, cause: str, advice: str = "") -> Signature:
    """Chunks of such a length would add up to a longer sequence, so it cannot be streamed."""
    low, high = StepLimit(steps[0], cause, advice), StepLimit(steps[-1], cause, advice)
    own = signature.shortest
    hint = " (see any_length)" if advice else ""
    return replace(
        signature,
        shortest=low if low.steps > (own.steps if own else 1) else own,
        longest=_least(signature.longest, high),
        why_not_streamable=signature.why_not_streamable
        or f"takes only the length that {cause} gives, {high.steps}{hint}",
    )


def _least(own: StepLimit | None, other: StepLimit) -> StepLimit:
    return own if own and own.steps <= other.steps else other


def _check_head(signature: Signature) -> None:
    head, port = Head.of(signature), signature.outputs[0]
    steps = head.horizon // head.rows  # in one vector
    if port.size % steps:
        raise LoadError(f"`horizon` is {steps}, which does not divide the {port.size} values of the model's output")
    parts = f"[{' | '.join(PARAMETERS[signature.distribution])}]"
    if port.size // steps % head.parameters:
        raise LoadError(
            f"`distribution` says that the output is {parts}, and its {port.size // steps} values for a step do not "
            f"make {head.parameters} equal parts"
        )
    axes = [size for size in port.shape if size > 1]
    if len(axes) < 2:
        return
    if signature.distribution and (len(axes) > 2 or axes[0] != steps):
        raise LoadError(
            f"the output has the shape {list(port.shape)}; with `distribution`, expected [horizon, {parts}]"
        )
    if steps > 1 and axes[0] != steps:
        raise LoadError(
            f"`horizon` is {steps}, and the output has the shape {list(port.shape)}; expected [{steps}, ...]"
        )


def _check_target_scale(manifest: Manifest) -> None:
    """Undoing a scaler moves a location, only multiplies a scale, and leaves degrees of freedom alone."""
    neutral = {None: {}, "normal": {"add": 0}, "student_t": {"add": 0, "multiply": 1}}[manifest.distribution]
    for entry in manifest.after:
        for key, nothing in neutral.items() if entry.type == "scale" else ():
            if np.size(value := entry.settings.get(key, nothing)) == 1 and np.ravel(value)[0] != nothing:
                raise LoadError(
                    f"the `{key}` of a scale in `after` would change every parameter of the `distribution`. Give it a "
                    "number for each column: only locations are added to, and degrees of freedom are not multiplied"
                )


def _check_names(signature: Signature) -> None:
    names, width = signature.names, signature.outputs[0].size
    if signature.distribution and names.labels:
        raise LoadError("`labels` name classes, and `distribution` says that the output is none; remove one")
    for name in signature.lead:
        if name not in names.features or fold(name) in map(fold, names.targets):
            raise LoadError(f"`lead` has {name!r}; expected names of `features` that are not `targets`")
    sizes = {"features": signature.input_size, "targets": Head.of(signature).targets, "labels": width}
    if names.labels and width == 1:
        if len(names.labels) != 2 or signature.ending != "sigmoid":
            raise LoadError(
                "the model gives one value, so `labels` must be two names, and the value must come from a sigmoid: "
                "the second name is for 0.5 or more. Name any other lone score in `targets`"
            )
        sizes["labels"] = 2
    for key, given in names._asdict().items():
        if given and len(given) != sizes[key]:
            side = "input" if key == "features" else "output"
            raise LoadError(f"`{key}` has {len(given)} names, and the model's {side} has {sizes[key]} values")
