"""Which models can feed themselves."""

from typing import TYPE_CHECKING

import numpy as np

from rnnserve.errors import InputError
from rnnserve.model.batch import Batch
from rnnserve.model.signature import ANY_TOKEN, Signature

if TYPE_CHECKING:
    from rnnserve.model.generation.options import Generate

_TAKE_TOKENS = (
    'to generate tokens, the model must take them: put before = [{{ type = "one_hot", size = {} }}] in the manifest '
    "of a Keras or ONNX file, or export a PyTorch module that calls one_hot"
)


def why_cannot_generate(signature: Signature) -> str | None:
    """None if its last output is a step, or the scores of a token, that can be its next input."""
    given, made, names = signature.inputs[0], signature.outputs[0], signature.names
    for port in signature.inputs[1:]:
        if port.time is not None:
            return f"its input {port.name!r} would need a value at each new step"
    # The last of several steps ahead is not the next one.
    steps = made.time.offset if made.time and not made.time.stride else signature.horizon or 1
    if steps > 1:
        return f"it gives {steps} steps at once, and not the next alone"
    if signature.looks_ahead and signature.horizon != 1:
        return (
            "it reads the whole sequence before it gives its steps, so they are a horizon or a copy. "
            "If its last output is the next step, put horizon = 1 in its manifest"
        )
    if given.vocabulary_size:
        fits = made.size > 1 and given.vocabulary_size in (made.size, ANY_TOKEN)
        return None if fits else f"it takes {given.vocabulary_size} kinds of token, and its output scores {made.size}"
    if given.size != made.size:
        return f"a step has {given.size} values, and its output has {made.size}"
    if signature.ending in ("softmax", "log_softmax") or names.labels:
        return f"its output scores classes, and is no step{f'; {_TAKE_TOKENS.format(made.size)}' * (made.size > 1)}"
    if names.features and names.targets and names.features != names.targets:
        return f"its targets, {list(names.targets)}, are not its features, {list(names.features)}"
    if not signature.same_units:
        return (
            "only one of its input and its output is scaled, so they are in different units. Give both a scaler; or "
            "if they are in the same units, set same_units to true in its manifest"
        )
    return None


def check_request(signature: Signature, options: "Generate", batch: Batch) -> None:
    if problem := why_cannot_generate(signature):
        raise InputError(f"the model cannot generate: {problem}")
    size = signature.outputs[0].size
    if signature.vocabulary_size:
        if (token := max(options.stop, default=0)) >= size:
            raise InputError(f"generate.stop has {token}; expected tokens from 0 to {size - 1}")
        if options.temperature and signature.ending == "mixed":
            raise InputError(
                "the model's last operation leaves open whether its scores are logits or probabilities, so they cannot "
                "be drawn from; leave temperature out, or end the model in its logits or a softmax"
            )
    elif _are_one_hot(batch, size):
        raise InputError(
            f"the steps are one-hot, so the output is their scores, and no step; {_TAKE_TOKENS.format(size)}"
        )
    elif options.temperature or options.top_k or options.top_p < 1 or options.stop:
        raise InputError("temperature, top_k, top_p and stop are for a model that takes tokens; leave them out")
    if not options.window and not signature.streamable:
        problem = f"the model {signature.why_not_streamable}, so it can generate only with a `window`"
        raise InputError(problem, code="not_streamable")


def _are_one_hot(batch: Batch, size: int) -> bool:
    """All the steps of any sequence."""
    steps = batch.steps[:, :size]
    is_one_hot = (np.count_nonzero(steps, axis=1) == 1) & (steps.max(1) == 1)
    starts = np.cumsum(batch.lengths) - batch.lengths
    return size > 1 and bool(np.logical_and.reduceat(is_one_hot, starts).any())
