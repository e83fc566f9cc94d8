"""What a reader gives: a weights file, opened."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

from rnnserve.errors import LoadError
from rnnserve.model.binding import Binding
from rnnserve.model.graph import Graph
from rnnserve.model.layers import Layer

RECURRENT_TYPES = ("gru", "rnn", "lstm", "cfc", "ltc")


@dataclass(frozen=True)
class LayerSpec:
    """One entry of a manifest's `layers`."""

    type: str
    prefix: str | None = None  # the entry's `from`, with no trailing dot; "" is the file's root
    settings: Mapping[str, Any] = field(default_factory=dict)  # only what the entry states, already type-checked
    edges: Mapping[str, Any] = field(default_factory=dict)  # its `name`, and the names that it reads


@dataclass(frozen=True)
class Assumption:
    """Something that the numbers depend on, and that nothing states or proves."""

    sentence: str  # says what was assumed; it is the comment above the line that states it
    setting: str | None = None  # the key that states it; if there is none, the sentence says what to do
    value: Any = None  # to offer for that key; None is to remove it
    alternatives: tuple[Any, ...] = ()  # the other plausible values, which an example is also run with
    example_shows: bool = True  # False where a wrong value changes the numbers only for some inputs
    place: tuple[str | int, ...] = ()  # of the key in the manifest: an entry, such as ("layers", 0), or ("onnx",)


@dataclass(frozen=True)
class Built:
    layers: tuple[Layer, ...]
    assumptions: tuple[Assumption, ...] = ()
    notices: tuple[str, ...] = ()  # the numbers are the tool's, but may surprise
    graph: Graph | None = None  # of a file that describes itself; otherwise each layer reads the one before
    steps: int | None = None  # the only length for which that graph is known to be the model
    usual_steps: int | None = None  # a length that the file states, and that does not bind it
    # For the fingerprint, which may not depend on `layers`.
    stored: object = None  # the tensors as the file has them, or their digest, and whatever else in it sets the numbers
    at_default: frozenset[str] = frozenset()  # the entry's settings that only repeat a default
    binding: Binding | None = None  # of an ONNX graph whose state inputs are the state's `extra`

    @staticmethod
    def of(graph: Graph, assumptions: tuple[Assumption, ...] = (), stored: object = None) -> "Built":
        return Built(graph.layers, assumptions, graph=graph, stored=stored)


@dataclass(frozen=True)
class Module:
    """A group of tensors that one LayerSpec would take."""

    prefix: str
    type: str  # a manifest type, or a plain word such as "convolution" for a module that cannot be served
    input_size: int | None
    output_size: int | None
    parameters: int
    refusal: str | None = None  # why it cannot be served, and what to do instead
    named: bool = True  # False where `from` cannot find it, so that `prefix` is only a label
    guessed: bool = False  # other types store the same tensors
    pooling: str = "last"  # what its tool gives in place of every step
    scripted: bool = False  # it comes with code, which is never read

    @property
    def is_whole_model(self) -> bool:
        """Under a prefix, it is part of another module, whose code the file does not hold."""
        return self.named and not (self.prefix or self.scripted or self.guessed)

    @property
    def label(self) -> str:
        return f'the {self.type} "{self.prefix}"' if self.prefix else f"the {self.type}"

    @property
    def entry(self) -> dict[str, Any]:
        """As a manifest has it."""
        return {"type": self.type, "from": self.prefix} if self.prefix and self.named else {"type": self.type}


class Source:
    """A file either describes its whole graph (`describe`), or holds modules for a manifest to order (the rest).

    Every failure is a LoadError that gives the cause and the way out. The caller adds the file's name.
    """

    tool = "manifest with no weights"  # for people: "PyTorch checkpoint", "Burn 0.17 record"
    advice = ""  # another way out than a manifest, as a sentence with a space before it
    companions: tuple[Path, ...] = ()  # other files that were read, such as ONNX external data
    settings: frozenset[str] = frozenset()  # the keys at the top of a manifest that are about such a file
    stated: Mapping[str, Any] = MappingProxyType({})  # those of them that its manifest has

    def describe(self) -> Built | None:
        """The whole graph, if the file says what it is."""
        return None

    def modules(self) -> list[Module]:
        """The modules, in the file's order. Raises where only a manifest can tell them apart."""
        return []

    def build(self, spec: LayerSpec) -> Built:
        """The layers of one entry. A setting that this tool has no use for is an error, never ignored.

        Called once for each entry, in order, so that a file without names can be read from start to end.
        """
        raise LoadError(f"this {self.tool} describes its own layers; leave `layers` out, and use `before` or `after`")

    def vector(self, name: str) -> list[float]:
        """A tensor that a `scale` entry names."""
        raise LoadError(f"a scale cannot name a tensor of a {self.tool}; write its numbers in place of {name!r}")

    def skip(self, spec: LayerSpec) -> None:
        """Called in place of `build` for each entry that has no tensors, such as an activation."""

    def finish(self) -> list[str]:
        """Called after the last `build`: the names of the tensors that were not used."""
        return []
