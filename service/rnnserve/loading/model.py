"""A model that is ready to run: a graph on a backend."""

from collections.abc import Mapping
from typing import Any, Literal

from rnnserve.backends.contract import Backend
from rnnserve.backends.onnxruntime.roles import Roles
from rnnserve.loading.example.sample import Sample
from rnnserve.model.batch import Batch, Carry
from rnnserve.model.generation.arguments import GenerateOptions
from rnnserve.model.generation.fitness import covariates, why_cannot_generate
from rnnserve.model.generation.generation import Generation
from rnnserve.model.graph import Graph
from rnnserve.model.overflow import check_finite
from rnnserve.model.request.prepare import States, Timespans
from rnnserve.model.request.sequences import Sequences, prepare_arrays
from rnnserve.model.result import Result, to_result
from rnnserve.model.signature import Port, Precision, Signature
from rnnserve.model.tensors import Array

OutputSteps = Literal["all", "last", "none"]


class Model:
    """Made by `rnnserve.load`. Safe to run from several threads."""

    def __init__(self, name: str, graph: Graph | Roles, backend: Backend, signature: Signature | None = None) -> None:
        """`signature` is the graph's, with what a manifest adds."""
        self.name = name
        self.assumptions: list[str] = []
        self.graph, self.signature = graph, signature or graph.signature
        self.backend = backend
        self.sample: Sample | None = None  # for the page
        self.description: str | None = None
        self.public_table: bytes | None = None
        self.precision_error: float | None = None  # of int16, as measured at load

    @property
    def fingerprint(self) -> str:
        return self.signature.fingerprint

    @property
    def device(self) -> str:
        return self.backend.device

    @property
    def precision(self) -> Precision:
        return "float32" if self.precision_error is None else "int16"

    def run(
        self,
        sequences: Sequences,
        *,
        initial_states: States | None = None,
        timespans: Timespans | None = None,
        output_steps: OutputSteps = "all",
        extra_inputs: Mapping[str, Any] | None = None,
        generate: GenerateOptions | None = None,
    ) -> Result:
        """`sequences` is a [B, T, I] array or a list of [T, I] arrays; for a token model, [B, T] or a list of [T].

        `initial_states` and `timespans` have one entry for each sequence, which may be None. `extra_inputs` has the
        model's other inputs by name, each with one entry for each sequence. A DataFrame is one sequence.
        `generate`, such as {"steps": 24}, goes on by feeding the model its own output.
        """
        signature = self.signature
        batch, carry = prepare_arrays(
            signature, sequences, initial_states, timespans, output_steps, extra_inputs, generate is not None
        )
        generation = None
        if generate is not None:
            from rnnserve.model.generation.options import read_options

            generation = Generation(signature, read_options(generate), batch, carry, initial_states)
        return to_result(signature, batch, self.run_batch(batch, carry, generation), carry, output_steps, generation)

    def run_batch(self, batch: Batch, carry: Carry, generation: Generation | None) -> Array:
        """For a request that is already checked and laid out."""
        outputs = self.backend.advance(batch, carry)
        check_finite(self.signature, batch, outputs, carry)
        if generation:
            generation.run(self.backend.advance, outputs, carry)
        return outputs

    def info(self) -> dict[str, Any]:
        """What `GET /v1/models/{name}` reports."""
        signature = self.signature
        stated = {
            "description": self.description,
            **{key: list(names) for key, names in signature.names._asdict().items()},
            "covariates": covariates(signature),
            "lead": list(signature.lead),
            "window": signature.window,
            "keep_state": signature.keep_state,
            "horizon": signature.horizon,
            "last_run": signature.last_run,
            "distribution": signature.distribution,
            "nan_when": signature.nan_when,
            "public_table": self.public_table is not None,
        }
        return {
            "name": self.name,
            "input_size": signature.input_size,
            "input_kind": "token" if signature.vocabulary_size else "float",
            "vocabulary_size": signature.vocabulary_size,
            "output_size": signature.outputs[0].size,
            "pooled": signature.outputs[0].time is None,
            "inputs": list(map(_describe, signature.inputs)),
            "outputs": list(map(_describe, signature.outputs)),
            "state_sizes": {
                name: list(sizes) for name, sizes in signature.state_sizes.items() if sizes or name != "extra"
            },
            "accepts_timespans": signature.accepts_timespans,
            "max_position": signature.max_position,
            "min_steps": signature.shortest.steps if signature.shortest else 1,
            "max_steps": signature.longest and signature.longest.steps,
            "streamable": signature.streamable,
            "generates": why_cannot_generate(signature) is None,
            "layers": [
                {"type": node.layer.kind, "input_size": node.inputs[0].width, "output_size": node.width}
                for node in self.graph.nodes
            ],
            "device": self.backend.device,
            "kernels": self.backend.kernels,
            "precision": self.precision,
            **({} if self.precision_error is None else {"precision_error": self.precision_error}),
            "fingerprint": signature.fingerprint,
            "assumptions": list(self.assumptions),
            **{key: value for key, value in stated.items() if value},
        }


def _describe(port: Port) -> dict[str, Any]:
    tokens = {"vocabulary_size": port.vocabulary_size} if port.vocabulary_size else {}
    return {"name": port.name, "size": port.size, "per": port.per, "shape": list(port.shape), **tokens}
