"""A Keras file as a Source: a whole model, weights with the JSON beside them, or weights for a manifest."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rnnserve.errors import LoadError
from rnnserve.formats.keras.archive import NEWEST_TESTED, Archive, open_archive, with_config
from rnnserve.formats.keras.config import ConfigMismatchError
from rnnserve.formats.keras.converter import convert
from rnnserve.formats.keras.entries import WeightsSource
from rnnserve.formats.keras.pairs import is_config, other_halves, partners
from rnnserve.formats.keras.weights import listed_tensors, placed_tensors
from rnnserve.formats.messages import error_context, listed
from rnnserve.formats.source import Assumption, Built, Source
from rnnserve.formats.toml import assignment
from rnnserve.model.graph import Graph, graph_digest
from rnnserve.model.layers import Mask

_NEWEST = ".".join(map(str, NEWEST_TESTED))
# People often wrote these themselves, with another formula or slope.
_OFTEN_REWRITTEN = re.compile(r'activation": "(gelu|leaky_relu|swish)"')
_ADDRESS = re.compile(r'"shared_object_id": \d+')  # of a Python object, so it differs from save to save
_OTHER_MASK_RULES = ("3.15.0", "3.10.0", "3.3.0")


def open_keras(path: Path) -> Source:
    if is_config(path):
        if (weights := _partner(path)) is None:
            raise LoadError("it has a Keras model's layers, but no .h5 beside it has their weights; use save_weights()")
        with error_context(f"with {weights.name}"):
            archive = open_archive(weights)
        return _paired(archive, path, weights)
    archive = open_archive(path)
    return _Weights(path, archive) if archive.model is None else _Model(archive)


class _Model(Source):
    settings = frozenset({"keras_version", "builtin_activations"})

    def __init__(self, archive: Archive) -> None:
        self.tool = f"Keras {archive.version} model"
        self.companions = archive.companions
        self._archive, (self.graph, self._steps) = archive, convert(archive)

    def describe(self) -> Built:
        archive, version = self._archive, self.stated.get("keras_version")
        assumptions = tuple(_activation_assumptions(archive, self.stated.get("builtin_activations")))
        if archive.version != "3" and archive.release <= NEWEST_TESTED:
            if version not in (None, archive.version):
                raise LoadError(f"it says that Keras {archive.version} saved it; remove keras_version")
        elif version is None:
            assumptions += tuple(_mask_assumptions(archive, self.graph))
        elif graph_digest(graph := convert(replace(archive, version=version))[0]) != graph_digest(self.graph):
            return replace(Built.of(graph, assumptions, (_stored(archive), version)), usual_steps=self._steps)
        return replace(Built.of(self.graph, assumptions, _stored(archive)), usual_steps=self._steps)


def _stored(archive: Archive) -> tuple[object, ...]:
    config = {key: value for key, value in archive.model.items() if key != "compile_config"}
    layers = (listed_tensors if archive.legacy else placed_tensors)(archive.weights)
    tensors = {name: list(own.values()) for name, own in layers.items()}  # a legacy file's order gives their roles
    return archive.version, archive.legacy, _ADDRESS.sub("", json.dumps(config)), tensors


def _activation_assumptions(archive: Archive, are_builtin: bool | None) -> Iterator[Assumption]:
    """The legacy format records a function by its name alone."""
    if are_builtin is False:
        raise LoadError("only Keras's own activations can be served; convert a model with others to ONNX")
    if archive.legacy and not are_builtin and (names := _OFTEN_REWRITTEN.findall(json.dumps(archive.model))):
        sentence = f"Keras's own {listed(sorted(set(names)))} is taken to be meant, and no custom function of that name"
        yield Assumption(sentence, "builtin_activations", True)


def _mask_assumptions(archive: Archive, graph: Graph) -> Iterator[Assumption]:
    """For a file that gives no version, or one newer than any tested."""
    others = []
    for version in _OTHER_MASK_RULES if any(isinstance(layer, Mask) for layer in graph.layers) else ():
        with suppress(LoadError):
            if graph_digest(convert(replace(archive, version=version))[0]) != graph_digest(graph):
                others.append(version)
    if others:
        sentence = (
            f"masks are taken to pass between layers as in Keras {_NEWEST}, the newest tested; "
            "other versions give this model other numbers"
        )
        yield Assumption(sentence, "keras_version", _NEWEST, tuple(others))


class _Weights(WeightsSource):
    """A JSON is looked for only if no manifest lists the layers."""

    settings = _Model.settings | {"architecture"}

    def __init__(self, path: Path, archive: Archive) -> None:
        super().__init__(archive)
        self._path = path

    def describe(self) -> Built | None:
        if (config := self.stated.get("architecture") or _partner(self._path)) is None:
            return None
        if not config.is_file():
            raise LoadError(f"`architecture` names {config}, which is no file; check the path")
        model = _paired(self._archive, config, config)
        self.tool, self.companions = model.tool, (*self.companions, *model.companions)
        self.unused.clear()
        model.stated = self.stated
        return model.describe()


def _partner(path: Path) -> Path | None:
    """The JSON of these weights, or the weights of this JSON. None if its folder has nothing of that kind."""
    found = partners(path)
    if len(found) == 1:
        return found[0]
    if not (candidates := found or other_halves(path)):
        return None
    weights, config = (candidates[0], path) if is_config(path) else (path, candidates[0])
    lines = f"  {assignment('weights', weights.name)}\n  {assignment('architecture', config.name)}"
    raise LoadError(
        f"its name does not say whether it goes with {' or '.join(each.name for each in candidates[:12])}. "
        f"Name the two files of one model in a manifest beside them, such as:\n\n{lines}\n\n"
        "For weights that have no JSON, list their `layers` instead."
    )


def _paired(weights: Archive, config: Path, partner: Path) -> _Model:
    """`partner` is the one of the two files that the user did not give."""
    try:
        return _Model(replace(with_config(weights, config), companions=(partner, *weights.companions)))
    except ConfigMismatchError as error:
        raise LoadError(
            f"{partner.name} does not fit it: {error}. Save both from the same model, or move {partner.name} away"
        ) from None
    except LoadError as error:
        raise LoadError(f"with {partner.name}: {error}") from None
