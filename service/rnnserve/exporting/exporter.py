"""Tries each way to write the module, the best first, until one gives the module's numbers."""

import logging
import os
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import nn

from rnnserve.errors import Error, LoadError
from rnnserve.exporting.arguments import analyze_forward
from rnnserve.exporting.cells import trace_cell
from rnnserve.exporting.far import compare_far
from rnnserve.exporting.folder import EXAMPLE_NAME, MARK, staged
from rnnserve.exporting.layout import find_layout
from rnnserve.exporting.loops import check_later_steps
from rnnserve.exporting.manifest import write_layers
from rnnserve.exporting.onnx_file import Time, write_onnx
from rnnserve.exporting.probed_module import ProbedModule
from rnnserve.exporting.recording import GATED, NCPS
from rnnserve.exporting.rollout import check_rollout
from rnnserve.exporting.stated import Options, read_options
from rnnserve.exporting.trace import TracedForward, trace
from rnnserve.exporting.values import UnsupportedError
from rnnserve.exporting.verify import Trial, Trials
from rnnserve.loading import load
from rnnserve.loading.discovery.files import MANIFEST_NAME
from rnnserve.loading.manifest.writing import manifest_text, one_line
from rnnserve.loading.model import Model

logger = logging.getLogger("rnnserve")

# The longest real run, where nothing shows what forward does beyond it. Self-attention's memory grows as its square.
_LONG_STEPS, _LONG_ONNX_STEPS = 8192, 2048
_LONG_VALUES = 10**7
_ROLLED_STEPS = (12, 140)  # that a cell is followed for; it may read back fewer than half of them

_Tracer = Callable[[], TracedForward]


class _Attempt(NamedTuple):
    table: dict[str, Any]  # of the manifest
    model: Model
    passed: list[Trial]


def export_module(module: nn.Module, example: object, folder: Path, options: Options) -> None:
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with (
        staged(folder) as stage,
        _quiet(),
        torch.random.fork_rng(devices),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        torch.default_generator.manual_seed(0)  # the same module gives the same files
        notes = _Exporter(find_layout(analyze_forward(module, example, options.states)), stage, options).write()
    for note in notes:
        logger.warning("%s: %s", folder.name, note)


@contextmanager
def _quiet() -> Iterator[None]:
    """What torch and the loader say of trial runs is no news to the user."""
    thread = get_ident()

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_from_another_thread)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.removeFilter(is_from_another_thread)


class _Exporter:
    def __init__(self, probed: ProbedModule, stage: Path, options: Options) -> None:
        self._probed, self._stage = probed, stage
        scaler, target, self._stated = read_options(probed, options)
        self._scalers, self._trials = (scaler, target), Trials(probed, scaler, target)
        self._far = None if probed.one_step else compare_far(probed)
        self._rounded = {"float32_inputs": True} if options.float32_inputs else {}

    def write(self) -> list[str]:
        """Gives what the user should be told, which the manifest repeats."""
        probed, steps = self._probed, self._probed.lengths[0]
        failures: dict[str, str] = {}  # the first of each form
        for form, tracer, time in self._ways():
            try:
                table, model, passed = self._attempt(tracer, time)
                break
            except (UnsupportedError, Error) as error:
                reason = str(error).replace(f"{self._stage}{os.sep}", "").partition("\n")[0].rstrip(".")
                failures.setdefault(form, reason)
        else:
            raise LoadError(
                "\n".join(["the module cannot be served.", *(f"As {a}: {b}." for a, b in failures.items())])
            )

        is_native, notes = tracer is not None, []
        if not is_native:
            notes.append(f"it runs on onnxruntime. As rnnserve's layers: {failures['layers']}")
            notes[0] += f". As a cell: {failures['a cell']}" * (failures["a cell"] != failures["layers"])
        if time == "fixed":
            why = f". As ONNX of any length: {failures['ONNX']}" if "ONNX" in failures else ", as forward does"
            notes.append(f"it takes only sequences of {steps} steps{why}")
        if limit := table.get("max_steps"):
            notes.append(
                f"it takes at most {limit} steps at a time, as it was checked; "
                "if forward takes more, export a longer example"
            )
        if (limit := model.info()["max_position"]) and probed.try_call(probed.sample(probed.rows, limit + 1)):
            notes.append(f"its positional encoding ends after {limit} steps; for more, export with a longer example")
        notes += _lost(probed, form, tracer == self._own_step)
        stated = dict(self._stated)
        if example := self._trials.example(passed, model):
            (self._stage / EXAMPLE_NAME).write_bytes(example)
            stated["example"] = EXAMPLE_NAME
        else:
            notes.append("it has no example to check at each load, since forward refused made-up input")
        if model.info()["input_kind"] == "float":
            stated["same_units"] = len(set(map(bool, self._scalers))) == 1
        try:
            model = self._load(stated | table, notes)
        except LoadError as error:  # such as names that do not fit
            raise LoadError(str(error).removeprefix(f"{self._stage / MANIFEST_NAME}: ")) from None
        refusal = check_rollout(probed, self._trials, model, stated)
        if refusal and stated.keys() & {"distribution", "lead", "keep_state", "last_run"}:
            notes.append(f"it cannot generate a forecast: {refusal}")
            self._write_manifest(stated | table, notes)
        return notes

    def _ways(self) -> Iterator[tuple[str, _Tracer | None, Time]]:
        """Each form's name; what traces it for our kernels, unless it is for onnxruntime; and how it takes steps."""
        probed = self._probed
        time: Time = "stepwise" if probed.one_step else "any" if probed.lengths[1:] else "fixed"
        yield "layers", self._layers, time
        carries_states = probed.having("state") and len(probed.feeds) == len(probed.having("state"))
        if probed.one_step or (carries_states and 1 in probed.lengths):
            yield "a cell", self._own_step, time
        for steps in () if probed.one_step else self._rolled_lengths():
            yield "a cell", partial(trace_cell, probed, steps), time
        yield "ONNX", None, time
        if time == "any":  # the ONNX exporter unrolls a Python loop over the steps
            if probed.feeds and 1 in probed.lengths and all(each.axes.time is not None for each in probed.outputs):
                yield "ONNX", None, "stepwise"
            yield "ONNX", None, "fixed"

    def _rolled_lengths(self) -> list[int]:
        return list(dict.fromkeys(min(steps, max(self._probed.lengths)) for steps in _ROLLED_STEPS))

    def _layers(self) -> TracedForward:
        """Traced at another length, a number that equals the example's length is seen to be a constant."""
        probed = self._probed
        if not any(call.name in GATED | NCPS for call in probed.forward.recording.calls):
            trace(probed, probed.lengths[0])  # it is likely a cell, whose long recording would take much memory
        return trace(probed, max(probed.lengths))

    def _own_step(self) -> TracedForward:
        """Its states are forward's, in their own order and layout."""
        own = trace_cell(self._probed, 1)
        # Rolling shows that all steps are alike, and finds any state that forward keeps to itself.
        rolled = own if self._probed.one_step else trace_cell(self._probed, self._rolled_lengths()[0])
        if _state_size(rolled) > _state_size(own):
            raise UnsupportedError("forward carries more from step to step than the state that it takes")
        return own

    def _attempt(self, tracer: _Tracer | None, time: Time) -> _Attempt:
        probed, stage, steps, is_native = self._probed, self._stage, self._probed.lengths[0], tracer is not None
        for file in stage.iterdir():
            file.unlink()
        longest = max(probed.lengths)
        if tracer:
            traced = tracer()
            table = write_layers(stage, traced, *self._scalers)
            if time == "any" and self._far and not self._far.same_shapes:
                raise UnsupportedError("forward treats a long sequence otherwise than a short one, as x[:, :512] does")
            table = ({"fixed_steps": steps} if time == "fixed" else {}) | table
            # A trace at the longest trial's length stands for it, and a chaotic network may amplify rounding there.
            if traced.graph.steps == longest:
                longest = max(2 * steps, steps + 3)
        else:
            table = write_onnx(stage, probed, *self._scalers, time)
        model = self._load(table)
        shortest = min(steps, model.info()["min_steps"])  # a shorter one is refused, which is no wrong number
        lengths = [steps] if time == "fixed" else range(shortest, longest + 1)
        passed = [each for each in self._trials.usual if each.steps in lengths or probed.one_step]
        for trial in passed:
            self._trials.check(trial, model)
        is_proved = self._far and self._far.same_calls and not (is_native and self._far.counts_steps)
        if time != "fixed" and not probed.one_step and not is_proved:
            table = self._limit(model, traced.graph.steps if tracer else None) | table
        return _Attempt(table, model, passed)

    def _limit(self, model: Model, traced: int | None) -> dict[str, int]:
        """Checks the longest sequence that is affordable, and makes that the longest that is served.

        `traced` is how many steps our kernels' model was traced at; None is for onnxruntime.
        """
        probed, known, positions = self._probed, max(self._probed.lengths), model.info()["max_position"]
        per_step = max(1, self._trials.usual[0].values_per_sequence // self._trials.usual[0].steps)
        affordable = min(_LONG_STEPS if traced else _LONG_ONNX_STEPS, _LONG_VALUES // per_step)
        most = min(max(known, affordable), positions or 1 << 30)

        rows = 1 if any(len(next(iter(each.request.values()))) == 1 for each in self._trials.usual) else probed.rows

        def long_trial(steps: int) -> Trial | None:
            return self._trials.make("a long sequence", probed.sample(rows, steps))

        trial = long_trial(most)
        if trial is None:  # forward has a limit of its own
            trial = long_trial(known + bisect_left(range(known + 1, most), True, key=lambda n: long_trial(n) is None))
        if trial and traced:
            check_later_steps(probed, trial.sample, traced if traced > 1 else self._rolled_lengths()[0])
        try:
            if trial:
                self._trials.check(trial, model)
        except (UnsupportedError, Error):
            if traced:  # its streams would go on past any limit
                raise
            trial = None
        limit = trial.steps if trial else known
        return {} if limit == positions else {"max_steps": limit}

    def _load(self, table: dict[str, Any], notes: list[str] | None = None) -> Model:
        self._write_manifest(table, notes)
        return load(self._stage, "cpu", 1)

    def _write_manifest(self, table: dict[str, Any], notes: list[str] | None) -> None:
        comments = [MARK, *(f"# Note: {one_line(' '.join(note.split()))}" for note in notes or ())]
        (self._stage / MANIFEST_NAME).write_text(
            "\n".join([*comments, manifest_text(table | self._rounded)]), encoding="utf-8"
        )


def _state_size(traced: TracedForward) -> int:
    return sum(state.size for each in traced.graph.all if each.step for state in each.step.states)


def _lost(probed: ProbedModule, form: str, has_own_states: bool) -> Iterator[str]:
    """The tensors of forward's that a request or a reply does not have."""
    for each in probed.forward.arguments:
        if isinstance(each.example, torch.Tensor) and each.name not in probed.axes:
            yield f"`{each.name}` has no batch axis, so it is fixed at the example's value"
        elif each.role == "state" and form == "a cell" and not has_own_states:
            yield f"a state is not laid out as `{each.name}` is; send back the one from a reply, or use a stream"
        elif each.role == "state" and form == "ONNX" and each.name not in probed.feeds:
            yield f"`{each.name}` cannot be sent, and is as by default, because forward does not return its next value"
    for name in probed.left_out:
        yield f"{name!r} is left out, because it does not depend on the data, or has no regular size"
    for name in probed.forward.containers.left_out:
        yield f"a {name} distribution is left out, because it is not the first result"
