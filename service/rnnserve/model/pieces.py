"""Cuts a batch into pieces of bounded size, so that memory does not grow with the batch."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rnnserve.model.batch import Batch


class Piece(NamedTuple):
    batch: Batch
    first_row: int
    first_output: int


def pieces(batch: Batch, max_steps: int, added_steps: int, *, whole_rows: bool) -> Iterator[Piece]:
    """A row of over `max_steps` is a piece of its own if `whole_rows`, and otherwise is cut in time.

    `added_steps` is how many more than its own a row may have inside the model.
    """
    sizes = np.cumsum([0, *batch.lengths]) + added_steps * np.arange(len(batch.lengths) + 1)
    first = start = output = 0
    while first < len(batch.lengths):
        stop = max(first + 1, int(sizes.searchsorted(sizes[first] + max_steps, "right")) - 1)
        parts, steps = [(batch.lengths[first:stop], batch.keep[first:stop])], batch.lengths[first]
        if steps > max_steps and not whole_rows:
            spans = [(done, min(max_steps, steps - done)) for done in range(0, steps, max_steps)]
            parts = [([length], [batch.kept_between(first, done, length)]) for done, length in spans]
        for lengths, keep in parts:
            span = slice(start, start + sum(lengths))
            timespans = None if batch.timespans is None else batch.timespans[span]
            yield Piece(Batch(batch.steps[span], lengths, keep, timespans, batch.abandoned), first, output)
            start, output = span.stop, output + sum(keep)
        first = stop
