"""JSON bodies. Arrays go from bytes to float32 and back natively; pydantic validates what is left."""

from collections.abc import Sequence
from difflib import get_close_matches
from enum import IntEnum
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from rnnserve._native import JsonReader, write_json
from rnnserve.errors import InputError
from rnnserve.model.request.prepare import JoinedVectors

__all__ = ["ArrayField", "BodyReader", "Envelope", "Holds", "Numbers", "write_json"]

Envelope = TypeVar("Envelope", bound=BaseModel)
Path = Sequence[str | int]

_KEPT_ENVELOPE_BYTES = 256
_FLOAT32 = np.dtype(np.float32)
_CONTAINERS: dict[type, str] = {list: "a list", dict: "an object"}


class Holds(IntEnum):
    """As in kernels/json/reader.h."""

    FLOATS = 0
    DOUBLES = 1  # for integers
    COUNTER = 2  # one integer. It stays in the envelope, but above 0 it is no part of the body's form
    SKIPPED = 3  # anything; it becomes null


class ArrayField(NamedTuple):
    """A place in the body that holds numbers. In the envelope, an index into the body's arrays stands there."""

    path: tuple[str, ...]  # keys; * is any index
    axes: tuple[str, ...] = ()  # what each level of lists counts, outermost first; () is any regular nesting
    width: int = 0  # of the innermost lists; 0 is any
    holds: Holds = Holds.FLOATS
    null_rows: bool = False  # an item of the outermost list may be null

    @property
    def takes_integers(self) -> bool:
        return self.holds == Holds.DOUBLES and bool(self.axes)


class Numbers:
    __slots__ = ("lengths", "offset", "raw")

    def __init__(self, data: memoryview, offset: int, size: int, lengths: list[int]) -> None:
        self.raw, self.offset = data[offset : offset + size], offset
        # Of each item of the outermost list (-1 for null), unless the width fixes it. With no axes, the shape.
        self.lengths = lengths

    def floats(self, width: int = 0) -> NDArray[np.float32]:
        """Finite and read-only: flat, or in rows of `width`."""
        count = len(self.raw) // 4
        return np.ndarray((count // width, width) if width else count, _FLOAT32, self.raw)

    def vectors(self) -> JoinedVectors:
        return JoinedVectors(self.floats(), self.lengths)

    def doubles(self) -> NDArray[np.float64]:
        return np.frombuffer(self.raw, np.float64)

    def rows(self) -> list[NDArray[np.float32] | None]:
        """For a field of two axes: each inner list."""
        rows: list[NDArray[np.float32] | None] = []
        start = 0
        for length in self.lengths:
            rows.append(None if length < 0 else np.frombuffer(self.raw, np.float32, length, 4 * start))
            start += max(length, 0)
        return rows


class BodyReader(Generic[Envelope]):
    def __init__(self, schema: type[Envelope], fields: Sequence[ArrayField], max_sequences: int) -> None:
        self._schema = schema
        self._validate = schema.__pydantic_validator__.validate_json
        self._validate_known = lru_cache(64)(self._validate)  # without its arrays, a client's body often repeats
        self._fields = fields
        self._native = JsonReader([(field.path, len(field.axes), *field[2:]) for field in fields])
        self._max_sequences = max_sequences
        self._max_items = min(1024 + 32 * max_sequences, 2**62)  # a sequence and a state of many layers

    def read(self, body: bytes | memoryview) -> tuple[Envelope, list[Numbers]]:
        """Raises InputError, and nothing else, on any body that is not right. May run on any thread."""
        return self.validate(*self.split(body)[1:])[:2]

    def split(self, body: bytes | memoryview) -> tuple[bytes, bytes, bytes, bytes]:
        """The first half of `read`: the form, the data, the envelope and the layout, as `JsonReader` gives them."""
        try:
            return self._native.read(body, self._max_items)
        except ValueError as fault:
            raise self._explain_fault(*fault.args) from None

    def validate(self, data: bytes, text: bytes, layout: bytes) -> tuple[Envelope, list[Numbers], int]:
        """The second half. The last is the number of counters, with which the data start."""
        try:
            envelope = (self._validate_known if len(text) <= _KEPT_ENVELOPE_BYTES else self._validate)(text)
        except ValidationError as error:
            raise self._explain_envelope(error) from None
        places, view, arrays, at = memoryview(layout).cast("q").tolist(), memoryview(data), [], 1
        while at < len(places):
            offset, size, count = places[at : at + 3]
            at += 3 + count
            arrays.append(Numbers(view, offset, size, places[at - count : at]))
        return envelope, arrays, places[0]

    def _explain_fault(
        self, problem: str, offset: int, path: Path, found: str, length: int, expected_length: int
    ) -> InputError:
        if problem == "syntax":
            if found[:2] == "\ufffd\ufffd" or found[:1] == "\0":
                return InputError("the body is not JSON in UTF-8; if it is UTF-16, save it as UTF-8", code="malformed")
            what = f"byte {offset} starts {found!r}" if found else f"it ends early, at byte {offset}"
            return InputError(f"the body is not valid JSON: {what}", code="malformed")
        if problem == "trailing_comma":
            return InputError(
                f"the body is not valid JSON: remove the trailing comma at byte {offset}", code="malformed"
            )
        if problem == "too_long":
            return InputError("the body has megabytes of text besides its numbers; leave that out", code="too_large")
        if problem == "too_deep":
            return InputError("the body's lists and objects are nested too deeply", code="malformed")
        if problem == "too_many":
            message = f"the body has more entries than {self._max_sequences} sequences could need (max_sequences)"
            return InputError(f"{message}; send fewer at a time", code="too_large")

        field = next(field for field in self._fields if _is_under(path, list(field.path)))
        split = len(field.path)
        indices = dict(zip(field.axes, path[split:], strict=False))
        where = _spell(path) + (f" ({', '.join(f'{axis} {at}' for axis, at in indices.items())})" if indices else "")
        found = {"[": "a list", "{": "an object"}.get(found, found)
        if problem == "wrong_length":
            complaint = f"has {length} values; expected {expected_length}"
        elif problem == "not_list":
            complaint = f"is {found}; expected {_describe(field, len(indices))}"
        elif problem == "out_of_range":
            complaint = f"is {found}; expected a number within float32's range, up to 3.4e38"
        else:
            complaint = f"is {found}; expected {'one integer' if field.takes_integers else 'a finite number'}"
        sequence, step = indices.get("sequence", _state_index(path)), indices.get("step")
        return InputError(f"{where} {complaint}", sequence=_index(sequence), step=_index(step))

    def _explain_envelope(self, error: ValidationError) -> InputError:
        problems = error.errors(include_url=False, include_context=False)
        # A mistyped field is also a missing one, and the typo says more.
        problem = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
        path, kind = problem["loc"], problem["type"]
        if kind == "json_invalid":
            return InputError("the body is not valid JSON: a string or a number in it is broken", code="malformed")
        where = _spell(path) or "the body"
        if kind == "extra_forbidden":
            nearest = get_close_matches(str(path[-1])[:80], _field_names(self._schema), n=1)
            message = f"unknown field {where}" + (f"; did you mean {nearest[0]}?" if nearest else "")
        elif kind == "missing" or (problem["input"] is None and len(path) == 1):
            message = f"{where} is required, and cannot be null" if kind == "missing" else f"{where} cannot be null"
        else:
            found = _CONTAINERS.get(type(problem["input"])) or repr(problem["input"])[:60]
            message = f"{where} is {found}; {problem['msg'].replace('Input should be', 'expected')}"
        return InputError(message, sequence=_state_index(path))


def _is_under(path: Path, pattern: list[str]) -> bool:
    return ["*" if isinstance(place, int) else place for place in path[: len(pattern)]] == pattern


def _spell(path: Path) -> str:
    return "".join(f"[{place}]" if isinstance(place, int) else f".{place[:80]}" for place in path).lstrip(".")


def _describe(field: ArrayField, level: int) -> str:
    if level + 1 < len(field.axes):
        return f"a list of {field.axes[level]}s"
    kind = "integer" if field.takes_integers else "number"
    return f"a list of {field.width} {kind}{'s' * (field.width > 1)}" if field.width else f"a list of {kind}s"


def _index(place: str | int | None) -> int | None:
    return place if isinstance(place, int) else None


def _state_index(path: Path) -> int | None:
    return _index(path[1]) if len(path) > 1 and path[0] == "initial_states" else None


def _field_names(schema: type[BaseModel]) -> list[str]:
    description: dict[str, Any] = schema.model_json_schema()
    return [
        name for part in (description, *description.get("$defs", {}).values()) for name in part.get("properties", ())
    ]
