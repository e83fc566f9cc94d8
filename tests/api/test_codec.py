"""The native codec against Python's own parser."""

import json
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnserve.api.codec.body import ArrayField, BodyReader, Holds, write_json
from rnnserve.api.codec.schemas import InferRequest
from rnnserve.errors import InputError
from tests.support.json_oracle import FLOAT32_OVERFLOW, assert_agrees_with_python

NUMBER = r"-?(0|[1-9][0-9]{0,20})(\.[0-9]{1,30})?([eE][+-]?[0-9]{1,3})?"


def read(body, axes=("sequence", "step"), **options):
    reader = BodyReader(InferRequest, [ArrayField(("sequences",), axes, **options)], 100)
    request, arrays = reader.read(body.encode() if isinstance(body, str) else body)
    return arrays[request.sequences]


def assert_read_as_python_does(texts):
    expected = np.array([float(text) for text in texts]).astype(np.float32)
    assert read(f'{{"sequences": [[{",".join(texts)}]]}}').floats().tobytes() == expected.tobytes()


@pytest.fixture
def floats(rng):
    """Every exponent, denormals included; the values a network gives; and the edges."""
    anything = rng.integers(0, 2**32, 100_000, dtype=np.uint32).view(np.float32)
    powers = np.float32([*(2.0 ** np.arange(-149, 128)), *(10.0 ** np.arange(-45, 39))])
    edges = [powers, np.nextafter(powers, np.float32(0)), np.float32([0, -0.0, np.finfo(np.float32).max])]
    return np.concatenate([anything[np.isfinite(anything)], rng.normal(size=50_000).astype(np.float32), *edges])


def test_written_floats_read_back_to_the_bit(floats):
    text = write_json(floats)
    parsed = json.loads(text)
    assert all(type(value) is float for value in parsed)
    assert np.float32(parsed).tobytes() == floats.tobytes()
    assert read(b'{"sequences": [%s]}' % text).floats().tobytes() == floats.tobytes()


def test_short_numbers_are_written_short():
    assert write_json(np.float32([0.1, -2.5, 0, 100, 1e-7, 3e20])) == b"[0.1,-2.5,0.0,100.0,1.0e-07,3.0e+20]"


@pytest.mark.parametrize("style", ["{!r}", "{:.6f}", "{:.9g}", "{:.18e}", "{:.25f}"])
def test_floats_are_read_in_every_common_style(floats, style):
    assert_read_as_python_does([style.format(value) for value in floats[::3].tolist()])


def test_numbers_beside_a_rounding_tie(rng):
    below = (rng.normal(size=3000) * 10.0 ** rng.integers(-8, 8, 3000)).astype(np.float32)
    ties = (below.astype(np.float64) + np.nextafter(below, np.float32(np.inf))) / 2
    near = [np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)]
    assert_read_as_python_does([form(value) for value in np.ravel(near).tolist() for form in (repr, _every_digit)])


def _every_digit(value):
    return f"{Decimal(value):f}"


@given(st.from_regex(NUMBER, fullmatch=True))
def test_any_json_number(text):
    if abs(float(text)) < FLOAT32_OVERFLOW:
        assert_read_as_python_does([text])
    else:
        with pytest.raises(InputError, match="float32's range"):
            read(f'{{"sequences": [[{text}]]}}')


def test_whole_numbers_are_exact():
    numbers = read(
        '{"sequences": [[0, 7, 7.0, 70e-1, 7e3, 999999999, 16777217, 9007199254740991]]}', holds=Holds.DOUBLES
    )
    assert numbers.doubles().tolist() == [0, 7, 7, 7, 7000, 999999999, 16777217, 9007199254740991]


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, 60), st.sampled_from([*' ,[]{}":.-+eE019n\\', "", "true"])), max_size=3))
def test_an_edited_body_is_accepted_exactly_when_python_reads_the_same(edits):
    body = list('{"sequences": [[[1.5, -2], [0, 3e-2]], [[4, 5]]] }'.ljust(61))
    for at, text in edits:
        body[at] = text
    assert assert_agrees_with_python("".join(body).encode()) or edits


def test_any_regular_nesting_gives_its_shape_and_a_ragged_one_is_refused():
    assert read('{"sequences": [[[1, 2, 3]], [[4, 5, 6]]]}', ()).lengths == [2, 1, 3]
    with pytest.raises(InputError, match=r"sequences\[1\] has 1 values; expected 2"):
        read('{"sequences": [[1, 2], [3]]}', ())


def test_the_envelope_is_written_as_json():
    value = {
        "text": 'a"\\\n\0é😀',
        "items": [None, True, False, -(2**53), [], {}],
        "grid": np.ones((2, 1, 2), np.float32),
    }
    assert json.loads(write_json(value)) == value | {"grid": [[[1, 1]], [[1, 1]]]}


@pytest.mark.parametrize("array", [np.float32([1, np.nan]), np.float32([np.inf]), np.ones(2), np.ones(4, "f")[::2]])
def test_what_json_cannot_hold_is_not_written(array):
    with pytest.raises((ValueError, TypeError, BufferError)):
        write_json(array)


@pytest.mark.parametrize(
    "body",
    ['{"sequences": [[1, 2,]]}', '{"sequences": [[1],\n]}', '{"sequences": [[1]], }', '{"initial_states": [null,]}'],
)
def test_a_trailing_comma_is_named(body):
    with pytest.raises(InputError, match=f"trailing comma at byte {body.rindex(',')}$") as caught:
        read(body)
    assert caught.value.code == "malformed"
