"""Whether `forward` does the same to a sequence of millions of steps, which no real run could afford to try.

It is run on tensors that have shapes and no values, at three evenly spaced lengths. Every size and number in its calls
must change evenly too, which x[:, :512], min(T, 512) and `if T > 512` do not.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from rnnserve.exporting.probed_module import ProbedModule
from rnnserve.exporting.recording import GATED, function_name, ncps_name, tensors, validates_a_distribution

_MAX_CALLS = 3000  # a loop over a long example; each call takes milliseconds here
_SPACING = 2**10 * 3**2 * 5**2 * 7 * 11  # about 18 million; any usual stride divides it


class Far(NamedTuple):
    same_calls: bool  # with the same numbers, which is enough for ONNX, whose slices follow the length
    same_shapes: bool
    counts_steps: bool = False  # it makes values of the positions, as arange(T) < 512 does


class _Call(NamedTuple):
    name: str
    weights: list[int]  # the ids of the parameters that it reads
    numbers: list[float]
    sizes: list[int]


def compare_far(probed: ProbedModule) -> Far | None:
    """None if it cannot be run so: it loops over the steps, reads values, or refuses such a length."""
    if len(probed.forward.recording.calls) > _MAX_CALLS:
        return None
    try:
        steps = next(length for length in probed.lengths if length > 1)  # one step may be squeezed
        near = _calls(probed, steps, 10**5)
        runs = [near, *(_calls(probed, steps + k * _SPACING, 2 * len(near) + 100) for k in (1, 2))]
    except Exception:
        return None
    if any([call[:2] for call in run] != [call[:2] for call in near] for run in runs):
        return Far(False, False)
    same_calls = _change_evenly([[number for call in run for number in call.numbers] for run in runs])
    same_shapes = same_calls and _change_evenly([[size for call in run for size in call.sizes] for run in runs])
    counts = any(call.name in ("arange", "linspace") and max(call.sizes) > _SPACING / 999 for call in runs[1])
    return Far(same_calls, same_shapes, counts)


def _change_evenly(runs: list[list[Any]]) -> bool:
    if len(set(map(len, runs))) > 1:
        return False
    return all(
        near == middle == far or far - middle == middle - near or all(map(math.isnan, (near, middle, far)))
        for near, middle, far in zip(*runs, strict=True)
    )


def _calls(probed: ProbedModule, steps: int, most: int) -> list[_Call]:
    sample, lister = probed.sample(probed.rows, 1), _Lister(most)
    with FakeTensorMode(allow_non_fake_inputs=True), _one_step_of_ncps(probed.forward.module), _silent():
        for name, each in sample.items():
            sample[name] = each.new_empty(
                len(each), steps if probed.has_steps(probed.axes[name]) else 1, *each.shape[2:]
            )
        arguments = probed.forward.nest(probed.leaves(sample))
        with lister:
            probed.forward.module(*arguments)
    return lister.calls


class _Lister(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, most: int) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._most = most

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = function_name(function)
        if len(self.calls) > self._most or _takes_steps_apart(name, args, kwargs or {}):
            raise TimeoutError
        if validates_a_distribution(name):
            return True
        if name in GATED and not name.endswith("_cell"):  # torch would loop over its steps
            axis = int(args[-1])  # batch_first
            first, *states = function(args[0].narrow(axis, 0, 1), *args[1:])
            result = (_repeated(first, axis, args[0].shape[axis]), *states)
        else:
            result = function(*args, **kwargs or {})
        if made := tensors(args[0][args[1]] if name == "setitem" else result):
            weights = [id(each) for each in tensors((args, kwargs)) if isinstance(each, nn.Parameter)]
            sizes = [size for each in made for size in each.shape]
            self.calls.append(_Call(name, weights, list(_numbers((args, kwargs))), sizes))
        return result


def _takes_steps_apart(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name not in ("unbind", "split", "chunk", "iter"):
        return False
    axis = kwargs.get("dim", kwargs.get("axis", (*args[1 + (name != "unbind") :], 0)[0]))
    return bool(args[0].shape[axis] > _SPACING / 999)


def _numbers(arguments: object) -> Iterator[float]:
    for leaf in tree_leaves(arguments):
        parts = (
            (leaf.start, leaf.stop, leaf.step)
            if isinstance(leaf, slice)
            else leaf
            if isinstance(leaf, tuple)
            else [leaf]
        )
        yield from (part for part in parts if isinstance(part, int | float))


def _repeated(step: Tensor, axis: int, steps: int) -> Tensor:
    return step.new_empty([steps if at == axis else size for at, size in enumerate(step.shape)])


@contextmanager
def _one_step_of_ncps(module: nn.Module) -> Iterator[None]:
    """Its layers loop over the steps in Python."""

    def shortened(layer: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(input: Tensor, hx: Any = None, timespans: Any = None) -> Any:
            axis = int(layer.batch_first and input.ndim == 3)
            first, state = forward(input.narrow(axis, 0, 1), hx)
            return _repeated(first, axis, input.shape[axis]) if layer.return_sequences else first, state

        return run

    with ExitStack() as stack:
        for layer in module.modules():
            if ncps_name(layer) in ("CfC", "LTC"):
                stack.enter_context(patch.object(layer, "forward", shortened(layer, layer.forward)))
        yield


@contextmanager
def _silent() -> Iterator[None]:
    """torch logs a traceback for each call that fails on such tensors."""
    with patch.object(logging.getLogger(FakeTensorMode.__module__), "disabled", True):
        yield
