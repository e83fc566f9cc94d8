"""From a path to a graph, with everything that was assumed on the way."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from textwrap import indent

from rnnserve.errors import LoadError
from rnnserve.formats.detect import open_source
from rnnserve.formats.diagnose.draft import check_servable, draft_for, is_nameless, write_command
from rnnserve.formats.manifest.assemble import BuiltEntry, build_pieces, join, unused_tensors
from rnnserve.formats.manifest.entries import is_stored
from rnnserve.formats.manifest.example import Example, read_example
from rnnserve.formats.manifest.file import Manifest, read_manifest
from rnnserve.formats.messages import error_context, listed
from rnnserve.formats.scan import check_is_file, default_name, is_manifest, locate
from rnnserve.formats.source import Built, LayerSpec, Module, Source
from rnnserve.model.graph import Graph


@dataclass(frozen=True)
class Record:
    name: str
    graph: Graph
    files: tuple[Path, ...]  # every file that was read; the first is the manifest, if there is one
    tool: str | None  # what wrote the weights file
    manifest: Manifest
    pieces: tuple[BuiltEntry, ...]
    unused: tuple[str, ...]  # names of tensors
    example: Example | None

    @property
    def path(self) -> Path:
        return self.files[0]

    @property
    def guesses(self) -> tuple[str, ...]:
        """The assumptions about the graph as a whole, as opposed to one entry's setting."""
        if not self.unused:
            return self.manifest.unconfirmed
        advice = "use them, or list them under `ignore` in a manifest"
        return (*self.manifest.unconfirmed, f"unused tensors are taken not to matter: {listed(self.unused)}; {advice}")

    @property
    def assumptions(self) -> tuple[str, ...]:
        """All of them, before any example is run."""
        settings = (assumption.sentence for piece in self.pieces for assumption in piece.built.assumptions)
        return tuple(dict.fromkeys((*settings, *self.guesses)))

    @property
    def notices(self) -> list[str]:
        return [notice for piece in self.pieces for notice in piece.built.notices]


@dataclass(frozen=True)
class Opened:
    """A model's files, before any graph is made of them."""

    path: Path
    manifest: Manifest
    source: Source

    @property
    def name(self) -> str:
        return self.manifest.name or default_name(self.path)

    @property
    def files(self) -> tuple[Path, ...]:
        """Those that have been read; the first is the manifest, if there is one."""
        named = (self.path, self.manifest.weights, *self.source.companions, self.manifest.example)
        return tuple(dict.fromkeys(filter(None, named)))

    @cached_property
    def example(self) -> Example | None:
        manifest = self.manifest
        if manifest.example is None:
            return None
        with error_context(f"{self.path}: example {manifest.example}"):
            check_is_file(manifest.example)
            return read_example(manifest.example, manifest.atol, manifest.rtol)


def open_model(path: Path) -> Opened:
    """`path` is a model file, a manifest, or a folder with one model. Every failure is a LoadError."""
    with error_context(path):
        path = locate(path)
    return open_located(path)


def open_located(path: Path) -> Opened:
    """`path` is as `locate` or `find_models` gave it."""
    with error_context(path):
        manifest = read_manifest(path) if is_manifest(path) else Manifest(weights=path)
    with weights_context(path, manifest):
        return Opened(path, manifest, open_weights(manifest.weights))


def weights_context(path: Path, manifest: Manifest) -> AbstractContextManager[None]:
    return error_context(path if manifest.weights in (None, path) else f"{path}: weights {manifest.weights}")


def assemble(opened: Opened) -> Record:
    path, manifest, source = opened.path, opened.manifest, opened.source
    with weights_context(path, manifest):
        described = source.describe() if manifest.layers is None or not any(map(is_stored, manifest.layers)) else None
        specs = (*manifest.before, *_middle(manifest, source, described, path), *manifest.after)
        pieces = build_pieces(specs, source, described)
        unused = unused_tensors(source, manifest)
    with error_context(path):
        graph = join(pieces, manifest)
        if unused and not manifest.allow_unused:
            raise LoadError(
                f"no layer uses these tensors: {listed(unused)}. Add the layers that do; or, if the output does not "
                'depend on them, list them or their modules: ignore = ["..."]'
            )
    tool = source.tool if manifest.weights else None
    return Record(opened.name, graph, opened.files, tool, manifest, tuple(pieces), unused, opened.example)


def open_weights(weights: Path | None) -> Source:
    if weights is None:
        return Source()
    check_is_file(weights)
    return open_source(weights)


def _middle(manifest: Manifest, source: Source, described: Built | None, path: Path) -> Sequence[LayerSpec | None]:
    """What goes between `before` and `after`."""
    if manifest.layers is not None:
        if described is not None:
            raise LoadError(f"this {source.tool} describes its own layers; put yours under `before` or `after`")
        return manifest.layers
    if described is not None:
        return [None]
    modules = source.modules()
    check_servable(modules)
    if len(modules) > 1 or is_nameless(modules):
        assert manifest.weights is not None
        raise LoadError(_needs_layers(modules, manifest.weights, path, source.advice))
    return [LayerSpec(modules[0].type, modules[0].prefix)]


def _needs_layers(modules: Sequence[Module], weights: Path, path: Path, advice: str) -> str:
    draft = draft_for(modules)
    problem = f"it holds {len(modules)} modules, and weights do not say their order or the functions between them."
    if is_nameless(modules):
        problem = "it has no names, so a manifest must list its modules, in the order in which they are stored."
    problem += advice + draft.caution()
    text = indent(draft.text(weights, path), "    ")
    if is_manifest(path):
        return f"{problem} Add `layers` to the manifest. A draft:\n\n{text}"
    return f"{problem} A draft manifest:\n\n{text}\nSave it with: {write_command(weights)}"
