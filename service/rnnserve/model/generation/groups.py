"""Paths that run together: those of one request that have not ended, and have made the same number of values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rnnserve._native import first_non_finite
from rnnserve.errors import InputError
from rnnserve.model.batch import Batch, Carry, Integers, ranges
from rnnserve.model.generation.feed import Advance, feed_back
from rnnserve.model.head import PARAMETERS
from rnnserve.model.overflow import stated_refusal
from rnnserve.model.tensors import Array

if TYPE_CHECKING:
    from rnnserve.model.generation.generation import Generation

MOST_AT_ONCE = 64  # values for each row, between two looks at the queue


class Group:
    """Its rows carry their states. `batch` is what they run next, from `carry`."""

    def __init__(self, generation: "Generation", rows: Integers, history: Batch, carry: Carry) -> None:
        """`history` has just run, and left `carry`. Both are of all the request's sequences."""
        self._generation, self._signature, self._options = generation, generation.signature, generation.options
        self.rows, self.feed = rows, generation.feed(rows)
        self._feedback, owners = generation.feedback, self.feed.owners
        self.takes_one_step = self._feedback.head.horizon == 1
        self.batch = self._batch(history.steps[np.cumsum(history.lengths)[owners] - 1], [1] * len(rows))
        self.carry = Carry(carry.states[owners], [carry.positions[owner] for owner in owners])

    def choose(self, outputs: Array, carry: Carry, advance: Advance | None = None) -> None:
        """Makes values from what `batch` gave, and with `advance` may go on to make more."""
        values = feed_back(self._signature, [self.feed], self.batch, carry, outputs, advance, MOST_AT_ONCE)
        self.take(values, outputs, carry)

    def take(self, values: Array, outputs: Array, carry: Carry) -> None:
        """What `feed_back` gave for these rows."""
        generation, rows, feed = self._generation, self.rows, self.feed
        self._check(values, outputs, carry)
        generation.values[rows, feed.made : feed.made + len(values)] = values.swapaxes(0, 1)
        feed.made += len(values)
        self.carry = carry
        if not feed.left:
            self._keep(np.zeros(len(rows), bool))
        elif self._signature.last_run and feed.left < self._feedback.head.horizon:
            self._move_last_run_back(values)
        else:
            self._follow(values[-self._feedback.head.horizon :], feed.made)
        generation.counts[rows] = feed.made
        if feed.left and (stop := self._options.stop):
            live = np.array([token not in stop for token in values[-1].view(np.int32).ravel().tolist()])
            if not live.all():
                self._keep(live)

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Says where in the request an overflow of `batch` is."""
        try:
            yield
        except InputError as error:
            if error.code != "non_finite_output":
                raise
            raise self._overflow(error.sequence or 0, self.feed.made) from None

    def located(self, advance: Advance, batch: Batch, carry: Carry) -> Array:
        """For an `advance` that may find an overflow itself."""
        try:
            return advance(batch, carry)
        except InputError:
            with self.locating():
                raise

    def _check(self, values: Array, outputs: Array, carry: Carry) -> None:
        count, last_run = len(self.rows), self.feed.made + max(0, len(values) - self._feedback.head.horizon)
        for array in (outputs, carry.states):
            if (index := first_non_finite(array)) >= 0:
                raise self._overflow(index // (array.size // count), last_run)
        if not self._signature.distribution or np.isfinite(values).all():
            return
        step, row, _ = np.argwhere(~np.isfinite(values))[0].tolist()
        given, names = outputs.reshape(count, -1)[row, self._feedback.places], PARAMETERS[self._signature.distribution]
        for name, parameter in zip(names, given, strict=True):
            least = parameter.min()
            if (name == "df" and least <= 0) or (name == names[-1] and least < 0):
                sequence = int(self.feed.owners[row])
                raise InputError(
                    f"for sequence {sequence}, the model gave a {name} of {least:.3g}, which must be positive. Its "
                    f"`distribution` says that its output is [{' | '.join(names)}]; if that is a logarithm, or comes "
                    "before a softplus, export the model with that step in it",
                    sequence=sequence,
                )
        raise self._overflow(row, self.feed.made + step)

    def _overflow(self, row: int, value: int) -> InputError:
        sequence, path = int(self.feed.owners[row]), " of a sampled path" * bool(self.feed.are_samples[row])
        where = f" at generated value {value}{path}"
        return stated_refusal(self._signature, sequence, where) or InputError(
            f"sequence {sequence} overflowed{where}; ask for fewer steps", code="non_finite_output", sequence=sequence
        )

    def _move_last_run_back(self, values: Array) -> None:
        """So that it ends at the forecast's last step. `values` are those of the whole run before it."""
        generation, feed, fed = self._generation, self.feed, values[: self.feed.left]
        end = self._options.steps - len(values)
        # darts keeps all of the last run, in place of the values that it overlaps. neuralforecast keeps those, and
        # takes the steps that are left from the start of the last run.
        if self._signature.last_run == "darts":
            feed.made = end
            if generation.slides and generation.window < len(fed):  # darts then reads the end of the uncut run
                fed = values[-generation.window :]
        self._follow(fed, end)

    def _next_steps(self, values: Array, end: int) -> Array:
        """[B, N, input_columns], for the N steps of the forecast before `end`. Other inputs stay as they were."""
        steps: Array = self.batch.steps[np.cumsum(self.batch.lengths) - 1, None].repeat(len(values), 1)
        self._write(steps, values, end)
        return steps

    def _write(self, steps: Array, values: Array, end: int) -> None:
        count, feedback = len(values), self._feedback
        steps[:, :, feedback.targets] = values.swapaxes(0, 1)
        if len(feedback.covariates):
            steps[:, :, feedback.covariates] = self.feed.covariates(end - count, count)

    def _follow(self, values: Array, end: int) -> None:
        if self.takes_one_step:  # in place, since each request in a batch does this many times
            self._write(self.batch.steps[:, None], values, end)
        else:
            steps = self._next_steps(values, end)
            self.batch = self._batch(steps.reshape(-1, steps.shape[2]), [len(values)] * len(steps))

    def _keep(self, live: NDArray[np.bool_]) -> None:
        batch, carry, are_own = self.batch, self.carry, ~self.feed.are_samples
        self._generation.record_states(self.feed.owners[are_own], _rows(carry, are_own))
        kept = live.repeat(batch.lengths)
        timespans = None if batch.timespans is None else batch.timespans[kept]
        self.batch = self._batch(batch.steps[kept], np.compress(live, batch.lengths).tolist(), timespans)
        self.rows, self.carry = self.rows[live], _rows(carry, live)
        self.feed.keep(live)

    def _batch(self, steps: Array, lengths: list[int], timespans: Array | None = None) -> Batch:
        return Batch(steps, lengths, [self._feedback.head.rows] * len(lengths), timespans)


class Windows(Group):
    """Each run is of a path's last steps, from the model's own state, so these run as any request does."""

    def __init__(self, generation: "Generation", rows: Integers, history: Batch, carry: Carry) -> None:
        super().__init__(generation, rows, history, carry)
        self.takes_one_step = False
        lengths = np.array(history.lengths)
        starts, lengths = (lengths.cumsum() - lengths)[self.feed.owners], lengths[self.feed.owners]
        taken = ranges(starts, lengths)
        timespans = None if history.timespans is None else history.timespans[taken]
        self.batch = self._batch(history.steps[taken], lengths.tolist(), timespans)

    def choose(self, outputs: Array, carry: Carry, advance: Advance | None = None) -> None:
        carry.positions = (self._generation.positions[self.feed.owners] + self.feed.made).tolist()  # for the draws
        super().choose(outputs, carry)

    def _follow(self, values: Array, end: int) -> None:
        steps = self._next_steps(values, end)
        batch, (count, added, _) = self.batch, steps.shape
        ends, lengths = np.cumsum(batch.lengths), np.minimum(np.add(batch.lengths, added), self._generation.window)
        # Each row's steps are counted as if its new ones came straight after its old ones.
        taken, row = ranges(ends + added - lengths, lengths), np.arange(count).repeat(lengths)
        taken = np.where(taken < ends[row], taken, taken - ends[row] + len(batch.steps) + row * added)

        def slid(old: Array, new: NDArray[Any]) -> Array:
            return np.concatenate([old, new]).take(taken, 0)

        timespans = None if batch.timespans is None else slid(batch.timespans, np.ones(count * added, np.float32))
        self.batch = self._batch(slid(batch.steps, steps.reshape(count * added, -1)), lengths.tolist(), timespans)
        self.carry = Carry.first(self._signature, count)

    def _keep(self, live: NDArray[np.bool_]) -> None:
        super()._keep(live)
        self.carry = Carry.first(self._signature, len(self.rows))


def _rows(carry: Carry, taken: NDArray[np.bool_]) -> Carry:
    return Carry(carry.states[taken], np.compress(taken, carry.positions).tolist())
