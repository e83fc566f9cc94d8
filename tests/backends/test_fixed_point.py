"""The CPU's products in int16, in every variant that this CPU has."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnserve.backends import fixed_point
from rnnserve.backends.cpu import CpuBackend, available_variants
from rnnserve.backends.reference import ReferenceBackend
from rnnserve.formats.builder import Builder, chain
from rnnserve.model import layers
from rnnserve.model.batch import Batch, Carry
from rnnserve.model.functions import IDENTITY, RELU
from rnnserve.model.layers.cells import RnnCell
from rnnserve.model.primitives import Argument, Carried, Dot, Step
from tests.support.chains import (
    BOTH,
    CELLS,
    CHAINS,
    assert_close,
    assert_matches_reference,
    linear,
    random_work,
    recurrent,
    run_row,
    weights,
)

TOLERANCE = 1e-3  # a few roundings to 12 bits


@pytest.fixture(params=available_variants(), scope="module")
def variant(request):
    return request.param


@pytest.fixture(scope="class")
def at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fixed_point, "MIN_INPUTS", 2)  # an LTC's synapses have a weight of one column in name only
        patch.setattr(fixed_point, "MIN_OUTPUTS", 1)
        yield


def in_int16(graph, variant=None, threads=1):
    backend = CpuBackend(graph, threads, variant, int16=True)
    assert backend.int16_products
    return backend


def on_tokens(rng, layer, inputs):
    """After an embedding, even a cell with no bound on its state is in int16."""
    return chain([layers.Embedding(table=rng.normal(size=(11, inputs))), layer])


def product_alone(weight):
    """A cell whose output is `weight` times its state."""
    zeros = np.zeros((1, len(weight)))
    biases = {"input_bias": zeros, "hidden_bias": zeros}
    cell = RnnCell(input_weight=zeros[..., None], hidden_weight=weight[None], **biases, activation=IDENTITY)
    return on_tokens(np.random.default_rng(0), layers.Recurrent(directions=(layers.Direction(cell=cell),)), 1)


def multiplied(backend, states):
    count = len(states)
    batch = Batch(np.zeros((count, 1), np.float32), [1] * count, [1] * count)
    return backend.advance(batch, Carry(np.array(states, np.float32), [0] * count))


def assert_bits_are_the_same_alone(backend, graph, batch, carry, cuts=()):
    cuts = () if graph.signature.runs_whole else cuts
    alone = [run_row(backend, graph, batch, carry, row, cuts) for row in range(len(batch.lengths))]
    together = backend.advance(batch, carry)
    assert np.isfinite(together).all()
    assert together.tobytes() == b"".join(outputs.tobytes() for outputs, _ in alone)
    assert carry.states.tobytes() == b"".join(states.tobytes() for _, states in alone)


@pytest.mark.usefixtures("at_any_size")
class TestSmallProductsToo:
    @pytest.mark.parametrize("kind", CELLS)
    def test_every_cell(self, rng, variant, kind):
        for hidden in (2, 16, 33):
            graph = on_tokens(rng, recurrent(rng, kind, 3, hidden, BOTH), 3)
            assert_matches_reference(in_int16(graph, variant), graph, *random_work(rng, graph, [3, 9, 1]), TOLERANCE)

    def test_every_tile_shape(self, rng, variant):
        for hidden in range(3, 200, 15):
            graph = chain([recurrent(rng, "rnn_tanh", 2, hidden), linear(rng, hidden, 203 - hidden)])
            backend = in_int16(graph, variant)
            for rows in range(1, 14):
                assert_matches_reference(backend, graph, *random_work(rng, graph, [1] * rows), TOLERANCE)

    @settings(max_examples=40)
    @given(
        name=st.sampled_from([*CELLS, "stack", "bidirectional", "tokens", "pool_mean"]),
        lengths=st.lists(st.integers(1, 20), min_size=1, max_size=15),
        cuts=st.lists(st.integers(0, 20), max_size=3),
        seed=st.integers(0, 2**32),
    )
    def test_answers_are_bit_identical_alone_batched_and_chunked(self, variant, name, lengths, cuts, seed):
        rng = np.random.default_rng(seed)
        hidden = int(rng.integers(2, 70))
        graph = chain(CHAINS[name](rng)) if name in CHAINS else on_tokens(rng, recurrent(rng, name, 6, hidden), 6)
        assert_bits_are_the_same_alone(in_int16(graph, variant), graph, *random_work(rng, graph, lengths), cuts)

    @pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
    @pytest.mark.parametrize("place", [0, 36])
    def test_a_value_that_is_not_finite_is_not_hidden_and_spares_other_rows(self, rng, variant, poison, place):
        graph = chain([recurrent(rng, "lstm", 3, 37)])
        backend, (batch, carry) = in_int16(graph, variant), random_work(rng, graph, [1, 1, 1])
        clean = backend.advance(batch, Carry.join([carry]))
        carry.states[1, place] = poison
        poisoned = backend.advance(batch, carry)
        assert np.isnan(poisoned[1]).all()
        assert np.isfinite(clean).all() and np.array_equal(poisoned[[0, 2]], clean[[0, 2]])


@pytest.mark.parametrize("size", [97, 1024])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e35])
def test_the_largest_sums_do_not_overflow(rng, variant, size, scale):
    """Each state has the signs of one row of the weights, and all its values are the largest."""
    weight = rng.uniform(-1, 1, (size, size))
    weight[0], weight[1], weight[2], weight[3, 1:] = 1, np.sign(weight[1]), 0, 0
    weight[4, 1:] = rng.choice([-1, 1], size - 1) * 0.51 / 32767 * abs(weight[4, 0])  # each rounds up to twice itself
    states = scale * np.sign([*weight[:6], *-weight[:6]])
    actual, expected = multiplied(in_int16(product_alone(weight), variant), states), states @ weight.T
    assert np.isfinite(actual).all()
    assert (np.abs(actual - expected) <= 2e-3 * scale * np.abs(weight).sum(1) + size / 32767 * scale).all()


def test_the_error_is_that_of_about_twelve_bits_in_each_row_and_for_each_output(rng, variant):
    weight = weights(rng, 512, 512) * np.geomspace(1e-6, 1e6, 512)[:, None]
    states = rng.uniform(-1, 1, (20, 512)) * np.geomspace(1e-6, 1e6, 20)[:, None]
    sizes = np.outer(np.linalg.norm(states, axis=1), np.linalg.norm(weight, axis=1)) / 512**0.5
    errors = (multiplied(in_int16(product_alone(weight), variant), states) - states @ weight.T) / sizes
    assert 1e-5 < errors.std() < 4e-4 and np.abs(errors).max() < 2e-3


@pytest.mark.parametrize("hidden", [161, 240])
@pytest.mark.parametrize("kind", ["gru", "lstm", "lstm_peepholes", "rnn_relu", "cfc_no_gate"])
def test_a_lone_row_that_looks_ahead_gives_the_bits_that_it_does_in_a_batch(rng, variant, kind, hidden):
    """Also from a state that is beyond 1 and comes back, or that keeps crossing it."""
    for reverse, lengths, size in [((False,), [9, 9, 2], 1), ((False,), [14, 14], 8), (BOTH, [7, 7], 2)]:
        graph = on_tokens(rng, recurrent(rng, kind, 3, hidden, reverse), 3)
        backend, (batch, carry) = in_int16(graph, variant), random_work(rng, graph, lengths)
        carry.states *= size
        assert_matches_reference(backend, graph, batch, Carry.join([carry]), TOLERANCE)
        for cuts in [(), (1, 2, 5)]:
            assert_bits_are_the_same_alone(backend, graph, batch, Carry.join([carry]), cuts)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_a_small_state_keeps_its_digits(rng, variant, kind):
    """With no biases, the state is as small as the inputs. They fade, so a lone row also stops looking ahead."""
    cell = CELLS[kind](rng, 3, 240)
    cell = replace(cell, input_bias=0 * cell.input_bias, hidden_bias=0 * cell.hidden_bias)
    graph = chain([layers.Recurrent(directions=(layers.Direction(cell=cell),))])
    sizes = np.tile(np.geomspace(3, 1e-7, 60), 2)[:, None]
    batch = Batch((sizes * rng.normal(size=(120, 3))).astype(np.float32), [60, 60], [60, 60])
    backend = in_int16(graph, variant)
    actual, expected = (
        each.advance(batch, Carry.first(graph.signature, 2)) for each in (backend, ReferenceBackend(graph))
    )
    assert (np.abs(actual - expected).max(1) <= 5 * TOLERANCE * np.abs(expected).max(1)).all()
    assert_bits_are_the_same_alone(backend, graph, batch, Carry.first(graph.signature, 2), (1, 9))


@pytest.mark.parametrize(("hidden", "lengths"), [(400, [40, 1, 33, 7]), (400, [9] * 30), (800, [14, 3])], ids=str)
def test_threads_do_not_change_answers(rng, variant, hidden, lengths, monkeypatch):
    monkeypatch.setattr("rnnserve.backends.cpu._core_time", lambda: 3)
    graph = chain([recurrent(rng, "lstm", 30, hidden), linear(rng, hidden, 401)])
    batch, carry = random_work(rng, graph, lengths)
    first, *others = (in_int16(graph, variant, count).advance(batch, Carry.join([carry])) for count in (1, 2, 3))
    assert_close(first, ReferenceBackend(graph).advance(batch, carry), TOLERANCE)
    assert [each.tobytes() for each in others] == [first.tobytes()] * 2


def hand_written(rng):
    x, state = Argument(size=100), Carried(size=100, initial=np.zeros(100, np.float32))

    def dot(term):
        return Dot(size=100, operands=(term,), weight=weights(rng, 100, 100).astype("f"), bias=np.zeros(100, "f"))

    after = dot(x) + dot(state) * state
    return layers.Scan(step=Step.of([x], {state: after}, after))


def started_from_an_input(rng):
    builder = Builder()
    x, start = builder.input(size=3), builder.input("start", 64, "sequence")
    return builder.finish({"output": builder.add(recurrent(rng, "gru", 3, 64), x, start_hidden=start)})


def beside_the_input(rng):
    builder = Builder()
    x = builder.input(size=100)
    joined = builder.add(layers.Merge(method="concat"), builder.add(recurrent(rng, "gru", 100, 4), x), x)
    return builder.finish({"output": builder.add(linear(rng, 104, 100), joined)})


@pytest.mark.parametrize(
    ("make", "products"),
    [
        (lambda rng: chain([recurrent(rng, "gru", 100, 64)]), 1),
        (lambda rng: chain([recurrent(rng, "gru", 100, 64), recurrent(rng, "lstm", 64, 64), linear(rng, 64, 96)]), 4),
        (lambda rng: chain([recurrent(rng, "lstm", 100, 47), linear(rng, 47, 500)]), 0),
        (lambda rng: chain([recurrent(rng, "gru", 100, 64), linear(rng, 64, 95)]), 1),
        (lambda rng: chain([linear(rng, 9, 100), layers.Activation(function=RELU), recurrent(rng, "gru", 100, 64)]), 1),
        (lambda rng: chain([layers.Embedding(table=rng.normal(size=(11, 64))), recurrent(rng, "gru", 64, 64)]), 2),
        (beside_the_input, 0),
        (started_from_an_input, 0),
        (lambda rng: chain([recurrent(rng, "rnn_relu", 3, 100), linear(rng, 100, 100)]), 0),
        (lambda rng: on_tokens(rng, recurrent(rng, "rnn_relu", 3, 100), 3), 1),
        (lambda rng: chain([linear(rng, 3, 100), hand_written(rng), linear(rng, 100, 100)]), 0),
        (lambda rng: chain([recurrent(rng, "gru", 3, 100), hand_written(rng)]), 3),
    ],
)
def test_small_products_and_those_of_raw_inputs_stay_in_float32(rng, make, products):
    graph = make(rng)
    backend, (batch, carry) = CpuBackend(graph, 1, int16=True), random_work(rng, graph, [3, 2])
    assert backend.int16_products == products
    exact = CpuBackend(graph, 1).advance(batch, Carry.join([carry]))
    assert np.array_equal(backend.advance(batch, Carry.join([carry])), exact) == (not products)
    assert_matches_reference(backend, graph, batch, carry, TOLERANCE)


def test_raw_columns_may_differ_greatly_in_size(rng, variant):
    scales, cell = np.geomspace(1e-9, 1e9, 64), CELLS["gru"](rng, 64, 64)
    cell = replace(cell, input_weight=cell.input_weight / scales)
    graph = chain([layers.Recurrent(directions=(layers.Direction(cell=cell),))])
    batch, carry = random_work(rng, graph, [9, 4])
    batch.steps *= scales.astype(np.float32)
    assert_matches_reference(in_int16(graph, variant), graph, batch, carry, TOLERANCE)
