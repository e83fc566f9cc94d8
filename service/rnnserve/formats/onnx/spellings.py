"""Exporters spell some layers as several nodes, which branch and join. This puts one node in their place."""

from collections.abc import Mapping, Sequence

from rnnserve.formats.onnx.graph import Node

SPELLED_LAYER_NORM = "layer norm, spelled out"
GUARDED_SOFTPLUS = "softplus with a threshold"


def join_spellings(nodes: Sequence[Node]) -> list[Node]:
    """The nodes that this leaves unused stay in the list."""
    makers = {name: node for node in nodes for name in node.outputs}
    return [_layer_norm_ending_at(node, makers) or _softplus_ending_at(node, makers) or node for node in nodes]


def _softplus_ending_at(where: Node, makers: Mapping[str, Node]) -> Node | None:
    """x if x > threshold else softplus(x)"""
    if (where.operator, len(where.inputs)) != ("Where", 3):
        return None
    above, x, softplus = makers.get(where.inputs[0]), where.inputs[1], makers.get(where.inputs[2])
    if above is None or (above.operator, above.inputs[:-1]) != ("Greater", (x,)):
        return None
    if softplus is None or (softplus.operator, softplus.inputs) != ("Softplus", (x,)):
        return None
    return Node(where.number, GUARDED_SOFTPLUS, where.name, above.inputs, where.outputs, {})


def _layer_norm_ending_at(divide: Node, makers: Mapping[str, Node]) -> Node | None:
    """(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon), as before opset 17."""

    def maker(node: Node | None, index: int, operator: str, inputs: int) -> Node | None:
        found = None if node is None else makers.get(node.inputs[index])
        return found if found is not None and (found.operator, len(found.inputs)) == (operator, inputs) else None

    if (divide.operator, len(divide.inputs)) != ("Div", 2):
        return None
    centred = maker(divide, 0, "Sub", 2)
    mean = maker(centred, 1, "ReduceMean", 1)
    add = maker(maker(divide, 1, "Sqrt", 1), 0, "Add", 2)
    variance = maker(add, 0, "ReduceMean", 1)
    square = maker(variance, 0, "Pow", 2)
    if not (centred and mean and add and variance and square):
        return None
    axes = {"axes": mean.attributes.get("axes")}
    if any(node.attributes not in (axes, axes | {"keepdims": 1}) for node in (mean, variance)):
        return None
    if mean.inputs[0] != centred.inputs[0] or square.inputs[0] != divide.inputs[0]:
        return None
    inputs = (centred.inputs[0], square.inputs[1], add.inputs[1])
    return Node(divide.number, SPELLED_LAYER_NORM, divide.name, inputs, divide.outputs, axes)
