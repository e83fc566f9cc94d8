"""Reads an example's JSON."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from rnnserve.errors import LoadError
from rnnserve.formats.files import read_text
from rnnserve.formats.messages import unknown
from rnnserve.loading.example.comparison import Example, Values

MAX_EXAMPLE_BYTES = 64 << 20

_OPTIONS = ("initial_states", "timespans", "output_steps", "extra_inputs")
_FIELDS = (
    "sequences",
    *_OPTIONS,
    "timeout_ms",
    "return_states",
    "outputs",
    "extra_outputs",
    "final_states",
    "model",
    "labels",
)
_STATE_FIELDS = ("hidden", "cell", "position", "fingerprint", "extra")


def read_example(path: Path, atol: float, rtol: float) -> Example:
    try:
        body = json.loads(read_text(path, MAX_EXAMPLE_BYTES))
    except ValueError as error:
        trailing = isinstance(error, json.JSONDecodeError) and re.search(
            r",\s*[\]}]$", error.doc[: error.pos + 1][-999:]
        )
        cause = f"a trailing comma: {error}" if trailing else error
        raise LoadError(f"not valid JSON ({cause}); write it with json.dump") from None
    if not isinstance(body, dict):
        raise LoadError('expected one JSON object: {"sequences": [...], "outputs": [...]}')
    for key in body:
        if key not in _FIELDS:
            raise unknown("field", key, _FIELDS)
    sequences = body.get("sequences")
    if not isinstance(sequences, list) or not sequences:
        raise LoadError("it needs `sequences`: a list of at least one sequence, as in a request")

    options = {key: body[key] for key in _OPTIONS if body.get(key) is not None}
    if isinstance(options.get("initial_states"), list):
        options["initial_states"] = list(map(_without_fingerprint, options["initial_states"]))
    outputs, states, given = [], [], body.get("extra_outputs") or {}
    if not isinstance(given, dict):
        raise LoadError('`extra_outputs` is no object; expected {"name": [...]}, with an entry for each sequence')
    extra = {}
    if options.get("output_steps") != "none":
        outputs = [_values(f"outputs[{at}]", item) for at, item in enumerate(_one_each(body, "outputs"))]
        for name in given:
            items = _one_each({"sequences": sequences, f"extra_outputs.{name}": given[name]}, f"extra_outputs.{name}")
            extra[name] = [_values(f"extra_outputs.{name}[{at}]", item) for at, item in enumerate(items)]
    if body.get("final_states") is not None:
        states = [_state(f"final_states[{at}]", item) for at, item in enumerate(_one_each(body, "final_states"))]
    if not outputs and not any(states):
        raise LoadError("with output_steps 'none' and no final_states, there is nothing to check; add `outputs`")
    return Example(path, sequences, options, outputs, extra, states, atol, rtol)


def _without_fingerprint(state: object) -> object:
    """The example itself tests the weights, and it is also run on variations of them."""
    return {**state, "fingerprint": None} if isinstance(state, dict) else state


def _one_each(body: dict[str, Any], key: str) -> list[Any]:
    items, count = body.get(key), len(body["sequences"])
    if not isinstance(items, list) or len(items) != count:
        found = f"has {len(items)} entries" if isinstance(items, list) else "is missing, or no list"
        raise LoadError(f"`{key}` {found}; expected what the training tool gave for each of the {count} sequences")
    return items


def _state(where: str, state: object) -> dict[str, list[Values]]:
    if state is None:
        return {}
    if not isinstance(state, dict) or not all(isinstance(state.get(name) or [], list) for name in ("hidden", "cell")):
        raise LoadError(f'{where} is no state; expected {{"hidden": [[...]]}}, with one vector for each layer')
    for key in state:
        if key not in _STATE_FIELDS:
            raise unknown(f"field of {where}", key, _STATE_FIELDS)
    return {
        name: [_values(f"{where}.{name}", vector) for vector in state[name]]
        for name in ("hidden", "cell")
        if state.get(name)
    }


def _values(where: str, item: Any) -> Values:
    try:
        array = np.asarray(item)
    except ValueError:
        raise LoadError(f"{where} has rows of different lengths; expected a regular array of numbers") from None
    if array.dtype.kind not in "fiu" or array.size == 0 or not np.isfinite(array).all():
        raise LoadError(f"{where} is empty or holds something other than finite numbers; write the example again")
    return array.astype(np.float64)
