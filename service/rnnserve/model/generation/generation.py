"""One request's generation: what has been made, and what must run next. The caller does the running."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rnnserve._native import first_non_finite
from rnnserve.errors import InputError
from rnnserve.model.batch import Batch, Carry
from rnnserve.model.generation.feed import Advance, Feed, feed_back
from rnnserve.model.generation.fitness import check_request
from rnnserve.model.overflow import check_finite
from rnnserve.model.request.prepare import check_lengths, check_positions
from rnnserve.model.signature import Signature
from rnnserve.model.tensors import Array

if TYPE_CHECKING:
    from rnnserve.model.generation.options import Generate

MOST_AT_ONCE = 64  # values for each row, between two looks at the queue


class Generation:
    def __init__(
        self, signature: Signature, options: "Generate", batch: Batch, carry: Carry, states: Sequence[object] | None
    ) -> None:
        """Checks the request, and makes `batch` keep each sequence's last output."""
        has_states, cause = states is not None and any(state is not None for state in states), "generate.window"
        if options.window is None and not has_states:
            options = options.model_copy(update={"window": signature.window or signature.file_steps})
            cause = "the model's window"
        check_request(signature, options, batch)
        self.signature, self.options, self._batch = signature, options, batch
        longest = [length + options.steps - 1 for length in batch.lengths]
        if window := options.window:
            if has_states:
                raise InputError(
                    "with a window, each value starts from the model's own state; leave out initial_states"
                )
            longest = [min(window, length) for length in longest]
            try:
                check_lengths(signature, [min(window, length) for length in batch.lengths])
                check_lengths(signature, longest)
            except InputError as error:
                raise InputError(f"{cause} is {window}, so {error}") from None
        if signature.max_position is not None:
            check_positions(signature.max_position, carry.positions, longest)
        self.window_steps = longest if window else []
        self.counts = np.zeros(len(longest), int)  # the values that each sequence has
        batch.keep = [max(1, keep) for keep in batch.keep]

    @property
    def steps(self) -> int:
        """The most that it will run, after the sequences themselves."""
        rows = len(self.counts)
        return self.options.steps * ((sum(self.window_steps) or rows) + rows * self.signature.overhead_steps)

    def start(self, outputs: Array, carry: Carry, group_size: int) -> Iterator["Group"]:
        """Given what the sequences gave. Each group must be run to its end; `carry` becomes the final one."""
        count = len(self.counts)
        self.carry = carry
        self.keys: NDArray[Any] = np.random.SeedSequence(self.options.seed).generate_state(count, np.uint64)
        self.values = np.empty((count, self.options.steps, self.signature.input_size), np.float32)
        batch, ends, lasts = self._batch, np.cumsum(self._batch.lengths), outputs[np.cumsum(self._batch.keep) - 1]
        for start in range(0, count, group_size):
            rows = np.arange(start, min(count, start + group_size))
            if window := self.options.window:
                spans = [slice(ends[row] - min(window, batch.lengths[row]), ends[row]) for row in rows]
                yield Windows(self, rows, batch, spans)
            else:
                group = Group(self, rows, batch.steps[ends[rows] - 1])
                group.choose(lasts[rows], group.carry)
                yield group

    def run(self, advance: Advance, outputs: Array, carry: Carry) -> None:
        """With no scheduler."""
        for group in self.start(outputs, carry, len(self.counts)):
            while len(group.rows):
                batch, own = group.batch, group.carry
                group.choose(advance(batch, own), own, advance)

    def generated(self) -> list[NDArray[Any]]:
        """So far: [N] tokens or [N, I] for each sequence."""
        values = self.values.view(np.int32)[:, :, 0] if self.signature.vocabulary_size else self.values
        return [row[:count] for row, count in zip(values, self.counts, strict=True)]


class Group:
    """Sequences that have not ended, and have made the same number of values. `batch` is what they run next."""

    def __init__(self, generation: Generation, rows: NDArray[np.intp], last_steps: Array) -> None:
        self._generation, self._signature, self._options = generation, generation.signature, generation.options
        self.rows, self.feed = rows, Feed(self._options, generation.keys[rows], self._options.steps)
        self.batch = Batch(last_steps, [1] * len(rows), [1] * len(rows))
        self.carry = Carry(generation.carry.states[rows], [generation.carry.positions[row] for row in rows])

    @property
    def made(self) -> int:
        return self._options.steps - self.feed.left

    def choose(self, outputs: Array, carry: Carry, advance: Advance | None = None) -> None:
        """Makes a value from what `batch` gave, and with `advance` goes on to make more."""
        values = feed_back(self._signature, [self.feed], self.batch, carry, outputs, advance, MOST_AT_ONCE)
        self.take(values, outputs, carry)

    def take(self, values: Array, outputs: Array, carry: Carry) -> None:
        """What `feed_back` gave for these rows."""
        generation, rows, feed = self._generation, self.rows, self.feed
        if first_non_finite(outputs) >= 0 or first_non_finite(carry.states) >= 0:
            with self.locating(len(values) - 1):
                check_finite(self._signature, self.batch, outputs, carry)
        start, feed.left = self.made, feed.left - len(values)
        generation.values[rows, start : start + len(values)] = values.swapaxes(0, 1)
        generation.counts[rows] = start + len(values)
        self._follow(values[-1], carry)
        stop = self._options.stop
        ended = [token in stop for token in values[-1].view(np.int32).ravel().tolist()] if stop else ()
        if not feed.left or any(ended):
            self._keep(np.logical_not(ended) if feed.left else np.zeros(len(rows), bool))

    @contextmanager
    def locating(self, later: int = 0) -> Iterator[None]:
        """Says where in the request an overflow of `batch` is, when `later` values came before it."""
        try:
            yield
        except InputError as error:
            if error.code != "non_finite_output":
                raise
            row = int(self.rows[error.sequence or 0])
            problem = f"sequence {row} overflowed at generated value {self.made + later}; ask for fewer steps"
            raise InputError(problem, code=error.code, sequence=row) from None

    def _follow(self, values: Array, carry: Carry) -> None:
        self.batch.steps[:, : values.shape[1]] = values
        self.carry = carry

    def _keep(self, live: NDArray[np.bool_]) -> None:
        final, carry, count = self._generation.carry, self.carry, int(live.sum())
        final.states[self.rows] = carry.states
        for row, position in zip(self.rows, carry.positions, strict=True):
            final.positions[row] = position
        self.rows, self.feed.keys = self.rows[live], self.feed.keys[live]
        self.batch = Batch(self.batch.steps[live], [1] * count, [1] * count)
        self.carry = Carry(carry.states[live], [final.positions[row] for row in self.rows])


class Windows(Group):
    """Each value comes from a sequence of its own, so these run as any request does."""

    def __init__(self, generation: Generation, rows: NDArray[np.intp], batch: Batch, spans: list[slice]) -> None:
        super().__init__(generation, rows, batch.steps[rows])
        self._steps = [batch.steps[span] for span in spans]
        self._timespans = [] if batch.timespans is None else [batch.timespans[span] for span in spans]
        self._lay_out()

    def choose(self, outputs: Array, carry: Carry, advance: Advance | None = None) -> None:
        carry.positions = [self._generation.carry.positions[row] + self.made for row in self.rows]  # for the draws
        super().choose(outputs, carry)

    def _follow(self, values: Array, carry: Carry) -> None:
        window = self._options.window or 0
        self._steps = [np.concatenate([steps, steps[-1:]])[-window:] for steps in self._steps]
        self._timespans = [np.append(spans, np.float32(1))[-window:] for spans in self._timespans]
        for steps, value in zip(self._steps, values, strict=True):
            steps[-1, : len(value)] = value
        self._lay_out()

    def _keep(self, live: NDArray[np.bool_]) -> None:
        self.rows, self.feed.keys = self.rows[live], self.feed.keys[live]
        self._steps, self._timespans = (list(compress(each, live)) for each in (self._steps, self._timespans))
        if self._steps:
            self._lay_out()

    def _lay_out(self) -> None:
        count, timespans = len(self._steps), np.concatenate(self._timespans) if self._timespans else None
        self.batch = Batch(np.concatenate(self._steps), list(map(len, self._steps)), [1] * count, timespans)
        self.carry = Carry.first(self._signature, count)
