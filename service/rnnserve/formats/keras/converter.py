"""Runs a Keras model's calls on KerasTensors, which builds the graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from rnnserve.errors import LoadError
from rnnserve.formats.keras.archive import Archive
from rnnserve.formats.keras.config import SAVE_AGAIN, Config, LayerError
from rnnserve.formats.keras.ends import add_inputs, finish, named
from rnnserve.formats.keras.graph import MODELS, Ref, flat, mapped
from rnnserve.formats.keras.masks import MASK_OPERATIONS, Booleans, boolean_operation, stated_mask
from rnnserve.formats.keras.merges import MERGE_LAYERS, merge_layer
from rnnserve.formats.keras.network import CallError, KerasTensor, Network
from rnnserve.formats.keras.operations import operate, operation_of
from rnnserve.formats.keras.recurrent import recurrent_layer
from rnnserve.formats.keras.shapes import SHAPE_LAYERS, shape_layer
from rnnserve.formats.keras.stepwise import stepwise_layer
from rnnserve.formats.keras.temporal import TEMPORAL_LAYERS, temporal_layer
from rnnserve.formats.keras.tree import LayerTree, read_tree
from rnnserve.formats.keras.weights import fill
from rnnserve.model.graph import Graph
from rnnserve.model.node import Input, Value

_BYTES_PER_FEATURE = 16  # the most that a layer with no stored tensors makes: a BatchNorm's four vectors
_BYTES_PER_CALL = 2048  # nested models that are each called many times must not take for ever


def convert(archive: Archive) -> tuple[Graph, int | None]:
    """The second is the length that its inputs state, unless that is only of a chunk of a longer sequence."""
    model = Config(archive.model)
    if model.kind not in MODELS or not model.is_built_in:
        raise LoadError(
            f"the model is of the custom class {model.kind[:80]!r}, whose code is not in the file; "
            "put its layers in a Sequential or functional model, and save that"
        )
    tree, net = read_tree(model, archive.is_keras_2), Network(archive)
    fill(archive, {branch.layer: branch.weights for branch in tree.inner.values()})
    with _layer_context(net, model):
        results = _Converter(net).model(tree, add_inputs(net, tree))
        if not all(isinstance(x, KerasTensor) for x in results):
            raise CallError("gives booleans, which cannot be served")
        if tree.topology is None:
            outputs = [(next(reversed(tree.inner), "output"), x) for x in results]
        else:
            by_ref = dict(zip(map(id, flat(tree.topology.outputs)), results, strict=True))
            outputs = [(name, by_ref[id(ref)]) for name, ref in named(tree.topology.outputs)]
        takes_state = any(isinstance(each, Input) for *_, values in net.starts for each in values)
        return finish(net, outputs), None if net.is_stateful or takes_state else next(iter(net.lengths.values()), None)


@contextmanager
def _layer_context(net: Network, layer: Config) -> Iterator[None]:
    """Adds the layer's name to what the model form refuses, such as a NaN, which NumPy need not warn of first."""
    outer, net.label = net.label, layer.label
    try:
        with np.errstate(all="ignore"):
            yield
    except LayerError:
        raise
    except CallError as error:
        raise layer.refuse(str(error)) from None
    except LoadError as error:
        if str(error).startswith(net.label):
            raise LayerError(str(error)) from None
        raise layer.refuse(f"cannot be loaded: {error}") from None
    net.label = outer


class _Converter:
    def __init__(self, net: Network) -> None:
        self._net = net
        self._called: set[LayerTree] = set()

    def model(self, model: LayerTree, inputs: list[Any]) -> list[Any]:
        if model.topology is None:
            for branch in model.inner.values():
                inputs = inputs if branch.layer.kind == "InputLayer" else self._call(branch, [inputs], {})
            return inputs
        ends = flat(model.topology.inputs)
        if len(ends) != len(inputs):
            raise CallError(f"has {len(ends)} inputs, but is given {len(inputs)}; {SAVE_AGAIN}")
        results = {(end.name, 0): [x] for end, x in zip(ends, inputs, strict=True)}

        def result(ref: Any) -> Any:
            if not isinstance(ref, Ref):
                return ref
            if not 0 <= ref.output < len(outputs := results.get((ref.name, ref.call), [])):
                raise CallError(f"reads an output that layer {ref.name[:80]!r} does not give; {SAVE_AGAIN}")
            return outputs[ref.output]

        for call in model.topology.calls:
            arguments, keywords = mapped([call.arguments, call.keywords], result)
            results[call.name, call.index] = self._call(model.inner[call.name], arguments, keywords)
        return list(map(result, flat(model.topology.outputs)))

    def _call(self, branch: LayerTree, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
        net, layer = self._net, branch.layer
        with _layer_context(net, layer):
            self._charge(branch, flat(arguments))
            if layer.kind in MASK_OPERATIONS or any(isinstance(each, Booleans) for each in flat(arguments)):
                return [boolean_operation(net, layer, arguments)]
            if name := operation_of(layer):
                results = [operate(net, layer, name, arguments, keywords)]
            else:
                results = self._layer(branch, flat(arguments), keywords)
            for key, value in keywords.items():
                if any(each is not None for each in flat(value)) and not (key == "training" and value is False):
                    raise CallError(
                        f"is called with the argument {key[:80]!r}, which cannot be served; call it without"
                    )
            for config in (layer, *(weights.layer for weights in branch.weights if not branch.inner)):
                config.finish()
            net.read.update(x.value for x in flat(arguments) if isinstance(x, KerasTensor) and x not in results)
            return results

    def _charge(self, branch: LayerTree, arguments: list[Any]) -> None:
        width = max((x.value.width for x in arguments if isinstance(x, KerasTensor)), default=0)
        self._net.spend(_BYTES_PER_FEATURE * width, f"takes {width} features")
        if branch in self._called:
            own = [] if branch.inner else branch.weights
            copied = sum(tensor.nbytes for weights in own for tensor in weights.found.values())
            self._net.spend(_BYTES_PER_CALL * (1 + len(arguments)) + copied, "is called many times")
        self._called.add(branch)

    def _layer(self, branch: LayerTree, inputs: list[Any], keywords: dict[str, Any]) -> list[KerasTensor]:
        """Takes from `keywords` those that it understands."""
        net, layer = self._net, branch.layer
        if branch.directions:
            inputs = [each for each in inputs + flat(keywords.pop("initial_state", None)) if each is not None]
        if not inputs or not all(isinstance(x, KerasTensor) for x in inputs):
            raise CallError("is called on a constant or on nothing, which cannot be served")
        masks = flat(keywords.pop("mask", None))
        if layer.kind in MODELS:
            masks += [None] * len(inputs)
            pairs = zip(inputs, masks, strict=False)
            return self.model(branch, [x if mask is None else replace(x, mask=stated_mask(mask)) for x, mask in pairs])
        if any(masks[1:]) or (layer.kind in MERGE_LAYERS and any(masks)):
            raise CallError("is called with masks of its own, which cannot be served; call it without")
        if layer.kind in MERGE_LAYERS:
            return [merge_layer(net, layer, inputs)]

        x, *states = inputs
        mask = x.mask if states == [] or net.is_keras_2 else None  # Keras 3 passes none beside an initial_state
        if any(masks):
            mask = stated_mask(masks)
            x = x if (3, 0) <= net.version < (3, 11) else replace(x, mask=mask)  # the one that is passed on
        if branch.directions:
            return recurrent_layer(net, layer, branch.directions, x, states, mask)
        if states:
            raise CallError(f"is given {len(inputs)} tensors, and can be served with only one")
        if layer.kind == "TimeDistributed":
            return [self._distributed(branch, x, mask)]
        if layer.kind in SHAPE_LAYERS:
            return [shape_layer(net, layer, x)]
        return [(temporal_layer if layer.kind in TEMPORAL_LAYERS else stepwise_layer)(net, branch.weights[0], x, mask)]

    def _distributed(self, branch: LayerTree, x: KerasTensor, mask: Value | None) -> KerasTensor:
        x = x if x.axes.startswith("t") and x.axes != "t" else self._net.steps(x)
        (inner,) = branch.inner.values()
        match self._call(inner, [replace(x, axes=x.axes[1:], mask=mask)], {}):
            case [KerasTensor() as y] if y.value.time == x.value.time and "t" not in y.axes:
                return replace(y, axes=f"t{y.axes}", mask=x.mask if self._net.version < (3, 16) else None)
        raise CallError("does not give one tensor for each step, which cannot be served")
