"""What a manifest's `scale` entries say of the units of its first input and its first output."""

from collections.abc import Iterator, Sequence

import numpy as np

from rnnserve.formats.source import Assumption
from rnnserve.loading.manifest.assemble import BuiltEntry
from rnnserve.loading.manifest.file import Manifest
from rnnserve.model.graph import Graph
from rnnserve.model.layers import Layer, Scale
from rnnserve.model.node import Node, Value

# Requests are read as float32. A column whose centre is this many times its spread loses 3e-4 of the spread to that.
MAX_CENTRE = 5000
ROUNDING_ADVICE = "subtract a nearby number from it before it is sent, and scale what is left"


def rounding_assumptions(graph: Graph, pieces: Sequence[BuiltEntry], manifest: Manifest) -> Iterator[Assumption]:
    """A scaler usually ran in float64 in training, so its column kept digits that a request cannot."""
    offsets = np.zeros(1)
    for scale in _input_scales(graph, pieces):
        offsets = offsets * scale.multiply + scale.add
    column = int(np.abs(offsets).argmax())
    if abs(offsets[column]) > MAX_CENTRE and not manifest.float32_inputs:
        name = repr(manifest.features[column]) if column < len(manifest.features) else column
        sentence = (
            f"column {name} is taken to have been float32 before it was scaled, though its centre is "
            f"{abs(offsets[column]):.3g} times its spread, so that rounds much of it away. If not, {ROUNDING_ADVICE}"
        )
        yield Assumption(sentence, "float32_inputs", True, example_shows=False)


def scales_one_side(graph: Graph, pieces: Sequence[BuiltEntry]) -> bool:
    end = next(iter(graph.outputs.values()))
    while isinstance(end, Node) and end.layer.kind == "last":
        end = end.inputs[0]
    return bool(_input_scales(graph, pieces)) != (isinstance(end, Node) and end.layer in _scales(graph, pieces))


def _scales(graph: Graph, pieces: Sequence[BuiltEntry]) -> list[Scale]:
    """Those within a file's own layers or modules were part of the model as it was trained."""
    trained = {
        layer for piece in pieces if piece.spec is None or piece.spec.type != "scale" for layer in piece.built.layers
    }
    return [layer for layer in graph.layers if isinstance(layer, Scale) and layer not in trained]


def _input_scales(graph: Graph, pieces: Sequence[BuiltEntry]) -> list[Scale]:
    return leading_scales(graph, graph.inputs[0], _scales(graph, pieces))


def leading_scales(graph: Graph, value: Value, among: Sequence[Layer]) -> list[Scale]:
    """The scale layers that `value` goes through before any other layer, in order."""
    found = []
    for node in graph.nodes:
        if node.inputs[0] is value and isinstance(node.layer, Scale) and node.layer in among:
            value = node
            found.append(node.layer)
    return found
