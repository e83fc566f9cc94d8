"""`rnnserve inspect`: what a file holds, and a draft manifest for it."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from textwrap import indent
from typing import Annotated, NamedTuple

import typer

from rnnserve.errors import LoadError
from rnnserve.formats.messages import error_context
from rnnserve.formats.onnx import OnnxSource
from rnnserve.formats.source import Module, Source
from rnnserve.loading import examine
from rnnserve.loading.discovery.files import MANIFEST_NAME, is_manifest
from rnnserve.loading.discovery.scan import find_models, locate
from rnnserve.loading.discovery.versions import versions_in
from rnnserve.loading.loader import Opened, open_located
from rnnserve.loading.manifest.assemble import build_pieces
from rnnserve.loading.manifest.draft import Draft, draft_for, write_command
from rnnserve.loading.manifest.entries import GAP
from rnnserve.loading.manifest.reading import find_file
from rnnserve.loading.precision import Asked, with_precision
from rnnserve.loading.remote.mirror import local_path, name_urls
from rnnserve.loading.remote.url import read_location
from rnnserve.model.graph import Graph, parameter_count
from rnnserve.model.layers import Layer, Recurrent
from rnnserve.model.node import Value
from rnnserve.model.signature import Port, Signature
from rnnserve.model.timeline import Timeline

_DRAFT_FOR_URL = "download the file, run `rnnserve inspect FILE --write`, and upload the manifest beside the file"


class _Shown(NamedTuple):
    draft: Draft
    unused: list[str]  # the tensors that it leaves out


def inspect(
    path: Annotated[
        str, typer.Argument(help="A model file, a manifest, or a folder of them; or its URL.", show_default=False)
    ],
    write: Annotated[bool, typer.Option("--write", help="Save a draft model.toml beside the file.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the draft here instead.")
    ] = None,
) -> None:
    """Show a model's layers, shapes and assumptions. --write saves a draft manifest, and never overwrites."""
    location = read_location(path)
    if not write and output is None:
        with local_path(location) as local:
            _show_all(local)
    elif isinstance(location, Path):
        _write_draft(location, output)
    else:
        raise LoadError(f"{location}: a draft cannot be written for a URL; {_DRAFT_FOR_URL}")


def _echo(text: str = "") -> None:
    typer.echo(name_urls(text))


def _show_all(path: Path) -> None:
    with error_context(path):
        models = [] if path.is_dir() else [locate(path)]
    for found in () if models else find_models([path]):
        with error_context(found):
            models += [locate(version) for version in versions_in(found).values()] or [found]
    for index, model in enumerate(models):
        if index:
            _echo()
        if is_manifest(model):
            _show_model(open_located(model))
        elif (shown := _show_weights(model)).draft.unconfirmed:
            problem = "Weights do not say the order of the modules or the functions between them."
            _echo(f"\n{problem}{shown.draft.caution()} A draft:\n")
            _echo(indent(shown.draft.text(model, model), "    "))
            _echo(f"Save it with: {write_command(model)}")


def _write_draft(weights: Path, output: Path | None) -> None:
    if weights.is_dir() or is_manifest(weights):
        raise LoadError(f"{weights}: a draft is made from a weights file; name that file")
    if output is None:
        output = find_file(weights.parent, MANIFEST_NAME) or weights.parent / MANIFEST_NAME
    elif output.is_dir():
        output /= MANIFEST_NAME
    if not is_manifest(output):
        raise LoadError(f"{output}: a manifest's name must end in .toml")
    draft, unused = _show_weights(weights)
    text = draft.text(weights, output)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        problem = (
            "already exists, and is never overwritten" if output.exists() else f"cannot be written ({error.strerror})"
        )
        raise LoadError(f"{output}: {problem}; choose another place with -o FILE") from None
    _echo(f"\nWrote {output}.{draft.caution()}\n\n{indent(text, '    ')}")
    if draft.gaps:
        _echo(f'It will not load until you fill or delete each "{GAP}".')
    if unused:
        _echo("It will not load until each unused tensor is in a layer, or listed under `ignore`.")
    check = "Check each guess and delete it, or add an example; then serve" if draft.unconfirmed else "Serve"
    _echo(f"{check} it with: {shlex.join(['rnnserve', 'serve', str(output)])}")


def _show_weights(path: Path) -> _Shown:
    """The file by itself, whatever manifest names it."""
    opened = open_located(path)
    with error_context(path):
        if not isinstance(opened.source, OnnxSource) and opened.source.describe() is None:
            _echo(f"{path}: {opened.source.tool}")
            return _show_modules(opened.source)
    _show_model(opened)
    return _Shown(Draft((), (), ()), [])


def _show_model(opened: Opened) -> None:
    model, _, _, notices, assembled, why = with_precision(examine(opened, "cpu", 1), opened, Asked(), 1)
    weights = opened.manifest.weights
    origin = f", weights from {weights} ({opened.source.tool})" if weights else ""
    _echo(f"{opened.path}: {f'model {model.name!r}{origin}' if is_manifest(opened.path) else opened.source.tool}")
    if not isinstance(model.graph, Graph):
        _echo(f"It runs on onnxruntime because {why}.")
        state = f"State sizes {sizes}" if (sizes := model.signature.extra_sizes) else "No state"
        _echo(f"\n{state}; fingerprint {model.fingerprint}")
    else:
        pieces = assembled.pieces if assembled else ()
        entries = [(piece.spec.prefix or "", piece.built.layers) for piece in pieces if piece.spec]
        _show_graph(model.graph, {layer: prefix for prefix, layers in entries for layer in layers})
    _show_signature(model.signature)
    if opened.example is not None:
        _echo(f"The example {opened.example.path} matches.")
    if model.precision_error is not None:
        _echo(f"In int16, its outputs change by up to {model.precision_error:g} of their range.")
    _show_list("Assumptions", model.assumptions)
    _show_notices(notices)


def _show_modules(source: Source) -> _Shown:
    modules = source.modules()
    if modules:
        _show_table(("module", "type", "input", "output", "parameters"), list(map(_module_row, modules)))
        _echo(f"\n{sum(module.parameters for module in modules):,} parameters")
    draft = draft_for(modules)
    pieces = build_pieces(draft.layers, source)
    settings = [assumption.sentence for piece in pieces for assumption in piece.built.assumptions]
    _show_list("Assumptions", [*settings, *draft.unconfirmed])
    _show_list("Unused tensors", unused := source.finish())
    _show_notices([notice for piece in pieces for notice in piece.built.notices])
    return _Shown(draft, unused)


def _show_graph(graph: Graph, prefixes: Mapping[Layer, str]) -> None:
    numbers: dict[Value | None, str] = {each: each.name for each in graph.inputs}
    numbers |= {node: str(number) for number, node in enumerate(graph.nodes, 1)}
    reads = [", ".join(numbers[each] for each in node.edges if each) for node in graph.nodes]
    columns: dict[str, Sequence[str | int]] = {}
    if reads != list(numbers.values())[:-1]:  # not a chain
        columns |= {"#": [numbers[node] for node in graph.nodes], "reads": reads}
    if any(origins := [prefixes.get(layer, "") for layer in graph.layers]):
        columns["from"] = origins
    columns |= {
        "type": list(map(_layer_type, graph.layers)),
        "input": [node.inputs[0].width for node in graph.nodes],
        "output": [node.width for node in graph.nodes],
        "parameters": list(map(parameter_count, graph.layers)),
    }
    _show_table(list(columns), list(zip(*columns.values(), strict=True)))
    _echo(f"\n{parameter_count(graph.layers):,} parameters; fingerprint {graph.signature.fingerprint}")


def _show_signature(signature: Signature) -> None:
    named = len(signature.inputs) + len(signature.outputs) > 2
    ends = [
        _port_text(role, port, named)
        for role, ports in (("Input", signature.inputs), ("Output", signature.outputs))
        for port in ports
    ]
    _echo(("\n" if named else " ").join(ends))
    for bound, limit in (("least", signature.shortest), ("most", signature.longest)):
        if limit:
            advice = limit.advice if bound == "most" else ""
            _echo(f"A sequence has at {bound} {limit.steps} steps, for {limit.layer}{advice}.")
    _echo("A sequence can be sent in chunks." if signature.streamable else "A sequence must be sent whole.")


def _port_text(role: str, port: Port, named: bool) -> str:
    holds = f"a token below {port.vocabulary_size}" if port.vocabulary_size else f"width {port.size}"
    steps = f"of {port.time} steps" if port.time not in (None, Timeline()) else port.per
    return f"{role}{f' {port.name!r}' * named}: {holds} for each {steps}."


def _layer_type(layer: Layer) -> str:
    if not isinstance(layer, Recurrent) or not any(direction.reverse for direction in layer.directions):
        return layer.kind
    return f"{layer.kind} ({'bidirectional' if len(layer.directions) > 1 else 'reversed'})"


def _module_row(module: Module) -> tuple[str | int, ...]:
    return (
        module.prefix or "(root)",
        module.type,
        module.input_size or "-",
        module.output_size or "-",
        module.parameters,
    )


def _show_table(header: Sequence[str], rows: Sequence[Sequence[str | int]]) -> None:
    """The last three columns are numbers. Nothing is wrapped or cut, so that a prefix can be copied."""
    lines = [header, *([f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = "<" * (len(header) - 3) + ">>>"
    _echo()
    for line in lines:
        cells = (f"{cell:{align}{width}}" for cell, align, width in zip(line, aligns, widths, strict=True))
        _echo("  " + "  ".join(cells))


def _show_notices(notices: Sequence[str]) -> None:
    if notices:
        _show_list("Notices", notices)


def _show_list(heading: str, items: Sequence[str]) -> None:
    _echo(f"{heading}:" if items else f"{heading}: none")
    for item in dict.fromkeys(items):
        _echo(f"  - {item}")
