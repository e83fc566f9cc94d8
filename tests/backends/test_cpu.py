"""The CPU kernels, in every variant that this CPU has, against the reference and against themselves."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnserve.backends import cpu
from rnnserve.backends.cpu import CpuBackend, available_variants
from rnnserve.errors import InputError, LoadError
from rnnserve.formats.builder import chain
from rnnserve.loading.model import Model
from rnnserve.model import layers
from rnnserve.model.batch import Batch, Carry
from rnnserve.model.functions import FUNCTION_NAMES, RELU, Function
from rnnserve.model.layers.cells import RnnCell
from rnnserve.serving.request import Request, join
from tests.support.chains import BOTH, CELLS, CHAINS, assert_matches_reference, linear, random_work, recurrent, run_row
from tests.support.server import wait_for

RAGGED = [3, 9, 1, 9, 4, 2, 7, 6, 1, 5, 8, 9, 2]


@pytest.fixture(params=available_variants(), scope="module")
def variant(request):
    return request.param


def check(rng, variant, chain_layers, lengths=RAGGED, keep=None, threads=1):
    graph = chain(chain_layers)
    assert_matches_reference(CpuBackend(graph, threads, variant), graph, *random_work(rng, graph, lengths, keep))


@pytest.mark.parametrize("kind", CELLS)
def test_cell_matches_the_reference(rng, variant, kind):
    for inputs, hidden in [(1, 1), (3, 16), (7, 33), (20, 101)]:
        check(rng, variant, [recurrent(rng, kind, inputs, hidden)])
    check(rng, variant, [recurrent(rng, kind, 5, 19, BOTH)])


@pytest.mark.parametrize("name", CHAINS)
def test_chain_matches_the_reference(rng, variant, name):
    check(rng, variant, CHAINS[name](rng))


@pytest.mark.parametrize("name", ["stack", "bidirectional", "tokens", "norms", "pool_mean", "pool_max"])
def test_long_sequences_cross_chunk_boundaries(rng, variant, name):
    check(rng, variant, CHAINS[name](rng), [640, 2, 333, 171])


def test_every_tile_shape(rng, variant):
    for rows in (*range(1, 14), 25):
        for hidden in range(3, 200, 15):
            check(rng, variant, [recurrent(rng, "rnn_tanh", 2, hidden)], [2] * rows)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_one_row_walks_the_weights_both_ways_at_every_size_of_block(rng, variant, kind):
    for hidden in range(20, 200, 11):
        check(rng, variant, [recurrent(rng, kind, 2, hidden)], [3])


@pytest.mark.parametrize(("kind", "inputs", "hidden"), [("rnn_tanh", 2, 4096), ("gru", 4096, 5), ("lstm", 3, 1001)])
def test_wide_layers(rng, variant, kind, inputs, hidden):
    check(rng, variant, [recurrent(rng, kind, inputs, hidden)], [2, 1])


def test_only_the_wanted_outputs_come_back(rng, variant):
    check(rng, variant, CHAINS["stack"](rng), [5, 700, 3, 8], keep=[0, 1, 3, 2])
    check(rng, variant, CHAINS["pool_mean"](rng), [5, 7, 3], keep=[0, 1, 0])


@pytest.mark.parametrize("name", ["tanh", "sigmoid"])
def test_gate_functions_keep_their_relative_accuracy(variant, name):
    sizes = np.concatenate([np.geomspace(1e-30, 80, 4000), np.linspace(1e-3, 12, 4000)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    actual = run_function(variant, Function(name), x)
    expected = np.tanh(x.astype(np.float64)) if name == "tanh" else 1 / (1 + np.exp(-x.astype(np.float64)))
    assert np.abs(actual - expected).max() < 2.5e-7
    assert np.abs(actual / expected - 1).max() < 1e-5


def test_gate_functions_saturate_exactly(variant):
    x = np.array([-np.inf, -1e30, -200, 200, 1e30, np.inf], np.float32)
    assert run_function(variant, Function("tanh"), x).tolist() == [-1, -1, -1, 1, 1, 1]
    assert run_function(variant, Function("sigmoid"), x).tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_no_function_hides_a_nan(variant, name):
    assert np.isnan(run_function(variant, Function(name, 0.3, 0.6), np.array([np.nan, -np.nan], np.float32))).all()


def run_function(variant, function, x):
    graph = chain([layers.Scale(multiply=np.ones(len(x)), add=np.zeros(len(x))), layers.Activation(function=function)])
    return CpuBackend(graph, 1, variant).advance(Batch(x[None], [1], [1]), Carry(np.empty((1, 0), np.float32), [0]))[0]


def build(name, rng):
    return chain(CHAINS[name](rng) if name in CHAINS else [recurrent(rng, name, 6, int(rng.integers(1, 70)))])


@settings(max_examples=150)
@given(
    name=st.sampled_from([*CELLS, *(name for name in CHAINS if not name.startswith("function"))]),
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=30),
    cuts=st.lists(st.integers(0, 40), max_size=5),
    seed=st.integers(0, 2**32),
)
def test_answers_are_bit_identical_alone_batched_and_chunked(variant, name, lengths, cuts, seed):
    rng = np.random.default_rng(seed)
    graph = build(name, rng)
    backend = CpuBackend(graph, 1, variant)
    batch, carry = random_work(rng, graph, lengths)
    alone = [
        run_row(backend, graph, batch, carry, row, () if graph.signature.runs_whole else cuts)
        for row in range(len(lengths))
    ]
    together = backend.advance(batch, carry)
    assert np.isfinite(together).all()
    assert together.tobytes() == b"".join(outputs.tobytes() for outputs, _ in alone)
    assert carry.states.tobytes() == b"".join(states.tobytes() for _, states in alone)


@pytest.mark.parametrize("hidden", [97, 160, 203, 400])
@pytest.mark.parametrize("kind", ["gru", "lstm_peepholes", "rnn_tanh", "cfc"])
def test_a_lone_row_that_looks_ahead_gives_the_bits_that_it_does_in_a_batch(rng, variant, kind, hidden):
    """The longest row is alone from an odd step or an even one, and for more than a chunk."""
    for reverse, lengths in [((False,), [9, 3, 1]), ((False,), [4, 200]), (BOTH, [8, 3]), (BOTH, [2, 7])]:
        graph = chain([recurrent(rng, kind, 3, hidden, reverse)])
        backend, (batch, carry) = CpuBackend(graph, 1, variant), random_work(rng, graph, lengths)
        assert_matches_reference(backend, graph, batch, Carry.join([carry]))
        twins = join(graph.signature, [Request.of(graph.signature, batch, carry)] * 2)[0]  # so no row is ever alone
        expected = backend.advance(twins, Carry.join([carry, carry]))[: sum(lengths)].tobytes()
        for cuts in [()] if reverse == BOTH else [(), (1, 2, 5)]:
            alone = [run_row(backend, graph, batch, carry, row, cuts)[0] for row in range(len(lengths))]
            assert np.concatenate(alone).tobytes() == expected
        assert backend.advance(batch, carry).tobytes() == expected


@pytest.mark.parametrize("reverse", [(False,), BOTH])
def test_threads_do_not_change_answers(rng, variant, reverse):
    graph = chain([recurrent(rng, "lstm", 30, 70, reverse)])
    batch, carry = random_work(rng, graph, rng.integers(1, 60, 230).tolist())
    backends = [CpuBackend(graph, threads, variant) for threads in (1, 2, 7)]

    def run(backend):
        own = Carry.join([carry])
        return backend.advance(batch, own).tobytes() + own.states.tobytes()

    expected = run(backends[0])
    assert [run(backend) for backend in backends[1:]] == [expected] * 2
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, backends * 2)) == [expected] * 6


@pytest.mark.parametrize(
    ("hidden", "lengths"), [(290, [150]), (290, [40, 1, 33, 7]), (290, [9] * 30), (530, [14, 3])], ids=str
)  # at 530, the threads share each band of a step that looks ahead
@pytest.mark.parametrize("kind", ["gru", "lstm", "cfc"])
def test_threads_that_share_a_step_do_not_change_answers(rng, variant, kind, hidden, lengths, monkeypatch):
    monkeypatch.setattr("rnnserve.backends.cpu._core_time", lambda: 7)  # more than there are, so helpers are held up
    graph = chain([recurrent(rng, kind, 30, hidden, (False, True)), linear(rng, 2 * hidden, 401)])
    batch, carry = random_work(rng, graph, lengths)

    def run(threads):
        own = Carry.join([carry])
        return CpuBackend(graph, threads, variant).advance(batch, own).tobytes() + own.states.tobytes()

    assert_matches_reference(CpuBackend(graph, 2, variant), graph, batch, Carry.join([carry]))
    assert len(set(map(run, (1, 2, 3, 7)))) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_thread_outlives_a_call(rng):
    graph, tasks = chain([recurrent(rng, "gru", 30, 290)]), Path("/proc/self/task")
    backend, before = CpuBackend(graph, 2), set(tasks.iterdir())
    backend.advance(*random_work(rng, graph, [200]))
    wait_for(lambda: set(tasks.iterdir()) <= before)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "50000 100000\n"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": "25000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.25),
        ({"cpu.max": "max 100000", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_containers_quota_is_read(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(cpu, "_CGROUP", tmp_path)
    unlimited = cpu._core_time.__wrapped__()
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cpu._core_time.__wrapped__() == (cores or unlimited)


@pytest.mark.parametrize("name", [*CELLS, "norms", "pool_max", "pool_mean"])
def test_a_poisoned_row_stays_poisoned_and_spares_the_others(rng, variant, name):
    graph = build(name, rng)
    backend = CpuBackend(graph, 1, variant)
    batch, carry = random_work(rng, graph, [4, 4, 4])
    clean = backend.advance(batch, Carry.join([carry])).reshape(3, -1, graph.signature.output_columns)
    batch.steps[7] = np.nan
    poisoned = backend.advance(batch, carry).reshape(clean.shape)
    assert np.isnan(poisoned[1, -1]).all()
    assert np.isfinite(clean).all() and np.array_equal(poisoned[[0, 2]], clean[[0, 2]])


def test_overflow_names_the_sequence_and_the_step(variant):
    one = np.ones((1, 1))
    cell = RnnCell(
        input_weight=one[None], hidden_weight=1e10 * one[None], input_bias=0 * one, hidden_bias=0 * one, activation=RELU
    )
    graph = chain([layers.Recurrent(directions=(layers.Direction(cell=cell),))])
    with pytest.raises(InputError) as caught:
        Model("m", graph, CpuBackend(graph, 1, variant)).run([np.ones((2, 1)), np.ones((9, 1))])
    assert (caught.value.code, caught.value.sequence, caught.value.step) == ("non_finite_output", 1, 4)


def test_the_callers_floating_point_mode_is_restored(rng, variant):
    check(rng, variant, CHAINS["stack"](rng))
    assert np.float32(1e-38) * np.float32(0.01) > 0


def test_a_setting_forces_a_variant(rng, monkeypatch):
    graph = chain(CHAINS["stack"](rng))
    monkeypatch.setenv("RNNSERVE_CPU_KERNELS", "simd128")
    assert CpuBackend(graph).kernels == "simd128"
    monkeypatch.setenv("RNNSERVE_CPU_KERNELS", "mmx")
    with pytest.raises(LoadError, match=r"'mmx'.*simd128"):
        CpuBackend(graph)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda batch, carry: batch.lengths.__setitem__(0, 4),
        lambda batch, carry: batch.steps.view(np.int32).__setitem__(0, 11),
        lambda batch, carry: batch.steps.view(np.int32).__setitem__(0, -1),
        lambda batch, carry: carry.positions.__setitem__(0, 699),
        lambda batch, carry: setattr(carry, "states", carry.states[:1]),
        lambda batch, carry: setattr(batch, "steps", batch.steps.astype(np.int64)),
    ],
)
def test_the_engine_refuses_what_would_reach_outside_its_buffers(rng, spoil):
    graph = chain(CHAINS["tokens"](rng))
    batch, carry = random_work(rng, graph, [3, 2])
    spoil(batch, carry)
    with pytest.raises(ValueError):
        CpuBackend(graph).advance(batch, carry)
