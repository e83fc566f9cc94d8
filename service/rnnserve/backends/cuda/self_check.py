"""Runs a small ragged batch on the GPU, and compares it with the reference."""

from dataclasses import replace

import numpy as np

from rnnserve.backends.contract import Backend
from rnnserve.backends.cuda.device import FLOAT, Device
from rnnserve.backends.cuda.products import Matrix, Product
from rnnserve.backends.reference import ReferenceBackend
from rnnserve.compiler.operations import FusedScan
from rnnserve.model.batch import Batch, Carry, random_steps
from rnnserve.model.graph import Graph
from rnnserve.model.layers import Mask, Recurrent, Scan
from rnnserve.model.node import Input, Node
from rnnserve.model.tensors import Array
from rnnserve.model.timeline import Timeline
from rnnserve.model.tolerance import Comparison, Tolerance, compare

LENGTHS = (2, 5, 1, 4, 1, 1, 3, 1, 2, 1)  # unsorted, odd and even, and more rows than one tile of the grid kernel
TALL_TILE_LENGTHS = tuple(1 + row % 3 for row in range(61))  # on one team: a full tile of 32, and a ragged one
TOLERANCE = 1e-4
_NUDGE = 1e-5  # about a hundred float32 roundings
_LARGEST = 1e30  # past this, float32 may overflow where the reference does not


class SelfCheck:
    def __init__(self, graph: Graph, tolerance: float, least_lengths: tuple[int, ...] = LENGTHS) -> None:
        rng, signature = np.random.default_rng(0), graph.signature
        shortest = signature.nearest_length(1)
        lengths = [signature.nearest_length(length + shortest - 1) for length in least_lengths]
        if signature.overhead_steps or signature.shortest:  # the reference is slow, and these may be long
            lengths = lengths[:2]
        count, total = len(lengths), sum(lengths)
        self.steps = total
        steps, is_number = random_steps(signature, total, rng), np.ones(signature.input_columns, bool)
        for port in signature.inputs:
            is_number[port.columns] = not port.vocabulary_size
        for node in graph.nodes:
            if isinstance(node.layer, Mask):
                steps[2::3, is_number] = node.layer.value
        for port in signature.inputs:
            if port.time is None:
                steps[:, port.columns] = steps[:count, port.columns].repeat(lengths, 0)
        timespans = 2 * rng.random(total, np.float32) if signature.accepts_timespans else None
        self._batch = Batch(steps, lengths, [max(1, rows - 1) for rows in signature.output_rows(lengths)], timespans)
        self._carry = Carry(
            rng.uniform(-1, 1, (count, signature.state_size)).astype(np.float32),
            [max(lengths) - length if signature.streamable else 0 for length in lengths],
            np.zeros((count, signature.accumulator_size)) if signature.accumulator_size else None,
        )
        reference = ReferenceBackend(graph)
        if Scan in map(type, graph.layers):  # a cell of the user's may divide by its state, so take one that it reaches
            self._carry.states[:] = _run(reference, self._batch, Carry.first(signature, count))[1]
        self._expected = _run(reference, self._batch, self._carry)

        # Large weights magnify rounding, and a right kernel must not be dropped for that. So allow as much again as
        # the reference itself moves when its input is nudged.
        def nudged(values: Array) -> Array:
            return (values * (1 + _NUDGE * rng.standard_normal(values.shape))).astype(np.float32)

        moves = (
            is_number & (steps != steps[:, :1]).any(axis=1, keepdims=True)
            if Mask in map(type, graph.layers)
            else is_number
        )
        batch = replace(self._batch, steps=np.where(moves, nudged(steps), steps))
        moved = _run(reference, batch, replace(self._carry, states=nudged(self._carry.states)))
        self._tolerances = [
            Tolerance(absolute=_compare(got, expected, Tolerance()).error, of_largest=tolerance)
            for got, expected in zip(moved, self._expected, strict=True)
        ]

    def fault(self, backend: Backend) -> str | None:
        """What is wrong with `backend`'s answer, if anything."""
        actual = _run(backend, self._batch, self._carry)
        for what, got, expected, tolerance in zip(
            ("outputs", "states"), actual, self._expected, self._tolerances, strict=True
        ):
            if fault := _fault(what, _compare(got, expected, tolerance)):
                return fault
        return None


def scan_alone(scan: FusedScan) -> Graph:
    """A model that lowers to just this scan."""
    x = Input(name="input", label="the input", width=scan.source.width, time=Timeline())
    masks = [Node(layer=Mask(value=0.0), inputs=(x,), label="the mask")] * scan.cell.skips
    cell = Node(layer=Recurrent(directions=(scan.origin,)), inputs=(x,), label="the cell", mask=next(iter(masks), None))
    for node in (*masks, cell):
        node.infer()
    return Graph([x], [*masks, cell], {"output": cell})


def product_fault(device: Device, product: Product) -> str | None:
    """The same for a matrix product, with strided rows, and adding to a first result."""
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((70, 40), np.float32), rng.standard_normal((67, 37), np.float32)
    expected = 2 * x[:, :37].astype(np.float64) @ weight.T
    x_pointer, matrix, y = device.upload(x), Matrix(device, weight), device.allocate(expected.size)
    for add in (False, True):
        product(x_pointer, x.shape[1], matrix, y, len(x), add)
    actual = device.download(y, expected.size * FLOAT).view(np.float32).reshape(expected.shape)
    tolerance = Tolerance(of_largest=TOLERANCE / 10)  # tight enough to notice TF32
    return _fault("products", compare(actual, expected, tolerance))


def _run(backend: Backend, batch: Batch, carry: Carry) -> tuple[Array, Array]:
    carry = Carry.join([carry])
    return backend.advance(batch, carry), carry.states


def _compare(actual: Array, expected: Array, tolerance: Tolerance) -> Comparison:
    """Rows that overflow in the reference say nothing."""
    in_range = (np.abs(expected) < _LARGEST).all(axis=1)
    return compare(actual[in_range], expected[in_range], tolerance)


def _fault(what: str, worst: Comparison) -> str | None:
    return None if worst.matches else f"its {what} are off by {worst.error:.2g}, where {worst.allowed:.2g} is allowed"
