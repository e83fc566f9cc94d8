"""A Keras tensor as a value of the graph, and the builder that works on those."""

from dataclasses import dataclass, replace

from rnnserve.errors import LoadError
from rnnserve.formats.builder import Builder
from rnnserve.formats.keras.archive import Archive
from rnnserve.formats.keras.config import Config
from rnnserve.model.layers import Flatten, Layer, Mask, Merge, Repeat
from rnnserve.model.node import Input, Node, Value
from rnnserve.model.timeline import Timeline

_AXIS_NAMES = {"t": "time", "f": "features", "1": "1"}


class CallError(LoadError):
    """Why a call of a layer cannot be served. It continues a sentence that starts with the layer."""


@dataclass(eq=False)
class KerasTensor:
    value: Value
    axes: str  # after the batch's: "t" for time, "f" for features, "1" for an axis of one
    mask: Value | None = None  # the one that Keras attaches to it
    # go_backwards gives its outputs last step first. The graph keeps them in place, so while they are
    # reversed, each recurrent layer runs the other way. This is the layer that reversed them.
    reversed_by: Config | None = None
    shape: tuple[int, ...] | None = None  # of its features, if they have several axes

    def __post_init__(self) -> None:
        if "f" not in self.axes and self.axes.endswith("1"):
            self.axes = f"{self.axes[:-1]}f"

    def __str__(self) -> str:
        return f"[{', '.join(['batch', *map(_AXIS_NAMES.__getitem__, self.axes)])}]"

    def to(self, value: Value, axes: str | None = None, mask: Value | None = None) -> "KerasTensor":
        return KerasTensor(value, self.axes if axes is None else axes, mask, self.reversed_by if value.time else None)

    def viewed(self, axes: str) -> "KerasTensor":
        return replace(self, axes=axes, mask=None)

    def axis(self, number: object) -> int:
        """The place in `axes` of a Keras axis."""
        if isinstance(number, list) and len(number) == 1:
            number = number[0]
        if type(number) is not int or not 0 < abs(number) <= len(self.axes):
            raise CallError(f"has axis={str(number)[:80]}; only one axis of {self}, not the batch, can be served")
        return number - 1 if number > 0 else len(self.axes) + number

    def expect_forwards(self) -> None:
        if self.reversed_by is not None:
            raise self.reversed_by.refuse(
                "has go_backwards=True, so its outputs come last step first, and only recurrent layers and global "
                "pooling can follow that; build it with go_backwards=False, copy the weights in with set_weights(), "
                "and send the steps reversed"
            )


class Network:
    """Keras has its own rules for masks, so here a layer obeys only the mask that it is given."""

    def __init__(self, archive: Archive) -> None:
        self.builder = Builder()
        self.is_keras_2 = archive.is_keras_2
        self.version = archive.release
        self.label = ""  # of the layer that is being read
        self.lengths: dict[Value, int] = {}  # that the file states for its inputs
        self.is_stateful = False
        self.single: set[Value] = set()  # inputs of one token for each sequence
        self.read: set[Value] = set()  # what a layer has taken, so that its axes are settled
        self.states: set[Value] = set()  # what return_state gives
        self.starts: list[tuple[Node, str, list[Value]]] = []  # a layer, its edge, and what initial_state puts there
        self.timespans: set[Value | None] = set()  # what ncps's layers are given as theirs
        self._masks: dict[tuple[Value, float], Value] = {}
        self._bytes_left = archive.byte_limit

    def add(self, layer: Layer, *values: Value, mask: Value | None = None, **starts: Value | None) -> Node:
        if mask is not None and mask.time != values[0].time:
            raise CallError("is given a mask that does not have one entry for each of its steps")
        self.builder.masks = {values[0]: mask} if mask else {}
        return self.builder.add(layer, *values, label=self.label, **starts)

    def then(self, value: Value, *layers: Layer) -> Value:
        for layer in layers:
            value = self.add(layer, value)
        return value

    def product(self, *values: Value) -> Value:
        return self.add(Merge(method="multiply"), *values)

    def differs(self, value: Value, number: float) -> Value:
        """The mask of the steps that are not wholly `number`."""
        if (value, number) not in self._masks:
            self._masks[value, number] = self.add(Mask(value=number), value)
        return self._masks[value, number]

    def spend(self, size: int, cause: str) -> None:
        """Bounds the memory that a small file can ask for."""
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise CallError(f"{cause}, too many for a file of this size")

    def length(self, x: KerasTensor) -> int | None:
        """The number of steps, if the file fixes it."""
        time, stated = x.value.time, next(iter(self.lengths.values()), 0)
        return time.length(stated) if time and (stated or not time.stride) else None

    def flattened(self, x: KerasTensor) -> KerasTensor:
        if "t" not in x.axes:
            return KerasTensor(x.value, "f", reversed_by=x.reversed_by)
        if (steps := self.length(x)) is None:
            raise CallError("flattens time, whose length the file does not state; give keras.Input a fixed length")
        x.expect_forwards()
        return KerasTensor(self.add(Flatten(steps=steps, channels_first="f" in x.axes.partition("t")[0]), x.value), "f")

    def features(self, x: KerasTensor) -> KerasTensor:
        """`x`, for a layer that works on the last axis."""
        x = self.flattened(x) if x.axes == "t" else x
        if not x.axes.endswith("f") or x.shape:
            raise CallError(f"is given {x}; only a last axis that holds all the features can be served")
        return x

    def steps(self, x: KerasTensor) -> KerasTensor:
        """`x`, for a layer that works over time."""
        if x.axes == "1f" and x.value.time is None:
            return KerasTensor(self.add(Repeat(steps=1), x.value), "tf", x.mask)
        if x.axes != "tf":
            raise CallError(f"is not given a [batch, time, features] input but {x}, which cannot be served")
        return x

    def take_as_steps(self, x: KerasTensor) -> None:
        """A [batch, N] input is taken for features, until its first reader shows that it has N steps."""
        value = x.value
        if (
            isinstance(value, Input)
            and x.axes == "f"
            and not (value.time or value in self.single or value in self.read)
        ):
            self.lengths |= {value: value.width} if value.width else {}
            x.axes, value.time, value.width = "t", Timeline(), 1
