"""Layers that cannot be served, and what to do about each."""

import re

from rnnserve.errors import LoadError
from rnnserve.formats.keras.config import Config

NO_MASKS = (
    "rnnserve takes sequences of any length with no padding, so build the model without masking, copy the weights in "
    "with set_weights(), and leave the padded steps out of requests"
)
_ELSEWHERE = "serve this model with a general-purpose server, or save just its recurrent part and do the rest outside"

# class name pattern -> why, and what to do instead
_REASONS = {
    r"Lambda": "holds Python code, which is never run; use built-in layers, such as Rescaling, or do it in the client",
    r"Masking|NotEqual": f"makes later layers skip steps; {NO_MASKS}",
    r".*Attention": f"is attention, which is not recurrent; {_ELSEWHERE}",
    r".*Conv.*|(Max|Average)Pooling\dD": f"works on windows of steps, which is not recurrent; {_ELSEWHERE}",
    r"Add|Subtract|Multiply|Average|Maximum|Minimum|Concatenate|Dot": (
        f"joins values, as a skip connection or a branch does, and only a chain can be served; {_ELSEWHERE}"
    ),
    r"GetItem|SlicingOpLambda|Cropping1D": (
        "slices a tensor; for the last step use return_sequences=False, and otherwise slice in the client"
    ),
    r"Reshape|Permute|RepeatVector": "rearranges time; save the layers on one side of it, and reshape in the client",
    r"TextVectorization|StringLookup|IntegerLookup": (
        "looks up tokens; save the model from its Embedding on, and send token numbers"
    ),
    r"CuDNN(GRU|LSTM)": "has cuDNN's weight layout; load the weights into a plain GRU or LSTM, and save that model",
}


def check_servable(layer: Config) -> None:
    """Refuses the classes that there is particular advice for. `unsupported` is for all the others."""
    if not layer.is_built_in:
        raise layer.refuse(
            "is a custom class, whose code is not in the file; rebuild it from built-in layers in a Sequential model"
        )
    for pattern, reason in _REASONS.items():
        if re.fullmatch(pattern, layer.kind[:80]):
            raise layer.refuse(reason)


def unsupported(layer: Config) -> LoadError:
    return layer.refuse(f"is not among the layers that can be served (see docs/formats/keras.md); {_ELSEWHERE}")
