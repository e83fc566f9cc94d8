"""Puts a model's layers in the order they run, and refuses a graph that is not a chain."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rnnserve.errors import LoadError
from rnnserve.formats.keras.config import SAVE_AGAIN, Config
from rnnserve.formats.keras.refusals import check_servable
from rnnserve.formats.keras.weights import layer_path

MODELS = ("Sequential", "Functional", "Model")

_ONLY_CHAINS = "only a chain can be served, in which each layer takes just the output of the one before it"
_OWN_STATE = "Recurrent state needs no input or output of its own: every request takes and returns it"


def input_shape(model: Config) -> list[Any] | None:
    """[B, T, I] or [B, T], if the file states it."""
    entries = model.get("layers", list)
    first = Config(entries[0]).settings if entries else {}
    shape = first.get("batch_shape") or first.get("batch_input_shape") or model.settings.get("build_input_shape")
    return shape if isinstance(shape, list) else None


def chain_of(model: Config) -> Iterator[tuple[Config, str]]:
    """Each layer, with its path inside the model in a `.keras` file.

    Lazy, so that the first layer that does not fit is the one reported. Keras lists layers in the order they run.
    """
    functional = model.kind != "Sequential"
    if functional:
        _only_end(model, "input_layers")
    counts: Counter[str] = Counter()
    names: set[str] = set()
    previous = None
    for entry in model.get("layers", list):
        layer = Config(entry)
        check_servable(layer)
        if layer.name in names:
            raise _shared(layer)
        names.add(layer.name)
        if layer.kind == "InputLayer":
            _check_input(layer, previous)
        else:
            if functional:
                _check_call(layer, previous)
            stem = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", layer.kind).lower()
            yield layer, layer_path(stem, counts[stem])
            counts[stem] += 1
        previous = layer.name
    if functional and not _is_output_of(_only_end(model, "output_layers"), previous):
        raise model.refuse(f"does not return the first output of its last layer; {_ONLY_CHAINS}")
    model.finish()


def _shared(layer: Config) -> LoadError:
    return layer.refuse("is used more than once; give each use a layer of its own, with a copy of the weights")


def _only_end(model: Config, key: str) -> Any:
    """A model's one input or output: [layer name, call, tensor]. It may be bare, in a list or in a dict."""
    ends = model.raw(key)
    while isinstance(ends, list | dict) and len(ends) == 1:
        ends = next(iter(ends.values() if isinstance(ends, dict) else ends))
    if not (isinstance(ends, list) and ends and isinstance(ends[0], str)):
        what = key.removesuffix("_layers")
        raise model.refuse(f"does not have exactly one {what}; {_ONLY_CHAINS}. {_OWN_STATE}")
    return ends


def _is_output_of(source: Any, name: str | None) -> bool:
    return isinstance(source, list) and len(source) >= 3 and source[0] == name and source[2] == 0


def _check_input(layer: Config, previous: str | None) -> None:
    if previous is not None:
        raise layer.refuse(f"is a second input; {_ONLY_CHAINS}")
    if not re.fullmatch(r"float(32|64)|u?int\d+", layer.get("dtype", str, "float32")):
        raise layer.refuse_setting("dtype", "but only float32 numbers and integers can be served")
    for key in ("batch_shape", "sparse", "ragged", "optional"):  # how inputs are passed, not what is done with them
        layer.raw(key)
    layer.finish()


def _check_call(layer: Config, previous: str | None) -> None:
    calls = layer.entry.get("inbound_nodes")
    if not isinstance(calls, list) or not calls:
        raise layer.refuse(f"has no input; {SAVE_AGAIN}")
    if len(calls) > 1:
        raise _shared(layer)
    source, keywords = _parse_call(calls[0])
    if not _is_output_of(source, previous):
        raise layer.refuse(f"does not take the first output of {str(previous)[:80]!r} alone; {_ONLY_CHAINS}")
    for key, value in keywords.items():
        if value is not None and not (key == "training" and value is False):
            raise layer.refuse(f"is called with the argument {key[:80]!r}, which cannot be served; call it without")


def _parse_call(call: Any) -> tuple[Any, dict[str, Any]]:
    """The one tensor that a layer is called on, or None; and the call's keyword arguments."""
    match call:
        case {"args": [{"config": {"keras_history": source}}], "kwargs": dict(keywords)}:  # Keras 3
            return source, keywords
        case [[name, index, tensor, dict(keywords)]]:  # Keras 2
            return [name, index, tensor], keywords
    return None, {}
