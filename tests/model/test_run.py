"""What `Model.run` takes from a Python caller. The routes' tests cover the checks that both share."""

import json

import numpy as np
import pytest

import rnnserve
from rnnserve import InputError, State
from tests.support.chains import assert_close
from tests.support.zoo import save_zoo

X = np.random.default_rng(0).integers(-3, 4, (2, 5, 3))


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    return {name: (rnnserve.load(folder / name, device="cpu"), other) for name, other in save_zoo(folder).items()}


@pytest.mark.parametrize(
    "sequences",
    [X, X.tolist(), tuple(X), X.astype(np.float16), X.astype(">f4"), np.asfortranarray(X, "f"), X.repeat(2, 1)[:, ::2]],
)
def test_numbers_of_any_type_and_layout(zoo, sequences):
    model, reference = zoo["stack"]
    outputs = model.run(sequences).outputs
    assert_close(outputs, reference.run(X).outputs, 2e-5)
    assert outputs[0].dtype == np.float32


@pytest.mark.parametrize(
    ("sequences", "words"),
    [
        (X[0], r"expected numbers of shape \[B, T, 3\]"),
        (X[0].tolist(), "sequence 0, step 0 has shape"),
        ([X[0], [[1, 2, 3], [1, 2]]], r"sequence 1, step 1 has shape \[2\]; expected a list of 3 numbers"),
        ([[[1, "2", 3]]], "step 0 is not numbers"),
        ([[[1, None, 3]]], "step 0 is not numbers"),
        (X > 0, "bool"),
        (X * 1j, "complex"),
        (np.where(np.arange(3) == 2, 1e39, X), "value 2 is 1e[+]39"),
        (X[:0], "no sequences"),
        (X[:, :0], "no steps"),
        ([None], "no list of steps"),
        (None, "NoneType"),
    ],
)
def test_what_is_not_sequences(zoo, sequences, words):
    with pytest.raises(InputError, match=words):
        zoo["stack"][0].run(sequences)


def test_a_state_round_trips_through_json_and_is_not_changed_by_use(zoo):
    model = zoo["stack"][0]
    whole, states = model.run(X), model.run(X[:, :2]).final_states
    stored = json.loads(json.dumps([state.to_dict() for state in states]))
    for given in (states, states, stored, [State.from_dict(fields) for fields in stored]):
        rest = model.run(X[:, 2:], initial_states=given)
        assert np.array_equal(rest.outputs, np.array(whole.outputs)[:, 2:])
        assert rest.final_states == whole.final_states


def test_pytorchs_h_n_for_one_sequence_is_a_hidden(zoo):
    model, reference = zoo["both-ways"]
    h_n = np.random.default_rng(1).normal(size=(2, 4))
    expected = reference.run(X[:1], initial_states=[{"hidden": h_n.tolist()}])
    assert_close(model.run(X[:1], initial_states=[State(h_n)]).outputs, expected.outputs, 2e-5)


@pytest.mark.parametrize(
    ("states", "words"),
    [(State(), "one entry for each"), ([{"h": 1}] * 2, "no field 'h'"), (np.zeros((2, 1, 5)), "expected a State")],
)
def test_what_is_not_states(zoo, states, words):
    with pytest.raises(InputError, match=words):
        zoo["gru"][0].run(X, initial_states=states)
