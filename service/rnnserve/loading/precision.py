"""Moves a model that has passed its checks to 16-bit products, if that is asked for and changes its outputs little."""

from dataclasses import dataclass
from functools import partial
from math import inf
from typing import get_args

import numpy as np

from rnnserve.backends.contract import Backend
from rnnserve.backends.cpu import CpuBackend
from rnnserve.errors import LoadError
from rnnserve.loading.example.comparison import Example
from rnnserve.loading.loader import Opened
from rnnserve.loading.manifest.file import Manifest
from rnnserve.loading.manifest.scaling import leading_scales
from rnnserve.loading.runtime import Loaded
from rnnserve.model.batch import Batch, Carry, random_steps
from rnnserve.model.graph import Graph
from rnnserve.model.pieces import pieces
from rnnserve.model.request.sequences import prepare_arrays
from rnnserve.model.result import output_of
from rnnserve.model.signature import Precision, Signature
from rnnserve.model.tensors import Array

DEFAULT_MAX_ERROR = 0.01
_SEQUENCES, _STEPS = 16, 256  # that are made up: enough for an error to build up, and for a pooled output to vary
_QUIET = (1e-1, 1e-2, 1e-3, 1e-4)  # sizes of the last sequences of noise, in case louder ones saturate the gates
_WIDENING = 1e-3  # of each range, or mere rounding would count as a large error in a column that hardly moves


@dataclass(frozen=True)
class Asked:
    """By a flag or an argument, and so for every model. None leaves it to each manifest."""

    precision: Precision | None = None
    max_precision_error: float | None = None

    def __post_init__(self) -> None:
        if self.precision not in (None, *get_args(Precision)):
            raise LoadError(f'precision is {self.precision!r}; expected "float32" or "int16"')
        bound = self.max_precision_error
        if bound is not None and not (isinstance(bound, int | float) and 0 < bound < inf):
            raise LoadError(f"max_precision_error is {bound!r}; expected a number above 0")

    def wants_int16(self, manifest: Manifest) -> bool:
        stated = {self.precision, manifest.precision}
        return "int16" in stated and "float32" not in stated


def with_precision(loaded: Loaded, opened: Opened, asked: Asked, threads: int | None) -> Loaded:
    if not asked.wants_int16(opened.manifest):
        return loaded
    model, graph = loaded.model, loaded.model.graph

    def left_in_float32(why: str) -> Loaded:
        return loaded._replace(notices=[*loaded.notices, f"it stays in float32, since {why}"])

    if not isinstance(graph, Graph):
        return left_in_float32("it runs on onnxruntime")
    if model.device != "cpu":
        return left_in_float32("it runs on a GPU")
    narrow = CpuBackend(graph, threads, int16=True)
    if not narrow.int16_products:
        return left_in_float32("each of its products is too small to gain from int16, or reads raw inputs")

    batch = _trial_batch(graph, model.signature, opened.example)
    error, where = _largest_error(model.signature, batch, narrow, model.backend)
    bound = opened.manifest.max_precision_error or asked.max_precision_error or DEFAULT_MAX_ERROR
    if not error <= bound:
        on_noise = "" if opened.example else ". That was on made-up input; an `example` would be used in its place"
        raise LoadError(
            f"{opened.path}: int16 changes {where} by {error:.3g} of its range, and {bound:g} is allowed. "
            f'Put precision = "float32" in its manifest, or raise max_precision_error to accept that{on_noise}'
        )
    model.backend, model.precision_error = narrow, float(f"{error:.2g}")
    return loaded._replace(opener=partial(_open_in_int16, graph))


def _open_in_int16(graph: Graph, device: str, threads: int | None) -> Backend:
    """Whatever `auto` would choose this time, so that all workers give the same numbers."""
    return CpuBackend(graph, threads, int16=True)


def _trial_batch(graph: Graph, signature: Signature, example: Example | None) -> Batch:
    """The example's sequences, and long ones made of its steps in random order; or else of noise."""
    rng, length = np.random.default_rng(0), signature.nearest_length(signature.window or _STEPS)
    lengths = [length] * _SEQUENCES
    if example is None:
        return Batch(_noise(graph, length, rng), lengths, signature.output_rows(lengths))
    timespans, extra_inputs = map(example.options.get, ("timespans", "extra_inputs"))
    given = prepare_arrays(signature, example.sequences, None, timespans, "all", extra_inputs, False)[0]
    order = np.concatenate([np.arange(len(given.steps)), rng.integers(len(given.steps), size=sum(lengths))])
    lengths = [*given.lengths, *lengths]
    timespans = None if given.timespans is None else given.timespans[order]
    return Batch(given.steps[order], lengths, signature.output_rows(lengths), timespans)


def _noise(graph: Graph, length: int, rng: np.random.Generator) -> Array:
    """It is normal once the model has scaled it. Tokens are left as they are drawn."""
    steps = random_steps(graph.signature, _SEQUENCES * length, rng)
    sizes = np.repeat([1] * (_SEQUENCES - len(_QUIET)) + [*_QUIET], length)[:, None]
    for value, port in zip(graph.inputs, graph.signature.inputs, strict=True):
        if not port.vocabulary_size:
            noise = sizes * steps[:, port.columns]
            for scale in reversed(leading_scales(graph, value, graph.layers)):
                noise = (noise - scale.add) / np.where(scale.multiply, scale.multiply, 1)
            steps[:, port.columns] = noise
    return steps


class _Columns:
    """Of one output, so far: the ends of each column's range, and its largest change."""

    def __init__(self, size: int) -> None:
        self.low, self.high, self.change = np.full(size, inf), np.full(size, -inf), np.zeros(size)

    def add(self, actual: Array, expected: Array) -> None:
        is_answered = np.isfinite(expected).all(axis=1)
        actual, expected = actual[is_answered], expected[is_answered]
        self.low = np.minimum(self.low, expected.min(0, initial=inf))
        self.high = np.maximum(self.high, expected.max(0, initial=-inf))
        with np.errstate(over="ignore"):
            self.change = np.maximum(self.change, np.abs(actual - expected).max(0, initial=0))

    def worst(self) -> tuple[float, int]:
        if (self.low > self.high).any():
            raise LoadError("int16 cannot be checked, since float32 overflows on made-up input; add an `example`")
        sizes = np.maximum(-self.low, self.high)
        ranges = self.high - self.low + _WIDENING * (sizes + min(1, sizes.max()))
        errors = np.where(np.isnan(self.change), inf, self.change) / np.maximum(ranges, 1e-100)
        return float(errors.max()), int(errors.argmax())


def _largest_error(signature: Signature, batch: Batch, narrow: Backend, exact: Backend) -> tuple[float, str]:
    """As a share of the range of the output's column in which it is."""
    outputs = [(port, _Columns(port.size)) for port in signature.outputs]
    # One at a time: all at once, a language model's logits would take gigabytes.
    for sequence, *_ in pieces(batch, max_steps=1, added_steps=0, whole_rows=True):
        answers = [each.advance(sequence, Carry.first(signature, 1)) for each in (narrow, exact)]
        for port, columns in outputs:
            columns.add(*(output_of(port, sequence, each)[1] for each in answers))
    error, column, name = max((*columns.worst(), port.name) for port, columns in outputs)
    return error, f"column {column} of {name!r}"
