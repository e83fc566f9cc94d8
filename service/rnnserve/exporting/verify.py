"""Asks the module what the server must answer, and holds an exported folder to that."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import orjson
import torch
from torch import Tensor

from rnnserve.errors import LoadError
from rnnserve.exporting.probed_module import ProbedModule, Sample
from rnnserve.exporting.scalers import Scaler
from rnnserve.exporting.values import UnsupportedError
from rnnserve.loading.model import Model
from rnnserve.model.tolerance import Doubles, Tolerance, compare

_ATOL, _RTOL = 1e-5, 1e-4
_SCALES = (0.05, -1.0)
_ENLARGED = "sequences 10 times as large"
_NUDGES, _NUDGE = 5, 1e-6  # enough to change how each sum rounds
_ROUNDING_MARGIN = 10  # our sums run in another order, and a few draws may all round well
_MOST_SLACK = 100  # tolerances
_SHORT = (2, 3, 5, 8)
_EXAMPLE_VALUES = 50_000
_FLOAT32_ROUNDING = 2**-22


class Trial(NamedTuple):
    what: str
    steps: int
    sample: Sample
    request: Sample  # that, in real units
    scaled: list[Tensor]  # each output, in the module's units
    expected: list[Tensor]  # and in real units
    slack: list[Doubles] | None = None  # for each output, how far rounding alone may move each value

    @property
    def values_per_sequence(self) -> int:
        return sum(each[0].numel() for each in (*self.request.values(), *self.expected))


class Trials:
    def __init__(self, probed: ProbedModule, scaler: Scaler | None, target: Scaler | None) -> None:
        self._probed, self._scaler, self._target = probed, scaler, target
        self.usual = list(filter(None, (self.make(what, sample) for what, sample in _samples(probed))))
        if sum(each.steps == self.usual[0].steps for each in self.usual) < 2:
            raise LoadError(
                "the module fails, or is not finite, on inputs like `example`; give an example of real data, "
                "and mask a logit with -1e9, not -inf"
            )

    def make(self, what: str, sample: Sample) -> Trial | None:
        """None if the module refuses it, or overflows."""
        try:
            request = self.in_real_units(sample)
        except Exception:
            return None
        return self.of_request(what, request)

    def in_real_units(self, sample: Sample) -> Sample:
        name, first = next(iter(sample.items()))
        return sample | {name: self._scaler.to_real(first).float()} if self._scaler else sample

    def of_request(self, what: str, request: Sample) -> Trial | None:
        name, first = next(iter(request.items()))
        try:
            sample = request | {name: self._scaler.to_scaled(first)} if self._scaler else request
        except Exception:
            return None
        rows, steps = first.shape[:2]
        return self._answered(Trial(f"{what} ({rows} of {steps} steps)", steps, sample, request, [], []), self._probed)

    def _answered(self, trial: Trial, probed: ProbedModule) -> Trial | None:
        try:
            scaled = [each.double() for each in probed.answer(trial.sample)]
        except Exception:
            return None
        if not all(each.isfinite().all() and each.numel() for each in scaled):
            return None
        expected = [self._target.to_real(scaled[0]), *scaled[1:]] if self._target else scaled
        return trial._replace(scaled=scaled, expected=expected)

    def check(self, trial: Trial, model: Model) -> None:
        result = model.run(**self.arguments(trial.request, model))
        served = [result.outputs, *result.extra_outputs.values()]
        if difference := self._unless_rounding(trial, lambda each: self._difference(each, served)):
            raise UnsupportedError(difference)

    def last_step_difference(self, trial: Trial, start: int, values: Doubles) -> str | None:
        """`values` is [B, n]: that many columns of the first output's last step, from `start` on."""

        def difference(trial: Trial) -> str | None:
            expected = _rows(trial.expected[0])
            actual = expected.reshape(len(values), -1, expected.shape[1]).copy()
            actual[:, -1, start:][:, : values.shape[1]] = values
            worst = compare(actual.reshape(expected.shape), expected, self._tolerance(trial, 0))
            return None if worst.matches else f"{trial.what} is off by {worst.error:.2g}"

        return self._unless_rounding(trial, difference)

    def _unless_rounding(self, trial: Trial, difference: Callable[[Trial], str | None]) -> str | None:
        """The rounding may be the module's own, as in a parallel scan over thousands of steps."""
        if not (found := difference(trial)):
            return None
        in_float64 = self._probed.in_float64()
        exact = self._answered(trial, in_float64)
        if exact and trial.what.startswith(_ENLARGED):
            exact = exact._replace(slack=self._slack(trial, in_float64))
        return found if exact is None or difference(exact) else None

    def _slack(self, trial: Trial, in_float64: ProbedModule) -> list[Doubles]:
        """From the module's own rounding errors, on inputs beside the trial's.

        Far outside the example, a sum that nearly cancels can magnify them, as mLSTM's normalizer does.
        """
        slack = [np.zeros_like(_rows(each)) for each in trial.scaled]
        for _ in range(_NUDGES):
            nearby = trial._replace(sample={name: _nudged(values) for name, values in trial.sample.items()})
            rounded, exact = (self._answered(nearby, each) for each in (self._probed, in_float64))
            if rounded and exact:
                for most, own, true in zip(slack, rounded.scaled, exact.scaled, strict=True):
                    np.maximum(most, _ROUNDING_MARGIN * _rows((own - true).abs()), out=most)
        return slack

    def _difference(self, trial: Trial, served: list[Any]) -> str | None:
        for index, (output, values) in enumerate(zip(self._probed.outputs, served, strict=True)):
            actual, expected = np.array(values, np.float64), _rows(trial.expected[index])
            where = f"for {trial.what}, {output.name!r}"
            if actual.size != expected.size:
                return f"{where} has {actual.size} values, and the module's has {expected.size}"
            worst = compare(actual.reshape(expected.shape), expected, self._tolerance(trial, index))
            if not worst.matches:
                return f"{where} is off by {worst.error:.2g}"
        return None

    def _tolerance(self, trial: Trial, index: int) -> Tolerance:
        """It is judged in the module's units, so that a scaler's offset hides nothing."""
        own = _rows(trial.scaled[index])
        # A trial may have one row, whose columns have no range.
        others = [_rows(each.scaled[index]) for each in self.usual if each.what.startswith("new")]
        rows = np.concatenate([own, *(each for each in others if each.shape[1] == own.shape[1])])
        tolerance = Tolerance.by_column(rows, min(_ATOL, _RTOL * np.abs(rows).max()), _RTOL)
        if trial.slack:
            slack = np.minimum(trial.slack[index], _MOST_SLACK * tolerance.absolute)
            tolerance = tolerance._replace(absolute=tolerance.absolute + slack)
        if index or not self._target:
            return tolerance
        spread = np.abs(np.resize(self._target.spread, own.shape[1]))
        return Tolerance(spread * (tolerance.absolute + tolerance.of_value * np.abs(own)), of_value=_FLOAT32_ROUNDING)

    def example(self, passed: list[Trial], model: Model) -> bytes | None:
        """Three made-up sequences, since a folder is passed around; and short ones, since every load runs them."""
        probed, small = self._probed, min(passed, key=lambda each: max(_EXAMPLE_VALUES, each.values_per_sequence))
        if (trial := self.make("made-up sequences", probed.synthetic_sample(probed.rows, small.steps))) is None:
            return None
        first, *others = (
            (values[:3] if probed.has_steps(output.axes) else values[:3, 0]).float().numpy()
            for output, values in zip(probed.outputs, trial.expected, strict=True)
        )
        extra = {output.name: values for output, values in zip(probed.outputs[1:], others, strict=True)}
        body = (
            self.arguments(trial.request, model, 3) | {"outputs": first} | ({"extra_outputs": extra} if extra else {})
        )
        return orjson.dumps(body, default=np.ndarray.tolist, option=orjson.OPT_SERIALIZE_NUMPY)

    def arguments(self, request: Sample, model: Model, rows: int | None = None) -> dict[str, Any]:
        """Those of `Model.run`."""
        ports = {port["name"]: port for port in model.info()["inputs"]}
        given, options = {}, {}
        for each in self._probed.inputs:
            values = request[each.name][:rows].float().numpy()
            values = values.reshape(*values.shape[:2], -1)
            if port := ports.get(each.name):
                values = values[..., 0].astype(np.int64) if "vocabulary_size" in port else values
                given[each.name] = values if port["per"] == "step" else values[:, 0]
            elif each.role == "timespans":
                options["timespans"] = values[..., 0]
        sequences = given.pop(next(iter(ports)))
        return {"sequences": sequences} | options | ({"extra_inputs": given} if given else {})


def _rows(output: Tensor) -> Doubles:
    """From [B, T, ...] to [B * T, columns]."""
    rows: Doubles = output.flatten(0, 1).reshape(output.shape[:2].numel(), -1).numpy()
    return rows


def _nudged(values: Tensor) -> Tensor:
    """Whole numbers stay, since they may be ids or flags."""
    if not values.is_floating_point():
        return values
    return torch.where(values == values.round(), values, values * (1 + _NUDGE * torch.randn_like(values)))


def _keeps_a_single_step(probed: ProbedModule) -> bool:
    """Some modules broadcast one step's [B, 1, H] against [B, H], and so have an answer only for one sequence."""
    together, alone = (probed.try_call(probed.sample(rows, 1)) for rows in (probed.rows, 1))
    return not (together and alone) or together[0].numel() == probed.rows * alone[0].numel()


def _samples(probed: ProbedModule) -> Iterator[tuple[str, Sample]]:
    rows, lengths = probed.rows, [6, 1, 17] if probed.one_step else probed.lengths
    for steps in lengths:
        yield "new sequences", probed.sample(rows if steps > 1 or _keeps_a_single_step(probed) else 1, steps)
    if rows > 1:
        for other in (1, 5):
            yield "another batch size", probed.sample(other, lengths[0])
    if len(lengths) > 1:
        for steps in _SHORT:
            yield "short sequences", probed.sample(rows, steps)
    for scale in _SCALES:
        yield f"sequences {scale:g} times as large", probed.sample(rows, lengths[0], scale)
    yield _ENLARGED, probed.sample(rows, lengths[0], 10.0)
    yield "the example", {name: each[:rows] for name, each in probed.example("input", "timespans").items()}
