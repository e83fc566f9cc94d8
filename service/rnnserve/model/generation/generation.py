"""One request's generation: what has been made, and what must run next. The caller does the running.

Each sequence has a path of its own, which gives `generated`, and for quantiles a path for each sample. A row is one
path of one sequence.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from rnnserve.errors import InputError
from rnnserve.model.batch import Batch, Carry, Integers, ranges
from rnnserve.model.generation.feed import Advance, Feed, Feedback
from rnnserve.model.generation.fitness import check_request, covariates
from rnnserve.model.generation.future import read_future
from rnnserve.model.generation.groups import Group, Windows
from rnnserve.model.generation.sampling import mixed
from rnnserve.model.overflow import check_finite
from rnnserve.model.request.prepare import check_lengths, check_positions
from rnnserve.model.signature import Signature
from rnnserve.model.tensors import Array

if TYPE_CHECKING:
    from rnnserve.model.generation.options import Generate

MAX_HORIZON = 1_000_000  # of a table's forecast
GROUP_VALUES = 1 << 21  # the most that the rows which run together hold, unless one row needs more


def steps_fed(signature: Signature, steps: int) -> int:
    """The values of a forecast that come before its last run, which `last_run` moves back to end at the last step."""
    horizon = signature.horizon or 1
    return max(0, steps - horizon) if signature.last_run else (steps - 1) // horizon * horizon


def steps_run(signature: Signature, lengths: Integers, steps: int, window: int) -> int:
    """The most that one path of each sequence runs after its history, with each run's overhead."""
    fed = steps_fed(signature, steps)
    runs, count = (steps - 1) // (signature.horizon or 1), len(lengths)
    slides = window and not signature.keep_state
    own = runs * int(np.minimum(lengths + fed, window).sum()) if slides else count * fed
    return own + count * runs * signature.overhead_steps


class Generation:
    def __init__(
        self, signature: Signature, options: "Generate", batch: Batch, carry: Carry, states: Sequence[object] | None
    ) -> None:
        """Checks the request, and makes `batch` keep the outputs that each sequence goes on from.

        A history that is too long for the model is cut to its window, unless each step's output is wanted.
        """
        check_request(signature, options, batch)
        self.signature, self.options, self.feedback = signature, options, Feedback.of(signature)
        has_states = states is not None and any(state is not None for state in states)
        own_window = 0 if has_states else signature.window or signature.file_steps or 0
        self.window = own_window if options.window is None else options.window
        self.slides = bool(self.window) and not signature.keep_state
        if self.window and has_states:
            raise InputError("with a window, each value starts from the model's own state; leave out initial_states")

        count, fed = len(batch.lengths), steps_fed(signature, options.steps)
        self.paths = options.paths
        self.positions = np.add(carry.positions, batch.lengths)
        rows = self.feedback.head.rows
        batch.keep = [max(rows, keep) for keep in batch.keep]
        # What the first values come from. The caller runs it, unless it is the request's own batch.
        self.history = _last_steps(batch, self.window, rows) if 0 < self.window < max(batch.lengths) else batch
        if signature.longest and max(batch.lengths) > signature.longest.steps and max(batch.keep) == rows:
            batch.steps, batch.lengths, batch.timespans = (
                self.history.steps,
                self.history.lengths,
                self.history.timespans,
            )
            self.history = batch
        self.is_cut = self.history is not batch
        lengths = np.array(self.history.lengths)
        if signature.shortest or signature.longest:
            check_lengths(signature, batch.lengths)
        self._check_lengths(lengths, fed, carry)
        self._future = read_future(options.future, covariates(signature), count, fed, options.steps)

        self.longest_run = min(self.window, int(lengths.max()) + fed) if self.slides else self.feedback.head.horizon
        self.row_values = 64 + self.longest_run * (4 + signature.input_columns) + signature.state_size
        self.row_values += rows * signature.output_columns
        first = int(lengths.sum()) + count * signature.overhead_steps if self.is_cut else 0
        # The most that it will run, after the sequences themselves.
        self.steps = first + self.paths * steps_run(signature, lengths, options.steps, self.window)
        self.rows = count * self.paths

    def _check_lengths(self, lengths: Integers, fed: int, carry: Carry) -> None:
        signature, window = self.signature, self.window
        if fed and not self.slides and not signature.streamable:
            problem = f"the model {signature.why_not_streamable}, so it can generate only with a `window`"
            raise InputError(problem, code="not_streamable")
        longest = (np.minimum(lengths + fed, window) if self.slides else lengths + fed).tolist()
        if window and (signature.shortest or signature.longest):
            try:
                check_lengths(signature, lengths.tolist())
                check_lengths(signature, longest)
            except InputError as error:
                cause = "the model's window" if self.options.window is None else "generate.window"
                raise InputError(f"{cause} is {window}, so {error}") from None
        if signature.max_position is not None:
            check_positions(signature.max_position, carry.positions, longest)

    def start(self, outputs: Array, carry: Carry, group_size: int) -> Iterator[Group]:
        """Given what `history` gave. Each group must be run to its end. With no window, `carry` goes on too."""
        history, head = self.history, self.feedback.head
        self._final, self._keys = carry, self._sequence_keys()
        self.counts = np.zeros(self.rows, int)  # the values that each row has
        self.values = np.empty((self.rows, self.options.steps, len(self.feedback.targets)), np.float32)
        carry = Carry(carry.states.copy(), list(carry.positions)) if self.paths > 1 else carry
        lasts = outputs[np.cumsum(history.keep)[:, None] + np.arange(-head.rows, 0)]
        group_size = min(group_size, max(1, GROUP_VALUES // self.row_values))
        for start in range(0, self.rows, group_size):
            rows = np.arange(start, min(self.rows, start + group_size))
            group = (Windows if self.slides else Group)(self, rows, history, carry)
            group.choose(lasts[group.feed.owners].reshape(-1, outputs.shape[1]), group.carry)
            yield group

    def run(self, advance: Advance, outputs: Array, carry: Carry) -> None:
        """With no scheduler. `outputs` and `carry` are those of the request's own batch."""
        if self.is_cut:
            carry = Carry.first(self.signature, len(self.history.lengths))
            outputs = advance(self.history, carry)
            check_finite(self.signature, self.history, outputs, carry)
        for group in self.start(outputs, carry, self.rows):
            while len(group.rows):
                located, own = partial(group.located, advance), group.carry
                group.choose(located(group.batch, own), own, located)

    def feed(self, rows: Integers) -> Feed:
        owners, paths = np.divmod(rows, self.paths)
        keys = self._keys[owners]
        if self.paths > 1:
            keys = mixed(keys + paths.astype(np.uint64))
        return Feed(self.options, self.feedback, self._future, owners, keys, paths > 0)

    def record_states(self, sequences: Integers, carry: Carry) -> None:
        if not self.window:
            self._final.states[sequences] = carry.states
            for sequence, position in zip(sequences, carry.positions, strict=True):
                self._final.positions[sequence] = position

    def generated(self) -> list[NDArray[Any]]:
        """So far: [N] tokens or [N, targets] for each sequence."""
        values = self.values.view(np.int32)[:, :, 0] if self.signature.vocabulary_size else self.values
        return [row[:count] for row, count in zip(values[:: self.paths], self.counts[:: self.paths], strict=True)]

    def quantiles(self) -> Array:
        """At the end: [B, Q, N, targets]."""
        samples = self.values.reshape(-1, self.paths, *self.values.shape[1:])[:, 1:].astype(np.float64)
        found = np.quantile(samples, self.options.quantiles, axis=1, overwrite_input=True)
        return np.ascontiguousarray(found.swapaxes(0, 1), np.float32)

    def _sequence_keys(self) -> NDArray[np.uint64]:
        """Tokens are drawn by a sequence's index, so that equal prompts differ. Samples are drawn by its steps, so that
        its quantiles are the same in any request, and their errors are not those of other sequences."""
        history, seeds = self.history, np.random.SeedSequence(self.options.seed)
        if self.paths == 1:
            return seeds.generate_state(len(history.lengths), np.uint64).astype(np.uint64)
        steps = np.split(history.steps, np.cumsum(history.lengths[:-1], dtype=int))
        sums = np.array([crc32(each.data) for each in steps], np.uint64)
        return mixed(sums + seeds.generate_state(1, np.uint64))


def _last_steps(batch: Batch, window: int, keep: int) -> Batch:
    lengths = np.minimum(batch.lengths, window)
    taken = ranges(np.cumsum(batch.lengths) - lengths, lengths)
    timespans = None if batch.timespans is None else batch.timespans[taken]
    return Batch(batch.steps[taken], lengths.tolist(), [keep] * len(lengths), timespans)
