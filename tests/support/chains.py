"""Seeded random layers and batches, and the comparison that every numeric test uses."""

import numpy as np

from rnnserve.backends.reference import ReferenceBackend
from rnnserve.formats.builder import chain
from rnnserve.loading.model import Model
from rnnserve.model import layers
from rnnserve.model.batch import Batch, Carry
from rnnserve.model.functions import FUNCTION_NAMES, LECUN_TANH, RELU, Function
from rnnserve.model.graph import Graph
from rnnserve.model.layers.cells import BackboneLayer, CfcBlock, CfcCell, GruCell, LstmCell, LtcCell, RnnCell, Synapses


def assert_close(actual, expected, tolerance):
    """The largest error, divided by the larger of 1 and the largest expected value."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    assert np.isfinite(actual).all() and np.isfinite(expected).all()
    error = np.abs(actual - expected).max(initial=0) / max(1.0, np.abs(expected).max(initial=0))
    assert error <= tolerance, f"error {error:.3g} is over {tolerance}"


def weights(rng, *shape):
    return rng.uniform(-1, 1, shape) / np.sqrt(shape[-1])


def biases(rng, *shape):
    return rng.uniform(-0.5, 0.5, shape)


def gated(cell_type, rng, inputs, hidden, **options):
    gates = cell_type.gates
    return cell_type(
        input_weight=weights(rng, gates, hidden, inputs),
        hidden_weight=weights(rng, gates, hidden, hidden),
        input_bias=biases(rng, gates, hidden),
        hidden_bias=biases(rng, gates, hidden),
        **options,
    )


def cfc_block(rng, inputs, hidden, mode="default", backbone=(), activation=LECUN_TANH):
    width, stack = inputs + hidden, []
    for units in backbone:
        stack.append(BackboneLayer(weight=weights(rng, units, width), bias=biases(rng, units), activation=activation))
        width = units
    heads = 1 if mode == "pure" else 4
    pure = {"w_tau": biases(rng, hidden), "a": biases(rng, hidden)} if mode == "pure" else {}
    return CfcBlock(
        mode=mode,
        backbone=tuple(stack),
        weight=weights(rng, heads, hidden, width),
        bias=biases(rng, heads, hidden),
        **pure,
    )


def dense_cfc(rng, inputs, hidden, **options):
    return CfcCell(blocks=(cfc_block(rng, inputs, hidden, **options),))


def wired_cfc(rng, inputs, hidden, memory=False, **options):
    sizes = [inputs, 5, 3, hidden]
    blocks = tuple(cfc_block(rng, sizes[k], sizes[k + 1]) for k in range(3))
    return CfcCell(blocks=blocks, memory=gated(LstmCell, rng, inputs, hidden + 8) if memory else None, **options)


def ltc(rng, inputs, hidden, memory=False, motors=None, **options):
    def synapses(sources):
        shape = (sources, hidden)
        return Synapses(
            weight=rng.uniform(0, 1, shape) * (rng.random(shape) < 0.6),
            sigma=rng.uniform(1, 4, shape),
            mu=rng.uniform(-0.5, 0.8, shape),
            reversal=rng.choice([-1.0, 1.0], shape),
        )

    return LtcCell(
        input_scale=1 + biases(rng, inputs),
        input_offset=biases(rng, inputs),
        sensory=synapses(inputs),
        recurrent=synapses(hidden),
        capacitance=rng.uniform(0.4, 0.6, hidden),
        leak=rng.uniform(0.1, 1, hidden),
        leak_reversal=biases(rng, hidden),
        output_size=motors or hidden,
        memory=gated(LstmCell, rng, inputs, hidden) if memory else None,
        **options,
    )


HARD_SIGMOID = Function("hard_sigmoid", 0.2, 0.5)
SOFTSIGN = Function("softsign")

# name -> (rng, I, H) -> cell
CELLS = {
    "gru": lambda *shape: gated(GruCell, *shape),
    "gru_reset_before": lambda *shape: gated(GruCell, *shape, reset_after=False),
    "gru_no_carry": lambda *shape: gated(GruCell, *shape, reset_after=False, carry_state=False),
    "gru_custom": lambda *shape: gated(
        GruCell, *shape, gate_activation=HARD_SIGMOID, candidate_activation=SOFTSIGN, gate_clip=0.9, state_clip=0.3
    ),
    "gru_reset_before_custom": lambda *shape: gated(GruCell, *shape, reset_after=False, gate_clip=0.7),
    "rnn_tanh": lambda *shape: gated(RnnCell, *shape),
    "rnn_relu": lambda *shape: gated(RnnCell, *shape, activation=RELU),
    "lstm": lambda *shape: gated(LstmCell, *shape),
    "lstm_peepholes": lambda rng, inputs, hidden: gated(
        LstmCell, rng, inputs, hidden, peepholes=biases(rng, 3, hidden)
    ),
    "lstm_custom": lambda *shape: gated(
        LstmCell, *shape, input_forget=True, output_activation=SOFTSIGN, gate_clip=0.9, state_clip=0.3
    ),
    "cfc": dense_cfc,
    "cfc_no_gate": lambda *shape: dense_cfc(*shape, mode="no_gate"),
    "cfc_pure": lambda *shape: dense_cfc(*shape, mode="pure"),
    "cfc_backbone": lambda *shape: dense_cfc(*shape, backbone=(21, 18)),
    "cfc_pure_gelu_backbone": lambda *shape: dense_cfc(*shape, mode="pure", backbone=(9,), activation=Function("gelu")),
    "cfc_wired": wired_cfc,
    "cfc_wired_memory": lambda *shape: wired_cfc(*shape, memory=True),
    "cfc_motor_no_timespans": lambda *shape: wired_cfc(*shape, motor_size=1, uses_timespans=False),
    "ltc": lambda *shape: ltc(*shape, ode_unfolds=3),
    "ltc_memory_motor": lambda *shape: ltc(*shape, memory=True, motors=1, ode_unfolds=2),
}


def recurrent(rng, kind, inputs, hidden, reverse=(False,)):
    return layers.Recurrent(
        directions=tuple(layers.Direction(cell=CELLS[kind](rng, inputs, hidden), reverse=flag) for flag in reverse)
    )


def linear(rng, inputs, outputs):
    return layers.Linear(weight=weights(rng, outputs, inputs), bias=biases(rng, outputs))


def norm(norm_type, rng, size, **options):
    return norm_type(gain=1 + biases(rng, size), bias=biases(rng, size), **options)


BOTH = (False, True)

# name -> rng -> layers. Together they hold every layer type, before and after pooling.
CHAINS = {
    "stack": lambda rng: [recurrent(rng, "gru", 5, 19), recurrent(rng, "lstm", 19, 7), linear(rng, 7, 3)],
    "bidirectional": lambda rng: [recurrent(rng, "lstm", 3, 9, BOTH), recurrent(rng, "gru", 18, 17, BOTH)],
    "bidirectional_cfc": lambda rng: [
        recurrent(rng, "cfc_wired_memory", 3, 4, BOTH),
        layers.Pool(method="final_hidden"),
    ],
    "reversed_last": lambda rng: [recurrent(rng, "rnn_tanh", 2, 6, (True,)), layers.Pool(method="last")],
    "tokens": lambda rng: [
        layers.Embedding(table=rng.normal(size=(11, 6))),
        layers.PositionalEncoding(size=6, max_sequence_size=700),
        recurrent(rng, "gru", 6, 10),
        linear(rng, 10, 11),
        layers.Softmax(log=True),
    ],
    "positional_alone": lambda rng: [layers.PositionalEncoding(size=7, max_sequence_size=700)],
    "norms": lambda rng: [
        layers.Scale(multiply=1 + biases(rng, 21), add=biases(rng, 21)),
        norm(layers.BatchNorm, rng, 21, mean=biases(rng, 21), variance=1 + biases(rng, 21)),
        norm(layers.LayerNorm, rng, 21),
        recurrent(rng, "cfc_backbone", 21, 5),
        norm(layers.LayerNorm, rng, 5, eps=0.1, eps_outside_root=True),
        layers.Scale(multiply=np.array([2.0]), add=np.array([-1.0])),
    ],
    **{
        f"pool_{method}": lambda rng, method=method: [
            recurrent(rng, "gru", 4, 18),
            layers.Pool(method=method),
            linear(rng, 18, 33),
            layers.Activation(function=RELU),
            linear(rng, 33, 3),
            layers.Softmax(),
        ]
        for method in ("last", "final_hidden", "mean", "max")
    },
    **{
        f"function_{name}": lambda rng, name=name: [
            layers.Scale(multiply=np.full(9, 3.0), add=np.zeros(9)),
            *[layers.Activation(function=Function("softplus"))] * (name in ("log", "log1p", "sqrt", "reciprocal")),
            layers.Activation(function=Function(name, 0.3, 0.6)),
        ]
        for name in FUNCTION_NAMES
    },
}


def random_work(rng, graph, lengths, keep=None):
    """A batch and a carry with random steps, timespans, initial states and positions. Some steps are all zeros."""
    signature, total, count = graph.signature, sum(lengths), len(lengths)
    steps = rng.normal(size=(total, signature.input_columns)).astype(np.float32)
    if any(isinstance(layer, layers.Mask) for layer in graph.layers):
        steps[rng.random(total) < 0.3] = 0
    for port in signature.inputs:
        if port.vocabulary_size:
            steps.view(np.int32)[:, port.columns] = rng.integers(0, port.vocabulary_size, (total, 1))
        if port.time is None:
            steps[:, port.columns] = steps[:count, port.columns].repeat(lengths, 0)
    timespans = rng.uniform(0, 2, total).astype(np.float32) if signature.accepts_timespans else None
    carry = Carry.first(signature, count)
    if signature.streamable:
        carry.positions[:] = (rng.integers(0, 50, count) * (rng.random(count) < 0.7)).tolist()
    carry.states[:] = rng.uniform(-1, 1, carry.states.shape)
    for node, at in graph.extra_at.items():
        if isinstance(node.layer, layers.Recurrent):  # flags
            carry.states[:, at : at + len(node.layer.directions)] = 0
    return Batch(steps, list(lengths), keep or list(signature.output_rows(list(lengths))), timespans), carry


def pooled(graph):
    return graph.signature.outputs[0].time is None


def run_row(backend, graph, batch, carry, row, cuts=()):
    """One row of a batch on its own, cut into chunks."""
    own, start, length = Carry.join([carry.rows(row, row + 1)]), sum(batch.lengths[:row]), batch.lengths[row]
    edges, outputs = sorted({0, length, *(cut % length for cut in cuts)}), []
    for begin, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        span = slice(start + begin, start + end)
        timespans = None if batch.timespans is None else batch.timespans[span]
        keep = int(end == length) if pooled(graph) else end - begin
        outputs.append(backend.advance(Batch(batch.steps[span], [end - begin], [keep], timespans), own))
    return np.concatenate(outputs), own.states


def assert_matches_reference(backend, graph, batch, carry, tolerance=2e-5):
    expected_carry = Carry.join([carry])
    expected = ReferenceBackend(graph).advance(batch, expected_carry)
    assert_close(backend.advance(batch, carry), expected, tolerance)
    assert_close(carry.states, expected_carry.states, tolerance)
    assert carry.positions == expected_carry.positions


def reference_model(chain_or_layers):
    graph = chain_or_layers if isinstance(chain_or_layers, Graph) else chain(chain_or_layers)
    return Model("reference", graph, ReferenceBackend(graph))
