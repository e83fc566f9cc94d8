"""The bodies of /v1, for validation and for the OpenAPI page."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from rnnserve.model.generation.options import Generate
from rnnserve.model.request.prepare import MAX_POSITION
from rnnserve.model.signature import Distribution, LastRun, Precision


def list_of(item: dict[str, Any], **bounds: int) -> dict[str, Any]:
    return {"type": "array", "items": item, **bounds}


def null_is(default: object, kind: Any) -> BeforeValidator:
    """Generated clients send null for a field that is not set."""
    return BeforeValidator(lambda value: default if value is None else value, json_schema_input_type=kind | None)


VECTOR = list_of({"type": "number"})
STEPS = {"anyOf": [list_of(VECTOR, minItems=1), list_of({"type": "integer", "minimum": 0}, minItems=1)]}
TIMESPANS = list_of({"type": "number", "minimum": 0})

# The codec reads these itself, and leaves an index into the body's arrays in their place.
Vectors = Annotated[int, WithJsonSchema(list_of(VECTOR))]
Sequences = Annotated[int, WithJsonSchema(list_of(STEPS, minItems=1))]
TimespansOfEach = Annotated[int, WithJsonSchema(list_of({"anyOf": [TIMESPANS, {"type": "null"}]}))]
ExtraInputs = dict[str, Any]  # likewise, for each name that the model has

# Replies share this description, and theirs may be past the most that a request may give.
Position = Annotated[int, Field(ge=0, le=MAX_POSITION), WithJsonSchema({"type": "integer", "minimum": 0})]
_OutputSteps = Literal["all", "last", "none"]
OutputSteps = Annotated[_OutputSteps, null_is("all", _OutputSteps)]
Flag = Annotated[bool, null_is(False, bool)]
TimeoutMs = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, use_attribute_docstrings=True)


class StateBody(Body):
    """Where a sequence stands. What is left out takes the model's own initial value."""

    hidden: Vectors | None = None
    """One vector for each recurrent layer and direction."""
    cell: Vectors | None = None
    """One vector for each of those that has a cell state."""
    position: Position | None = None
    """The steps consumed."""
    fingerprint: str | None = None
    """The weights that made this state. Leave it out to carry a state over to other weights."""
    extra: Vectors | None = None
    """Whatever else the model carries, such as a causal convolution's last steps. Most have none."""


class InferRequest(Body):
    sequences: Sequences
    """Any mix of lengths. A step is a list of `input_size` numbers, or one integer for a token model."""
    initial_states: Annotated[list[StateBody | None], Field(fail_fast=True)] | None = None
    """One for each sequence. A final state can be sent back as it is."""
    timespans: TimespansOfEach | None = None
    """For a CfC, for each sequence: the time elapsed before each step. Null is ones."""
    output_steps: OutputSteps = "all"
    timeout_ms: TimeoutMs | None = None
    extra_inputs: ExtraInputs | None = None
    """The model's other inputs by name, each with one entry for each sequence."""
    return_states: Annotated[bool, null_is(True, bool)] = True
    """False gives null for each final state."""
    generate: Generate | None = None


class ExampleRequest(InferRequest):
    """A manifest's example. The reply that it expects is passed over."""

    model: Any = None
    outputs: Any = None
    extra_outputs: Any = None
    final_states: Any = None
    labels: Any = None


class InferReply(Body):
    model: str
    version: str | None = None
    """That answered, if the model has numbered versions."""
    outputs: list[list[list[float]] | list[float] | None]
    """For each sequence: [T, O]; [O] for "last" or a pooled model; null for "none"."""
    final_states: list[StateBody | None]
    extra_outputs: dict[str, list[list[list[float]] | list[float] | None]] | None = None
    """The model's other outputs by name, if it has any."""
    labels: list[list[str] | str | None] | None = None
    """The name of the largest of each output, if the model has labels."""
    generated: list[list[int] | list[list[float]]] | None = None
    """For each sequence: [N] tokens or [N, targets] values, if they were asked for."""
    quantiles: list[list[list[list[float]]]] | None = None
    """For each sequence: [Q, N, targets], if they were asked for."""


class StateSizes(Body):
    hidden: list[int]
    cell: list[int]
    extra: list[int] | None = None


class PortInfo(Body):
    name: str
    size: int
    per: Literal["step", "sequence"]
    shape: list[int]
    """Of a step in the model's own file. It is sent flat."""
    vocabulary_size: int | None = None


class LayerInfo(Body):
    type: str
    input_size: int
    output_size: int


class ModelInfo(Body):
    name: str
    input_size: int
    input_kind: Literal["float", "token"]
    vocabulary_size: int | None
    output_size: int
    pooled: bool
    """One output for each sequence, not for each step."""
    inputs: list[PortInfo]
    outputs: list[PortInfo]
    state_sizes: StateSizes
    accepts_timespans: bool
    max_position: int | None
    """How many steps a sequence may have in all, if a positional encoding limits it."""
    min_steps: int
    max_steps: int | None
    """The lengths of sequence that it takes."""
    streamable: bool
    """Whether a sequence can be sent in chunks."""
    generates: bool
    """Whether its output can be fed back as its next steps."""
    layers: list[LayerInfo]
    device: str
    kernels: str
    precision: Precision
    """Of its large matrix products."""
    precision_error: float | None = None
    """For int16: the largest change in an output at load, as a share of that output's range."""
    fingerprint: str
    assumptions: list[str]
    """What the model's files do not say, and nothing has confirmed."""
    features: list[str] | None = None
    targets: list[str] | None = None
    labels: list[str] | None = None
    """The names of the first input's columns, and of the first output's columns or classes, if it has them."""
    description: str | None = None
    covariates: list[str] | None = None
    """The features that a forecast needs future values of."""
    lead: list[str] | None = None
    """The covariates that it reads one step ahead."""
    distribution: Distribution | None = None
    """Whose parameters its output is."""
    nan_when: str | None = None
    """The inputs that it refuses, by giving NaN."""
    public_table: bool | None = None
    """Whether it has an example.csv."""
    keep_state: bool | None = None
    """Whether its window cuts only a forecast's history, and does not slide."""
    window: int | None = None
    """The steps that it was trained on, if its manifest says so."""
    horizon: int | None = None
    """The steps that its output gives at once, if its manifest says so."""
    last_run: LastRun | None = None
    """The library whose rule it follows when a forecast ends partway through a later run."""
    version: str | None = None
    versions: list[str] | None = None
    """Both are left out unless the model has numbered versions."""


class ModelList(Body):
    models: list[ModelInfo]


class Health(Body):
    status: str


class ErrorReply(Body):
    error: str
    """What went wrong, where, and what was expected."""
    code: str
    sequence: int | None = None
    step: int | None = None
    position: int | None = None
