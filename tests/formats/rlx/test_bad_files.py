import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnserve.formats.rlx import container as container_module
from tests.formats.rlx.cases import CASES, FIXTURES
from tests.support.damage import EDITS, edited, loaded_or_refused, memory_under, refusal

OFFSETS = ("x_off", "wih_off", "whh_off", "bias_off", "out_off", "h0_off")


def container(name="started_15"):
    return json.loads(CASES[name].read_text())


def write(folder, content):
    path = folder / "net.rlx.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def with_fields(**fields):
    content = container()
    content["params"][0] |= fields
    return content


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


@pytest.mark.parametrize(
    ("name", "extent"),  # two sequences of 6 steps, 8 apart, so 14 steps; 3 inputs and 5 units
    list(zip(OFFSETS, (14 * 3, 5 * 3, 5 * 5, 5, 14 * 5, 2 * 5), strict=True)),
)
def test_every_offset_may_reach_the_end_of_the_arena_and_no_further(name, extent, tmp_path):
    content = with_fields(**{name: len(container()["arena"])})
    content["arena"] += [0.5] * extent
    assert loaded_or_refused(write(tmp_path, content))
    content["arena"].pop()
    assert refusal(write(tmp_path, content)).startswith(f"params[0]: {name} needs elements")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"hidden": 0}, "hidden is 0"),
        ({"hidden": (1 << 32) - 1, "out_width": (1 << 32) - 1}, "but the arena has"),
        ({"seq": 9}, "seq_stride allots only 8"),
        ({"dir_off": 1}, "beyond out_width 5"),
        ({"wih_off": 3}, "wih_off overlaps what is at x_off"),
        ({"bias_off": -1}, "unsigned 32-bit"),
        ({"relu": True}, "unsigned 32-bit"),
        ({"whh_off": 1.5}, "unsigned 32-bit"),
        ({"_p2": 4}, "padding _p2"),
        ({"bih_off": 4}, "did you mean"),
    ],
)
def test_a_wrong_field_is_named(fields, cause, tmp_path):
    assert cause in refusal(write(tmp_path, with_fields(**fields)))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"version": 2}, "upgrade rnnserve"),
        ({"version": "1"}, "`version` is '1'"),
        ({"version": True}, "`version` is"),
        ({"arenas": []}, "did you mean 'arena'"),
        ({"params": []}, "1 to 256"),
        ({"params": [0] * 16}, "put a single one in [ ]"),
        ({"params": [[1] * 14]}, "15 or 16 words"),
        ({"params": [{"batch": 1}]}, "it lacks seq"),
        ({"arena": [[0.5]]}, "flat list"),
        ({"arena": [None]}, "flat list"),
        ({"arena": "../net.f32"}, "outside its own folder"),
        ({"arena": "..\\net.f32"}, "outside its own folder"),
        ({"arena": str(FIXTURES / "stack_16.f32")}, "outside its own folder"),
        ({"arena": "net.f32"}, "is missing"),
    ],
)
def test_a_wrong_key_is_named(keys, cause, tmp_path):
    assert cause in refusal(write(tmp_path, container() | keys))


def test_fifteen_words_padded_to_sixteen_are_not_taken_for_the_old_layout(tmp_path):
    content = container("bidirectional_15")
    content["params"] = [[*words, 0] for words in content["params"]]
    assert "give exactly 15 words" in refusal(write(tmp_path, content))


@pytest.mark.parametrize(
    ("kept", "cause"), [((0, 2, 3), "do not fill a row of 10"), ((2, 3, 0, 1), "the layer before it writes")]
)
def test_dispatches_must_form_a_chain(kept, cause, tmp_path):
    content = container("bidirectional_15")
    content["params"] = [content["params"][index] for index in kept]
    assert cause in refusal(write(tmp_path, content))


@pytest.mark.parametrize(
    ("name", "index", "value", "cause"),
    [
        ("whh_off", 0, 1e300, "beyond float32"),
        ("h0_off", 5, 0.125, "h0 differs between batch rows"),
        ("h0_off", 5, 1e300, "h0 differs between batch rows"),
        ("bias_off", 0, float("nan"), "JSON has no NaN"),
    ],
)
def test_a_value_that_cannot_be_served(name, index, value, cause, tmp_path):
    content = container()
    content["arena"][content["params"][0][name] + index] = value
    assert cause in refusal(write(tmp_path, content))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-1], "whole float32 values"),
        (lambda data: data[:-4], "but the arena has"),
        (lambda data: b"", "but the arena has 0"),
        (lambda data: b"\xff" * len(data), "holds NaN"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_bad_arena_file(change, cause, tmp_path):
    (tmp_path / "stack_16.f32").write_bytes(change((FIXTURES / "stack_16.f32").read_bytes()))
    assert cause in refusal(write(tmp_path, container("stack_16")))


@pytest.mark.parametrize(
    "arena", [b"[" * 200_000, b"[" + b"[]," * 200_000 + b"0]}", b"[" + b'"ab",' * 200_000 + b"0]}"]
)
def test_many_small_things_are_refused_unread(arena, tmp_path):
    path = write(tmp_path, b'{"format": "rlx-rnn", "version": 1, "arena": ' + arena)
    with memory_under(4):
        assert "nested too deeply, or has too many" in refusal(path)


def test_weights_that_are_read_many_times_over(tmp_path):
    size = 200
    (tmp_path / "arena.f32").write_bytes(bytes(4 * (2 * size * size + 3 * size)))
    words = [1, 1, size, size, 0, 3 * size, 3 * size + size * size, 2 * size, size, 1, 0, 0, size, 0, 0]
    path = write(tmp_path, container() | {"params": [words] * 256, "arena": "arena.f32"})
    with memory_under(4):
        assert "too many times over" in refusal(path)


def test_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(container_module, "MAX_JSON_BYTES", 100)
    assert "put the arena in a file of its own" in refusal(write(tmp_path, container()))


@given(st.integers(0, 1 << 16))
def test_a_cut_file_is_refused(folder, at):
    data = CASES["bidirectional_15"].read_bytes().rstrip()
    assert refusal(write(folder, data[: at % len(data)]))


@given(EDITS, st.booleans())
def test_a_corrupt_file_loads_or_is_refused(folder, edits, in_params):
    data = CASES["bidirectional_15"].read_bytes()
    end = data.index(b'"arena"') if in_params else len(data)
    path = write(folder, edited(data[:end], edits) + data[end:])
    with memory_under(4):
        loaded_or_refused(path)


@given(st.integers(0, 3), st.integers(0, 14), st.integers(0, 700) | st.integers(0, (1 << 32) - 1))
def test_any_word_with_any_value_loads_or_is_refused(folder, dispatch, word, value):
    content = container("bidirectional_15")
    content["params"][dispatch][word] = value
    with memory_under(4):
        loaded_or_refused(write(folder, content))
