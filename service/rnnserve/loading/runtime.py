"""Chooses where a model runs, and opens it there: on our kernels, or else on onnxruntime."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from rnnserve.backends import open_backend, open_onnxruntime
from rnnserve.backends.contract import Backend
from rnnserve.backends.onnxruntime.process import is_installed, trial
from rnnserve.backends.onnxruntime.roles import Roles
from rnnserve.errors import Error, LoadError
from rnnserve.formats.messages import error_context
from rnnserve.formats.onnx import OnnxSource
from rnnserve.formats.source import Assumption, Built
from rnnserve.formats.toml import toml
from rnnserve.loading.discovery.files import is_manifest
from rnnserve.loading.discovery.folder import manifest_for
from rnnserve.loading.fingerprint import fingerprint
from rnnserve.loading.loader import Assembled, Opened, assemble, guesses, weights_context
from rnnserve.loading.manifest.assemble import BuiltEntry, file_lengths, usual_length
from rnnserve.loading.manifest.scaling import scales_one_side
from rnnserve.loading.model import Model
from rnnserve.loading.onnxruntime import limits_of
from rnnserve.loading.onnxruntime.check import cell_difference, difference
from rnnserve.loading.stated import FileFacts, with_stated
from rnnserve.loading.v1_fingerprint import v1_fingerprint
from rnnserve.model.graph import Graph
from rnnserve.model.layers import Scan

if TYPE_CHECKING:
    from rnnserve.loading.onnxruntime.inference import Inferred

logger = logging.getLogger("rnnserve")


class Loaded(NamedTuple):
    model: Model
    opener: Callable[[str, int | None], Backend]  # from a device and threads. It needs no file, and can be pickled
    assumptions: Sequence[Assumption]
    notices: list[str]
    assembled: Assembled | None = None  # of a model whose file or manifest gives its layers
    why_onnxruntime: str | None = None


def open_runtime(opened: Opened, device: str, threads: int | None) -> Loaded:
    why = _why_not_layers(opened)
    return _by_roles(opened, why, device, threads) if why else _as_layers(opened, device, threads)


def _as_layers(opened: Opened, device: str, threads: int | None) -> Loaded:
    assembled = assemble(opened)
    graph, pieces = assembled.graph, assembled.pieces
    with error_context(opened.path):
        steps = None if opened.source.stated.get("any_length") else file_lengths(pieces)
        facts = FileFacts(steps, scales_one_side(graph, pieces), usual_length(pieces))
        signature = with_stated(graph.signature, opened.manifest, facts)
    opener = partial(open_backend, graph)
    model = Model(opened.name, graph, opener(device, threads), signature)
    return Loaded(model, opener, assembled.assumptions, assembled.notices, assembled)


def _why_not_layers(opened: Opened) -> str | None:
    """None for a model whose file or manifest gives its layers."""
    source, manifest = opened.source, opened.manifest
    with weights_context(opened.path, manifest):
        if manifest.runtime == "onnxruntime" or manifest.onnx.states_roles:
            if not isinstance(source, OnnxSource):
                raise LoadError("onnxruntime runs only ONNX files; leave out `runtime` and [onnx]")
            return (
                "its manifest asks for that"
                if manifest.runtime == "onnxruntime"
                else "its manifest has an [onnx] table"
            )
        return _why_not_converted(opened, source) if isinstance(source, OnnxSource) else None


def _why_not_converted(opened: Opened, source: OnnxSource) -> str | None:
    manifest = opened.manifest
    try:
        graph = source.describe().graph
    except LoadError as error:
        if manifest.runtime == "native" and not is_installed():
            raise
        has_advice = manifest.runtime == "native" or not is_installed()
        return str(error) if has_advice else str(error).partition("; ")[0]
    assert graph is not None
    gives_roles = manifest.inputs or not ({*manifest.outputs} <= graph.outputs.keys() or manifest.after)
    if gives_roles and any(isinstance(layer, Scan) for layer in graph.layers):
        return "its manifest lists `inputs`, or a state among `outputs`"
    differs = difference(source, limits_of(manifest)) if is_installed() else None
    if differs is None:
        return None
    why = f"as rnnserve's layers it does not give onnxruntime's numbers: {differs}"
    if manifest.runtime == "native":
        raise LoadError(f'{why}; leave out runtime = "native"')
    logger.warning("%s: %s", opened.name, why)
    return why


def _by_roles(opened: Opened, why: str, device: str, threads: int | None) -> Loaded:
    """onnxruntime finds how the graph is called. It also runs it, unless that shows it to be a cell of ours."""
    source, manifest = opened.source, opened.manifest
    assert isinstance(source, OnnxSource)
    with weights_context(opened.path, manifest):
        stored = source.digest
        roles, assumptions, notices, why_alone = _infer(opened, source, why)
        cell = None
        if manifest.runtime != "onnxruntime" and roles.one_step and roles.states and not roles.why_whole:
            try:
                cell = _as_cell(opened, source, roles)
            except LoadError as error:
                why = str(error)
        is_layers = not cell and manifest.onnx.states_roles and _has_the_same_roles(opened, source, roles)
        if manifest.runtime == "native" and not (cell or is_layers):
            raise LoadError(f'{why}. To use onnxruntime, leave out runtime = "native"')
    if is_layers:
        return _as_layers(opened, device, threads)
    if not cell:
        logger.info("%s runs on onnxruntime because %s", opened.name, why)
        if why_alone:
            notices.insert(0, f"sequences run one at a time, since {why_alone}")
    carries_state = bool(roles.states) and roles.why_whole is None  # so it has said how to go on
    usual = None if carries_state else roles.longest or source.exported.example_steps
    steps = None if carries_state or source.stated.get("any_length") else source.exported.example_steps
    with error_context(opened.path):
        if roles.longest and source.stated.get("any_length"):
            raise LoadError(
                f"it runs on onnxruntime, which takes only the file's {roles.longest} steps, because {why}. "
                "Remove any_length, or export it with a dynamic time axis"
            )
        pieces = [BuiltEntry(None, Built((), stored=stored, binding=roles.binding))]
        signature = replace(
            roles.signature,
            fingerprint=fingerprint(pieces, manifest, roles.signature),
            v1_fingerprint=v1_fingerprint(pieces, source, None),
        )
        opener: Callable[[str, int | None], Backend]
        if cell:
            signature = cell.signature = replace(signature, work_per_step=cell.signature.work_per_step)
            opener = partial(open_backend, cell)
        else:
            opener = partial(open_onnxruntime, source.file.content + source.file.nan_check, roles, limits_of(manifest))
        signature = with_stated(
            signature, manifest, FileFacts(range(steps, steps + 1) if steps else None, usual_steps=usual)
        )
        model = Model(opened.name, cell or roles, opener(device, threads), signature)
    assumptions += [*source.exported.assumptions, *guesses(manifest)]
    return Loaded(model, opener, assumptions, notices, why_onnxruntime=None if cell else why)


def _infer(opened: Opened, source: OnnxSource, why: str) -> "Inferred":
    from rnnserve.loading.onnxruntime.inference import infer  # it imports onnx, which other models do not need

    manifest, file = opened.manifest, source.file
    try:
        if not is_installed():
            raise LoadError("install it with: pip install 'rnnserve[onnxruntime]'")
        if manifest.before or manifest.layers or manifest.after:
            raise LoadError("`before`, `layers` and `after` do not apply to it; export them as part of the graph")
        return trial(limits_of(manifest), infer, file, manifest)
    except Error as error:
        how = ""
        if "manifest" in str(error) and not is_manifest(opened.path):
            start = f"weights = {toml(opened.path.name)}"
            how = f"\nA manifest is a {manifest_for(opened.path).name} beside the file, whose first line is: {start}"
        raise LoadError(f"on onnxruntime: {error}{how}\nIt needs onnxruntime because {why}") from None


def _as_cell(opened: Opened, source: OnnxSource, roles: Roles) -> Graph:
    from rnnserve.formats.onnx.cells.one_step import is_faster_on_onnxruntime

    cell = source.as_cell(roles)
    if opened.manifest.runtime != "native" and is_faster_on_onnxruntime(cell):
        raise LoadError("its step has convolutions or products of matrices, which onnxruntime computes faster")
    if differs := cell_difference(source.file, roles, cell, limits_of(opened.manifest)):
        why = f"as a cell on rnnserve's kernels it does not give onnxruntime's numbers: {differs}"
        logger.warning("%s: %s", opened.name, why)
        raise LoadError(why)
    return cell


def _has_the_same_roles(opened: Opened, source: OnnxSource, roles: Roles) -> bool:
    """Whether an [onnx] table only repeats what the file's loops show."""
    if opened.manifest.runtime == "onnxruntime" or not roles.states or _why_not_converted(opened, source):
        return False
    return source.converted.built.binding == roles.binding
