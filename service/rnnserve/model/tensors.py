"""The base of every part of a model: frozen, with float32 tensors that are finite and of checked shape."""

from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from rnnserve.errors import LoadError

Array = NDArray[np.float32]


@dataclass(frozen=True, eq=False, kw_only=True)
class Part:
    """Takes tensors of any real type and layout, and keeps a contiguous float32 copy of each."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, np.ndarray):
                object.__setattr__(self, field.name, self._canonical(field.name, value))
            elif isinstance(value, float) and not abs(value) <= float(np.finfo(np.float32).max):
                raise LoadError(f"{type(self).__name__} {field.name} is {value}; expected a finite float32 number")
        self._check()

    def _check(self) -> None:
        """Raise LoadError where the fields disagree."""

    def _canonical(self, name: str, tensor: Array) -> Array:
        if tensor.size == 0:
            raise LoadError(f"{type(self).__name__} {name} is empty: its shape is {list(tensor.shape)}")
        with np.errstate(over="ignore", invalid="ignore"):
            canonical = np.array(tensor, dtype=np.float32, order="C")
        if not np.isfinite(canonical).all():
            raise LoadError(
                f"{type(self).__name__} {name} holds NaN, infinity or a number beyond float32; "
                "training probably diverged, so use an earlier checkpoint"
            )
        return canonical

    def _expect_shape(self, name: str, *shape: int | None) -> None:
        """None in `shape` is any size. An absent tensor passes."""
        tensor: Array | None = getattr(self, name)
        if tensor is None:
            return
        if tensor.ndim != len(shape) or any(
            want not in (None, got) for want, got in zip(shape, tensor.shape, strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise LoadError(f"{type(self).__name__} {name} has shape {list(tensor.shape)}; expected [{wanted}]")

    def _expect_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise LoadError(f"{type(self).__name__} {name} is {value}; expected a number above 0")
