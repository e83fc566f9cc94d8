"""Rows that feed themselves, a run at a time. Those of many requests advance together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnserve._native import first_non_finite
from rnnserve.model.batch import Batch, Carry, Integers
from rnnserve.model.generation.fitness import target_columns
from rnnserve.model.generation.sampling import Sampler, deviates, draws
from rnnserve.model.head import Head
from rnnserve.model.signature import Signature
from rnnserve.model.tensors import Array

if TYPE_CHECKING:
    from rnnserve.model.generation.options import Generate

Advance = Callable[[Batch, Carry], Array]


class Feedback(NamedTuple):
    """How a model's output becomes its next steps."""

    head: Head
    places: Integers  # [parameters, horizon, targets], among the head's rows of all the outputs
    targets: Integers  # columns of a step
    covariates: Integers

    @staticmethod
    def of(signature: Signature) -> "Feedback":
        head, targets = Head.of(signature), target_columns(signature)
        rows, columns = np.divmod(head.places, signature.outputs[0].size)
        covariates = np.delete(np.arange(signature.input_size), targets)
        return Feedback(head, rows * signature.output_columns + columns, np.array(targets), covariates)


@dataclass(slots=True)
class Feed:
    options: "Generate"
    feedback: Feedback
    future: Array  # [sequences, steps that are fed back, covariates]
    owners: Integers  # [B]: each row's sequence
    keys: NDArray[np.uint64]  # [B]: each row's stream of random numbers
    are_samples: NDArray[np.bool_]  # [B]: the others feed back a distribution's locations
    made: int = 0  # the values that each row has

    @property
    def left(self) -> int:
        return self.options.steps - self.made

    def covariates(self, start: int, count: int) -> Array:
        """[B, count, C]: those that go with that many values."""
        return self.future[self.owners, start : start + count]

    def keep(self, live: NDArray[np.bool_]) -> None:
        self.owners, self.keys, self.are_samples = self.owners[live], self.keys[live], self.are_samples[live]


def feed_back(
    signature: Signature,
    feeds: Sequence[Feed],
    batch: Batch,
    carry: Carry,
    outputs: Array,
    advance: Advance | None,
    most: int,
) -> Array:
    """Makes values for each row from `outputs`, which `batch` has just given. With `advance`, a model that gives one
    step at a time goes on, up to `most`.

    Returns them as [N, B, targets], with tokens as a batch has them. `carry` and `outputs` are left as they were before
    the last. It stops early once any row ends or overflows, so that all rows have the same number.
    """
    (head, _, targets, covariates), count = feeds[0].feedback, len(carry.positions)
    total = min(most if advance and head.horizon == 1 else head.horizon, *(feed.left for feed in feeds))
    values = np.empty((total, count, len(targets)), np.float32)
    choose = (_Tokens if signature.vocabulary_size else _Values)(signature, feeds, carry, values).choose
    if choose(0, outputs) or total <= head.horizon or not advance:
        return values[: head.horizon]
    following = Batch(batch.steps[-count:].copy(), [1] * count, [1] * count, None, batch.abandoned)
    future = np.concatenate([feed.covariates(feed.made, total - 1) for feed in feeds]) if len(covariates) else None
    for index in range(1, total):
        if batch.abandoned and batch.abandoned[0]:
            return values[:index]
        following.steps[:, targets] = values[index - 1]
        if future is not None:
            following.steps[:, covariates] = future[:, index - 1]
        outputs[:] = advance(following, carry)
        if choose(index, outputs):
            break
    return values[: index + 1]


class _Tokens:
    def __init__(self, signature: Signature, feeds: Sequence[Feed], carry: Carry, values: Array) -> None:
        self._size, self._tokens = signature.outputs[0].size, values.view(np.int32)[:, :, 0]
        options = [feed.options for feed in feeds for _ in range(len(feed.keys))]
        rules = np.array([(each.temperature, each.top_k, each.top_p) for each in options], float)
        self._sampler = Sampler(rules, self._size, are_probabilities=signature.ending in ("softmax", "sigmoid"))
        positions = np.arange(len(values))[:, None] + carry.positions
        self._drawn = draws(np.concatenate([feed.keys for feed in feeds]), positions)
        stops = np.array([row * self._size + token for row, each in enumerate(options) for token in each.stop], int)
        self._stop_rows, self._stop_tokens = np.divmod(stops, self._size)

    def choose(self, index: int, outputs: Array) -> bool:
        """Returns whether any row has ended or overflowed."""
        tokens = self._tokens[index] = self._sampler.choose(outputs[:, : self._size], self._drawn[index])
        if len(self._stop_rows) and (tokens[self._stop_rows] == self._stop_tokens).any():
            return True
        return first_non_finite(outputs) >= 0


class _Values:
    def __init__(self, signature: Signature, feeds: Sequence[Feed], carry: Carry, values: Array) -> None:
        self._values, self._places = values, feeds[0].feedback.places[:, : len(values)]
        if signature.distribution:
            self._samples = np.flatnonzero(np.concatenate([feed.are_samples for feed in feeds]))
            self._keys = np.concatenate([feed.keys for feed in feeds])[self._samples]
            made = np.concatenate([np.full(len(feed.keys), feed.made) for feed in feeds])[self._samples]
            # In whole runs, so that one which was moved back does not repeat the draws of the one before.
            self._drawn_before = made + -made % feeds[0].feedback.head.horizon

    def choose(self, index: int, outputs: Array) -> bool:
        """Returns whether any row has overflowed. Where its parameters are no distribution's, a value is NaN."""
        given = outputs.reshape(self._values.shape[1], -1)[:, self._places]  # [B, parameters, horizon, targets]
        made = self._values[index : index + given.shape[2]]
        made[:] = (given[:, 0] if given.shape[1] == 1 else self._drawn(index, given)).swapaxes(0, 1)
        return first_non_finite(outputs) >= 0 or first_non_finite(made) >= 0

    def _drawn(self, index: int, given: Array) -> Array:
        _, parameters, horizon, targets = given.shape
        locations, scales, samples = given[:, -2], given[:, -1], self._samples
        degrees = given[:, 0] if parameters == 3 else None
        is_valid = scales >= 0 if degrees is None else (scales >= 0) & (degrees > 0)
        values = np.where(is_valid, locations, np.float32("nan"))
        if len(samples):
            steps = self._drawn_before[:, None, None] + index + np.arange(horizon)[:, None]
            positions = steps * targets + np.arange(targets)
            with np.errstate(all="ignore"):
                noise = deviates(self._keys[:, None, None], positions, None if degrees is None else degrees[samples])
                values[samples] += scales[samples] * noise
        return values
