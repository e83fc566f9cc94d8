"""All that a request, the routes and the scheduler know of a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from rnnserve.model.endings import Ending
from rnnserve.model.tensors import Array
from rnnserve.model.timeline import Timeline

STATE_PARTS = ("hidden", "cell", "extra")
ANY_TOKEN = 2**31 - 1  # the vocabulary of a graph that does not show its own

Distribution = Literal["normal", "student_t"]
LastRun = Literal["darts", "neuralforecast"]
Precision = Literal["float32", "int16"]


class Port(NamedTuple):
    """An input or an output."""

    name: str
    size: int
    shape: tuple[int, ...]  # of one step, before it is flattened
    time: Timeline | None  # None: one vector for each sequence
    columns: slice  # of a batch's steps, or of its outputs
    vocabulary_size: int | None = None  # for an input of tokens

    @property
    def per(self) -> str:
        return "sequence" if self.time is None else "step"

    def length(self, steps: int) -> int:
        return 1 if self.time is None else max(0, self.time.length(steps))


class Names(NamedTuple):
    """As a manifest gives them. They are no part of a fingerprint."""

    features: tuple[str, ...] = ()  # the first input's columns
    targets: tuple[str, ...] = ()  # the first output's columns
    labels: tuple[str, ...] = ()  # or its classes


class StepLimit(NamedTuple):
    steps: int
    layer: str  # the one that sets it
    advice: str = ""  # ends the message that refuses another length


@dataclass(eq=False, kw_only=True)
class Signature:
    """A state is one flat vector: the hidden vectors, the cell vectors, then the extra ones."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    hidden_sizes: list[int]
    cell_sizes: list[int]
    extra_sizes: list[int]
    initial_state: Array  # [state_size]
    accumulator_size: int
    accepts_timespans: bool
    max_position: int | None  # steps in all, over any number of chunks
    needs_position: bool  # a state means nothing without it
    shortest: StepLimit | None
    longest: StepLimit | None
    runs_whole: bool  # it cannot even be run in slices
    why_not_streamable: str | None  # a predicate
    work_per_step: int  # about how many multiply-adds
    overhead_steps: int  # what a sequence costs beyond its steps, in steps' worth of work; 0 unless it runs whole
    ending: Ending = None  # of the first output
    looks_ahead: bool = False  # the first output has steps, and each is made once the whole sequence has been read
    horizon: int | None = None  # the first output is that many steps at once
    last_run: LastRun | None = None  # whose rule ends a forecast that is no whole number of horizons
    distribution: Distribution | None = None  # whose parameters the first output is
    lead: tuple[str, ...] = ()  # the covariates that it reads one step ahead
    window: int | None = None  # the steps that it was trained on, if that is stated
    keep_state: bool = False  # a window cuts only a forecast's history, and does not slide
    file_steps: int | None = None  # the length that its file fixes, which is likely its window
    example_steps: int | None = None  # of its example's longest sequence
    nan_when: str | None = None  # the inputs that the model itself refuses, by giving NaN
    same_units: bool = True  # of the first input and the first output
    names: Names = Names()  # noqa: RUF009 (a tuple)
    # These follow from the model's files, so loading sets them.
    fingerprint: str = ""
    v1_fingerprint: Callable[[], str | None] | None = None  # gives the one that stored states may still carry

    def __post_init__(self) -> None:
        """Plain attributes, since every request reads them."""
        self.input_size, self.vocabulary_size = self.inputs[0].size, self.inputs[0].vocabulary_size  # of the first
        self.takes_tokens = any(port.vocabulary_size for port in self.inputs)
        self.input_columns, self.output_columns = (
            sum(port.size for port in ports) for ports in (self.inputs, self.outputs)
        )
        self.streamable = self.why_not_streamable is None
        self.state_size, self.initial_row = len(self.initial_state), self.initial_state[None]
        self.state_sizes = dict(zip(STATE_PARTS, (self.hidden_sizes, self.cell_sizes, self.extra_sizes), strict=True))
        self.state_spans = state_spans(*self.state_sizes.values())
        self.state_columns = {
            name: slice(part[0].start, part[-1].stop) for name, part in self.state_spans.items() if part
        }
        self._output_times = list({port.time or Timeline.fixed(1) for port in self.outputs})
        self.keeps_steps = self._output_times == [Timeline()]  # every output has a step for each of the input's

    def accepts(self, fingerprint: object) -> bool:
        """Whether this model made a state that has that fingerprint."""
        if fingerprint == self.fingerprint:
            return True
        is_v1 = isinstance(fingerprint, str) and fingerprint.startswith("v1-")
        return is_v1 and self.streamable and self.v1_fingerprint is not None and fingerprint == self.v1_fingerprint()

    def nearest_length(self, steps: int) -> int:
        """Of those that a sequence may have."""
        ceilings = filter(None, (self.longest and self.longest.steps, self.max_position))
        return min([max(steps, self.shortest.steps if self.shortest else 1), *ceilings])

    def output_rows(self, lengths: list[int]) -> list[int]:
        """For each sequence, the steps of its longest output."""
        times = self._output_times
        if len(times) > 1:
            return [max(time.length(steps) for time in times) for steps in lengths]
        offset, stride = times[0]
        return [(steps + offset) // stride for steps in lengths] if stride else [offset] * len(lengths)


def state_spans(*sizes: Sequence[int]) -> dict[str, list[slice]]:
    """Where each vector lies in a flat state. `hidden` is always there, and the other parts if they have any."""
    spans = (slice(*span) for span in pairwise(accumulate((size for part in sizes for size in part), initial=0)))
    parts = {name: [next(spans) for _ in part] for name, part in zip(STATE_PARTS, sizes, strict=True)}
    return {name: part for name, part in parts.items() if part or name == "hidden"}
