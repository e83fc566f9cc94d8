"""GRU, LSTM, SimpleRNN and those of ncps, alone, as the cells of an RNN layer, or both ways in a Bidirectional."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnserve.formats.keras.activations import function
from rnnserve.formats.keras.config import SAVE_AGAIN, Config
from rnnserve.formats.keras.graph import with_paths
from rnnserve.formats.keras.ncps_config import NCPS_CELLS, NCPS_LAYERS, cell_of, cell_weights, ncps_cell
from rnnserve.formats.keras.network import CallError, KerasTensor, Network
from rnnserve.formats.keras.refusals import CUDNN, check_servable, unsupported
from rnnserve.formats.keras.weights import Weights
from rnnserve.model.layers import Direction, Linear, Merge, Pool, Recurrent, Scale, Slice
from rnnserve.model.layers.cells import Cell, GruCell, LstmCell, RnnCell
from rnnserve.model.node import Input, Node, Value

RECURRENT_LAYERS = ("GRU", "LSTM", "SimpleRNN", "RNN", "Bidirectional")

# For each of our gates, the Keras block that it is. A Keras GRU has update, reset, candidate.
_GATE_BLOCKS = {"GRU": [1, 0, 2], "LSTM": [0, 1, 2, 3], "SimpleRNN": [0]}
_FINALS: dict[str, Any] = {"hidden": "final_hidden", "cell": "final_cell"}
_MERGE_FACTORS = {"sum": 1.0, "ave": 0.5}


@dataclass(frozen=True)
class DirectionConfig:
    """One direction of a recurrent layer."""

    layer: Config
    cells: list[Weights]  # stacked; each one's `layer` has its settings
    backwards: bool
    return_sequences: bool


def directions_of(layer: Config, path: str, trainable: bool) -> list[DirectionConfig]:
    if layer.kind != "Bidirectional":
        return [_direction(layer, path, trainable)]
    forward = Config(layer.raw("layer"))
    backward = layer.raw("backward_layer")
    if backward is None:  # Keras 2 leaves out a backward layer that mirrors the forward one
        backward = forward.entry | {
            "config": forward.settings | {"go_backwards": not forward.get("go_backwards", bool)}
        }
    first = _direction(forward, f"{path}/forward_layer", trainable)
    second = _direction(Config(backward), f"{path}/backward_layer", trainable)
    if first.backwards == second.backwards or first.return_sequences != second.return_sequences:
        raise layer.refuse(f"has directions that do not mirror each other; {SAVE_AGAIN}")
    if len(first.cells) + len(second.cells) > 2:
        raise layer.refuse("has stacked cells, which cannot be served both ways; stack Bidirectional layers instead")
    layer.expect("merge_mode", "concat", "mul", None, *_MERGE_FACTORS, way_out="use concat, sum, ave or mul")
    return [first, second]


def _direction(layer: Config, path: str, trainable: bool) -> DirectionConfig:
    check_servable(layer)
    own = Config(layer.raw("cell")) if layer.kind == "RNN" else cell_of(layer) if layer.kind in NCPS_LAYERS else layer
    cells = [(own, "cell")]
    if (stack := cells[0][0]).kind == "StackedRNNCells" and stack.is_built_in:
        cells = [
            (cell, f"cell/cells/{at.partition('/')[2]}")
            for cell, at in with_paths(map(Config, stack.get("cells", list)))
        ]
        stack.finish()
    trainable, wanted = trainable and layer.get("trainable", bool, True), []
    for cell, place in cells or [(stack, "")]:
        check_servable(cell)
        if cell.is_ncps and cell.kind in NCPS_CELLS and len(cells) == 1:
            wanted.append(cell_weights(cell, f"{path}/{place}", trainable))
            continue
        if cell.kind not in (_GATE_BLOCKS if cell is layer else [f"{kind}Cell" for kind in _GATE_BLOCKS]):
            raise unsupported(cell)
        roles = ("kernel", "recurrent_kernel", "bias")[: 3 if cell.get("use_bias", bool) else 2]
        wanted.append(Weights(cell, f"{path}/{place}", trainable, roles))
    layer.expect("time_major", False, way_out="build the model with time_major=False and copy the weights in")
    layer.raw("stateful")  # state crosses requests only where the client sends it back, or uses a stream
    layer.raw("return_state")
    result = DirectionConfig(layer, wanted, layer.get("go_backwards", bool), layer.get("return_sequences", bool))
    if own is not layer:
        layer.finish()
    return result


def recurrent_layer(
    net: Network,
    layer: Config,
    configs: list[DirectionConfig],
    x: KerasTensor,
    starts: list[KerasTensor],
    mask: Value | None,
) -> list[KerasTensor]:
    """Its output, and then the states if it returns them."""
    x, first, is_reversed = net.steps(x), configs[0], x.reversed_by is not None
    net.is_stateful |= any(config.layer.settings.get("stateful") for config in configs)
    if any(weights.layer.is_ncps for weights in first.cells):
        starts = _without_timespans(net, x, starts)
    zeroes = mask is not None and _zeroes_masked_steps(net, configs, bool(starts))
    value, states, given = x.value, [], [net.features(start).value for start in starts]
    for level in zip(*(config.cells for config in configs), strict=True):
        cells = [_cell(weights, value.width or None, net.is_keras_2) for weights in level]
        directions = tuple(
            Direction(cell=cell, reverse=config.backwards != is_reversed)
            for (cell, _), config in zip(cells, configs, strict=True)
        )
        parts: tuple[str, ...] = ("hidden",)
        if directions[0].cell.has_cell_state:
            parts = ("cell", "hidden") if level[0].layer.is_ncps else ("hidden", "cell")
        count = len(parts) * len(directions)
        if starts and len(given) < count:
            raise CallError(f"is given too few tensors as its initial_state; {SAVE_AGAIN}")
        value = node = _add_with_initial_state(net, Recurrent(directions=directions), value, mask, parts, given[:count])
        del given[:count]
        if first.layer.settings.get("return_state"):
            finals = [_split_directions(net, net.add(Pool(method=_FINALS[part]), node), directions) for part in parts]
            states += [state for direction in zip(*finals, strict=True) for state in direction]
    if given:
        raise CallError("is given tensors beyond its initial_state, which cannot be served")
    net.states.update(states)

    output_map, goes_back = joined_maps(cells), any(each.reverse for each in directions)
    if output_map and mask and first.return_sequences and not zeroes:
        raise CallError("gives masked steps through an output map, which cannot be served; send sequences unpadded")
    if not first.return_sequences:
        if goes_back and any(cell.output_size != cell.hidden_size for cell, _ in cells):
            raise CallError("runs backwards with fewer outputs than units, which needs return_sequences=True")
        value = net.then(net.add(Pool(method="final_hidden" if goes_back else "last"), value), *output_map)
        outputs = [KerasTensor(each, "f") for each in _merged(net, layer, value, directions)]
    else:
        value = net.then(value, *output_map)
        value = net.product(value, mask) if mask and zeroes else value
        passed_on = x.mask if net.version < (3, 16) else None
        # A Bidirectional's outputs are in the order of its first direction's.
        reversed_by = (None if is_reversed else layer) if first.backwards else x.reversed_by
        if first.backwards and (mask or passed_on):
            raise CallError("has go_backwards=True, so its steps no longer match their mask, which cannot be served")
        outputs = [KerasTensor(each, "tf", passed_on, reversed_by) for each in _merged(net, layer, value, directions)]
    return [*outputs, *(KerasTensor(state, "f") for state in states)]


def _without_timespans(net: Network, x: KerasTensor, given: list[KerasTensor]) -> list[KerasTensor]:
    """ncps.tf takes (x, timespans). They become the request's `timespans`."""
    spans = given[0].value if given and given[0].value.time else None
    if spans and not (
        isinstance(spans, Input) and spans.width == 1 and spans.time == x.value.time and not x.reversed_by
    ):
        raise CallError("takes timespans that are not an input of the model with one number for each of its steps")
    net.timespans.add(spans)
    return given[1:] if spans else given


def _zeroes_masked_steps(net: Network, configs: list[DirectionConfig], is_started: bool) -> bool:
    """Otherwise a masked step repeats the output before it."""
    first, settings = configs[0], configs[0].layer.settings
    zeroes = first.return_sequences if len(configs) > 1 else bool(settings.get("zero_output_for_mask"))
    if zeroes and not first.return_sequences:
        raise CallError("has zero_output_for_mask without return_sequences, which cannot be served")
    is_odd = (settings.get("unroll") if zeroes else is_started and first.return_sequences) and not net.is_keras_2
    if is_odd or (net.version < (2, 4) and (zeroes or is_started)):
        raise CallError(
            "gives outputs at masked steps that depend on the backend of this Keras, which the file does not name; "
            "build the model without masking, copy the weights in with set_weights(), and send sequences unpadded"
        )
    return zeroes


def _add_with_initial_state(
    net: Network, layer: Recurrent, x: Value, mask: Value | None, parts: tuple[str, ...], given: list[Value]
) -> Node:
    """`given` is empty, or has each direction's parts in turn."""
    sources = {f"start_{part}": given[at :: len(parts)] for at, part in enumerate(parts) if given}
    edges = {key: net.add(Merge(method="concat"), *each) if each[1:] else each[0] for key, each in sources.items()}
    node = net.add(layer, x, mask=mask, **edges)
    net.starts += [(node, key, values) for key, values in sources.items()]
    return node


def _split_directions(net: Network, value: Value, directions: tuple[Direction, ...]) -> list[Value]:
    if len(directions) == 1:
        return [value]
    first = directions[0].cell
    size = first.output_size if value.width == sum(each.cell.output_size for each in directions) else first.hidden_size
    return [net.add(Slice(start=start, stop=stop), value) for start, stop in ((0, size), (size, value.width))]


def joined_maps(cells: Sequence[tuple[Cell, list[Scale]]]) -> list[Scale]:
    """The output maps of an LTC's directions, as one."""
    maps = [each for _, output_map in cells for each in output_map]
    if not maps:
        return []
    return [Scale(multiply=np.hstack([each.multiply for each in maps]), add=np.hstack([each.add for each in maps]))]


def _cell(weights: Weights, width: int | None, is_keras_2: bool) -> tuple[Cell, list[Scale]]:
    return ncps_cell(weights, is_keras_2) if weights.layer.is_ncps else (gated_cell(weights, width, is_keras_2), [])


def gated_cell(weights: Weights, width: int | None, is_keras_2: bool) -> Cell:
    layer = weights.layer
    kind = layer.kind.removesuffix("Cell")
    blocks, units = _GATE_BLOCKS[kind], layer.get("units", int)
    gates, columns = len(blocks), len(blocks) * units
    reset_after = kind == "GRU" and layer.get("reset_after", bool, False)  # absent before Keras 2.1.5

    kernel = weights.tensor("kernel", width, columns)
    recurrent_kernel = weights.tensor("recurrent_kernel", units, columns)
    if "bias" in weights.roles and weights.found["bias"].shape == (2 * columns,):
        raise weights.layer.refuse(CUDNN)
    biases = np.zeros((2, columns))  # input, recurrent
    if "bias" in weights.roles and reset_after:
        biases[:] = weights.tensor("bias", 2, columns)
    elif "bias" in weights.roles:
        biases[0] = weights.tensor("bias", columns)
    tensors: dict[str, Any] = {
        "input_weight": kernel.T.reshape(gates, units, len(kernel))[blocks],
        "hidden_weight": recurrent_kernel.T.reshape(gates, units, units)[blocks],
        "input_bias": biases[0].reshape(gates, units)[blocks],
        "hidden_bias": biases[1].reshape(gates, units)[blocks],
    }

    activation = function(layer, "activation", is_keras_2)
    if kind == "SimpleRNN":
        return RnnCell(**tensors, activation=activation)
    gate = function(layer, "recurrent_activation", is_keras_2)
    if kind == "GRU":
        return GruCell(**tensors, reset_after=reset_after, gate_activation=gate, candidate_activation=activation)
    return LstmCell(**tensors, gate_activation=gate, candidate_activation=activation, output_activation=activation)


def _merged(net: Network, layer: Config, value: Value, directions: tuple[Direction, ...]) -> list[Value]:
    """`value` has the directions' outputs, joined."""
    if len(directions) == 1 or layer.raw("merge_mode") == "concat":
        return [value]
    if "merge_mode" in layer.settings and layer.raw("merge_mode") is None:
        return _split_directions(net, value, directions)
    mode, size = layer.get("merge_mode", str), directions[0].cell.output_size
    if value.width != 2 * size:
        raise layer.refuse_setting("merge_mode", "but its directions differ in width; use concat")
    if mode == "mul":
        return [net.product(*_split_directions(net, value, directions))]
    half = np.eye(size, dtype=np.float32) * _MERGE_FACTORS[mode]
    return [net.add(Linear(weight=np.hstack([half, half]), bias=np.zeros(size, np.float32)), value)]
