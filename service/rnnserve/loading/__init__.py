"""From a path to a Model that has passed its checks."""

import logging
from os import PathLike

from rnnserve.formats.messages import error_context
from rnnserve.loading.example.check import check_example
from rnnserve.loading.loader import Opened, open_model
from rnnserve.loading.model import Model
from rnnserve.loading.precision import Asked, with_precision
from rnnserve.loading.questions import refusal
from rnnserve.loading.remote.mirror import local_path
from rnnserve.loading.remote.url import read_location
from rnnserve.loading.runtime import Loaded, open_runtime
from rnnserve.model.signature import Precision

logger = logging.getLogger("rnnserve")


def load(
    path: str | PathLike[str],
    device: str = "auto",
    threads: int | None = None,
    *,
    strict: bool = True,
    precision: Precision | None = None,
    max_precision_error: float | None = None,
) -> Model:
    """Load a model file, a manifest, or a folder with a model.toml, from a path or a URL such as s3://bucket/model.

    `device` is auto, cpu, cuda or cuda:N. A model whose numbers depend on something that nothing states or proves is
    refused, with the lines that state it; `strict=False` serves it with the usual values.
    `precision="int16"` makes the CPU's large products faster. It is refused if it changes an output by more than
    `max_precision_error` of that output's range, which is 0.01 by default.
    """
    asked = Asked(precision, max_precision_error)
    with local_path(read_location(path)) as local:
        return load_opened(open_model(local), device, threads, strict, asked).model


def load_opened(opened: Opened, device: str, threads: int | None, strict: bool, asked: Asked) -> Loaded:
    loaded = examine(opened, device, threads)
    if strict and loaded.assumptions:
        raise refusal(opened, loaded.assumptions)
    model, _, _, notices, *_ = loaded = with_precision(loaded, opened, asked, threads)
    for kind, sentences in (("assumption", model.assumptions), ("notice", notices)):
        for sentence in sentences:
            logger.warning("%s: %s: %s", model.name, kind, sentence)
    return loaded


def examine(opened: Opened, device: str, threads: int | None) -> Loaded:
    """The model, held to its example, with the assumptions that are left. It refuses none of them."""
    loaded = open_runtime(opened, device, threads)
    if example := opened.example:
        with error_context(f"{opened.path}: example {example.path}"):
            loaded = loaded._replace(
                assumptions=check_example(example, loaded.model, loaded.assumptions, loaded.assembled)
            )
        loaded.model.signature.example_steps = max(map(len, example.sequences))
    loaded.model.description, loaded.model.public_table = opened.manifest.description, opened.public_table()
    loaded.model.assumptions = list(dict.fromkeys(each.sentence for each in loaded.assumptions))
    return loaded
