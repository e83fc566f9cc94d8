"""The keys of model.toml, which says what a weights file cannot."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from rnnserve.errors import LoadError
from rnnserve.formats.messages import error_context, listed
from rnnserve.formats.source import LayerSpec
from rnnserve.loading.manifest.entries import GAP, is_stored, parse_entry
from rnnserve.loading.manifest.onnx_table import OnnxTable
from rnnserve.loading.manifest.reading import named_file, read_table
from rnnserve.loading.manifest.values import Count, Expect, File, Flag, Name, Names, Prefix, Text, as_word, check_table
from rnnserve.loading.manifest.writing import ENTRY_LISTS
from rnnserve.model.signature import Distribution, LastRun, Precision

MAX_ENTRIES = 1000

_TEXTS = 'a list of texts: ["...", "..."]'


def _without_blanks(texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(None, texts))


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names) - {""}) < len(names):
        raise ValueError
    return names


_Columns = Annotated[tuple[str, ...], Expect(f"{_TEXTS}, which differ and are not empty", after=_distinct)]
_Tolerance = Annotated[float, Expect("a number from 0", strict=True, ge=0, allow_inf_nan=False)]
_Distribution = Annotated[Distribution, Expect('"normal" or "student_t"', as_word)]
_LastRun = Annotated[LastRun, Expect('"darts" or "neuralforecast"', as_word)]
_Precision = Annotated[Precision, Expect('"float32" or "int16"', as_word)]
_Share = Annotated[float, Expect("a number above 0", strict=True, gt=0, allow_inf_nan=False)]
_Runtime = Annotated[Literal["auto", "native", "onnxruntime"], Expect('"auto" or "native" or "onnxruntime"', as_word)]


@dataclass(frozen=True)
class InputSpec:
    name: Name = "input"
    size: Count = 0  # the first layer that has one decides
    per: Annotated[Literal["step", "sequence"], Expect('"step" or "sequence"', as_word)] = "step"


@dataclass(frozen=True)
class Manifest:
    """Each field but the last is a key. The defaults are what a weights file gets when it has no manifest."""

    weights: File | None = None
    name: Text | None = None
    description: Text | None = None
    before: tuple[LayerSpec, ...] = ()
    layers: tuple[LayerSpec, ...] | None = None  # None: the weights file says
    after: tuple[LayerSpec, ...] = ()
    inputs: tuple[InputSpec, ...] = ()
    outputs: Names = ()
    features: _Columns = ()
    targets: _Columns = ()
    labels: Annotated[tuple[str, ...], Expect(_TEXTS)] = ()
    window: Count | None = None  # the steps that it was trained on
    keep_state: Flag = False  # the window cuts only a forecast's history
    horizon: Count | None = None  # the output is that many steps at once
    last_run: _LastRun | None = None  # whose rule ends a forecast that is no whole number of horizons
    distribution: _Distribution | None = None  # whose parameters the output is
    lead: _Columns = ()  # the covariates that are read one step ahead
    nan_when: Text | None = None  # the inputs that the model itself refuses, by giving NaN
    same_units: Flag | None = None  # of the first input and the first output; None: the scale entries say
    float32_inputs: Flag = False  # in training too, the input was rounded before it was scaled
    fixed_steps: Count | None = None
    max_steps: Count | None = None
    example: File | None = None
    public_example: Flag = False  # its first sequence may be shown to any caller
    public_table: File | None = None  # a CSV that any caller may have, to try the model with
    atol: _Tolerance = 1e-5  # small, since a forecaster's outputs can all be under 1e-3
    rtol: _Tolerance = 1e-2  # loose enough for an example made on a GPU with TF32
    unconfirmed: Annotated[tuple[Text, ...], Expect(_TEXTS, after=_without_blanks)] = ()
    ignore: Annotated[tuple[Prefix, ...], Expect(_TEXTS, after=_without_blanks)] = ()  # tensors unused on purpose
    allow_unused: Flag = True  # False: any other unused tensor stops the load
    runtime: _Runtime = "auto"
    precision: _Precision | None = None  # None: as the server or the caller says
    max_precision_error: _Share | None = None
    onnx: OnnxTable = field(default_factory=OnnxTable)
    file_settings: Mapping[str, Any] = field(default_factory=dict)  # for a file that describes itself


_FILE_SETTINGS = {
    "any_length": Flag,
    "reset_after": Flag,
    "architecture": File,
    "keras_version": Text,
    "builtin_activations": Flag,
}
_TYPE_BY_KEY = {"format": Count, **Manifest.__annotations__, **_FILE_SETTINGS}
del _TYPE_BY_KEY["file_settings"]


def read_manifest(path: Path) -> Manifest:
    table = read_table(path)
    version = table.pop("format", 1)
    if isinstance(version, bool) or version != 1:
        raise LoadError(f"`format` is {version!r}, and this release reads format 1; correct it, or upgrade rnnserve")
    nested = {key: table.pop(key) for key in (*ENTRY_LISTS, "inputs", "onnx") if key in table}
    fields = check_table(table, _TYPE_BY_KEY)
    fields |= {key: named_file(path, value) for key, value in fields.items() if isinstance(value, Path)}
    fields |= {key: _entries(path, key, nested[key]) for key in ENTRY_LISTS if key in nested}
    if "inputs" in nested:
        fields["inputs"] = _inputs(nested["inputs"])
    if "onnx" in nested:
        fields["onnx"] = _onnx_table(nested["onnx"])
    file_settings = {key: fields.pop(key) for key in _FILE_SETTINGS if key in fields}
    manifest = Manifest(**fields, file_settings=file_settings)
    if manifest.name == "":
        raise LoadError("`name` is empty; give one, or leave the line out")
    if manifest.layers == ():
        raise LoadError("`layers` is empty; list the layers, or leave it out for a file that describes itself")
    if manifest.weights is None and (
        manifest.layers is None or any(map(is_stored, manifest.before + manifest.layers + manifest.after))
    ):
        raise LoadError('it names no weights file; add a line such as weights = "model.pth"')
    return manifest


def _entries(path: Path, key: str, value: object) -> tuple[LayerSpec, ...]:
    if not isinstance(value, list) or len(value) > MAX_ENTRIES:
        raise LoadError(f'`{key}` must be a list of up to {MAX_ENTRIES} tables: {key} = [{{ type = "tanh" }}]')
    if gaps := [str(at) for at, entry in enumerate(value, 1) if isinstance(entry, dict) and entry.get("type") == GAP]:
        raise LoadError(
            f'the draft is unfinished: it has {{ type = "{GAP}" }} at entry {listed(gaps)}. '
            "Put the model's function in the place of each, or delete it if there is none"
        )
    specs = []
    for index, entry in enumerate(value, 1):
        with error_context(f"`{key}` entry {index}"):
            if isinstance(entry, dict):
                _refuse_top_keys(entry.keys() - {"name", "reset_after"}, "to the top of the file")
            spec = parse_entry(entry)
        files = {name: named_file(path, each) for name, each in spec.settings.items() if isinstance(each, Path)}
        specs.append(replace(spec, settings={**spec.settings, **files}))
    return tuple(specs)


def _inputs(value: object) -> tuple[InputSpec, ...]:
    if not isinstance(value, list) or not 0 < len(value) <= MAX_ENTRIES or set(map(type, value)) != {dict}:
        raise LoadError('`inputs` must be a list of tables: inputs = [{ name = "obs", size = 8 }]')
    specs = []
    for index, table in enumerate(value, 1):
        with error_context(f"`inputs` entry {index}"):
            specs.append(InputSpec(**check_table(table, InputSpec.__annotations__)))
    if specs[0].per != "step":
        raise LoadError('the first of `inputs` is a request\'s `sequences`, so it must be per = "step"; reorder them')
    return tuple(specs)


def _onnx_table(table: object) -> OnnxTable:
    if not isinstance(table, dict):
        raise LoadError("`onnx` must be a table: a line [onnx], and then its keys")
    _refuse_top_keys(table, "above [onnx]")
    return OnnxTable(**check_table(table, OnnxTable.__annotations__, "key of [onnx]"))


def _refuse_top_keys(keys: Collection[str], where: str) -> None:
    """In TOML, a line that is added below a table's header joins that table."""
    if strays := [key for key in _TYPE_BY_KEY if key in keys]:
        raise LoadError(f"`{strays[0]}` is a key of the whole manifest; move it {where}")
