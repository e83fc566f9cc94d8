"""Any recurrence that primitives can say."""

from dataclasses import dataclass

import numpy as np

from rnnserve.errors import LoadError
from rnnserve.model.layers.base import MAX_TABLE_VALUES, Layer
from rnnserve.model.primitives import Carried, Constant, Dot, Step, Term
from rnnserve.model.tensors import Array

MAX_STATE_VALUES = 1 << 24
MAX_TERMS = 20_000
_WORK_PER_VALUE = 4  # an elementwise operation costs about as much as this many multiply-adds of a product


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(Layer):
    """Runs `step` on each step of its inputs in turn. Its states are vectors of a sequence's `extra`, in order."""

    kind = "scan"
    over_time = True

    step: Step

    def _check(self) -> None:
        terms = self.step.terms
        for what, count, limit in (
            ("operations a step", len(terms), MAX_TERMS),
            ("values of state", sum(each.size for each in self.step.states), MAX_STATE_VALUES),
            ("values a step", sum(each.size for each in terms), MAX_TABLE_VALUES),
        ):
            if count > limit:
                raise LoadError(f"the cell has {count} {what}, over the limit of {limit}")
        if not all(np.isfinite(tensor).all() for term in terms for tensor in _tensors(term)):
            raise LoadError(
                "the cell's weights hold NaN, infinity or a number beyond float32; "
                "unless its code has such a constant, training probably diverged, so use an earlier checkpoint"
            )

    @property
    def input_size(self) -> int:
        return self.step.arguments[0].size

    @property
    def output_size(self) -> int:
        return self.step.result.size

    def width(self, *widths: int) -> int:
        if list(widths) != (wanted := [each.size for each in self.step.arguments]):
            raise LoadError(f"takes inputs of widths {wanted}, but is given {list(widths)}")
        return self.output_size

    @property
    def parameter_count(self) -> int:
        """Less the tensors that are all one number, such as the 1 of 1 - x."""
        return sum(each.size for term in self.step.terms for each in _tensors(term) if each.min() < each.max())

    @property
    def work(self) -> int:
        """About how many multiply-adds a step takes."""
        computed = [each for each in self.step.terms if not isinstance(each, Constant)]
        return sum(each.weight.size if isinstance(each, Dot) else _WORK_PER_VALUE * each.size for each in computed)


def _tensors(term: Term) -> tuple[Array, ...]:
    match term:
        case Dot():
            return term.weight, term.bias
        case Constant():
            return (term.values,)
        case Carried():
            return (term.initial,)
    return ()
