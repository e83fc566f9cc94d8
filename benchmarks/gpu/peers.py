"""The entries of torch and ncps. They take time as the first axis, which is what cuDNN works in."""

import copy
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.gpu.contest import FP32_TOLERANCE, TF32_TOLERANCE, WARM_UPS, Contender
from benchmarks.report import first_line, progress
from rnnserve.model.tensors import Array

DEVICE = "cuda"
_CFC_SETTINGS = ', mode = "default", backbone_activation = "lecun_tanh"'


def make_layer(cell: str, inputs: int, hidden: int, folder: Path, depth: int = 1) -> Any:
    """A seeded layer. Also saves it in `folder`, as a model to load."""
    torch.manual_seed(0)
    if cell == "cfc":
        layer = import_module("ncps.torch").CfC(inputs, hidden, batch_first=False)
    else:
        layer = getattr(torch.nn, cell.upper())(inputs, hidden, depth)
    torch.save({f"layer.{key}": value for key, value in layer.state_dict().items()}, folder / "weights.pt")
    entry = f'type = "{cell}", from = "layer"{_CFC_SETTINGS if cell == "cfc" else ""}'
    (folder / "model.toml").write_text(f'weights = "weights.pt"\nlayers = [{{ {entry} }}]\n')
    return layer.eval().requires_grad_(False).to(DEVICE)


def like_a_layer(module: Any) -> Any:
    """A batch-first module that returns only its outputs, made to be called as `nn.GRU` is."""
    module.register_forward_pre_hook(lambda _, inputs: inputs[0].transpose(0, 1))
    module.register_forward_hook(lambda _, __, outputs: (outputs.transpose(0, 1), None))
    return module.requires_grad_(False).to(DEVICE)


def expected_outputs(layer: Any, x: Array) -> NDArray[Any]:
    return _to_host(copy.deepcopy(layer).double()(_to_device(x).double())[0])


def on_device(layer: Any, x: Array) -> dict[str, Contender]:
    """Called as usual, and captured in a graph. TF32 is cuDNN's default; ncps does not use cuDNN, so it has none."""
    inputs = _to_device(x)

    def eager(tf32: bool) -> Contender:
        _allow_tf32(tf32)
        outputs = _to_host(layer(inputs)[0])

        def run() -> float:
            _allow_tf32(tf32)
            return _seconds(lambda: layer(inputs))

        return Contender(outputs, run, _tolerance(tf32))

    modes = {"fp32": False, "TF32": True} if isinstance(layer, torch.nn.RNNBase) else {"fp32": False}
    found = {name: eager(tf32) for name, tf32 in modes.items()}
    for name, tf32 in modes.items():
        try:
            found[f"{name} graph"] = _captured(layer, inputs, tf32)
        except RuntimeError as error:
            progress(f"torch could not capture a graph: {first_line(error)}")
    return found


def host_to_host(layer: Any, x: Array) -> dict[str, Contender]:
    """With the copies that rnnserve makes: steps and states in, and the last outputs and the states out."""
    count = 1 + isinstance(layer, torch.nn.LSTM)
    states = [np.zeros((layer.num_layers, len(x), layer.hidden_size), np.float32) for _ in range(count)]

    def call(tf32: bool) -> NDArray[Any]:
        _allow_tf32(tf32)
        steps, *initial = (torch.from_numpy(each).to(DEVICE) for each in (x, *states))
        outputs, final = layer(steps.transpose(0, 1), tuple(initial) if count > 1 else initial[0])
        results = [each.cpu().numpy() for each in (outputs[-1], *(final if count > 1 else [final]))]
        return np.asarray(results[0])

    def timed(tf32: bool) -> float:
        start = perf_counter()
        call(tf32)
        return perf_counter() - start

    modes = {"torch fp32": False, "torch TF32": True}
    return {name: Contender(call(tf32), partial(timed, tf32), _tolerance(tf32)) for name, tf32 in modes.items()}


def describe() -> str:
    return f"{torch.cuda.get_device_name()}; torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"


def has_gpu() -> bool:
    return bool(torch.cuda.is_available())


def _captured(layer: Any, inputs: Any, tf32: bool) -> Contender:
    _allow_tf32(tf32)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # torch asks for a warm-up away from the default stream
        for _ in range(WARM_UPS):
            layer(inputs)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = layer(inputs)[0]
    graph.replay()
    # The graph holds only addresses. The eager entries, timed beside it, keep `layer` and `inputs` alive.
    return Contender(_to_host(outputs), lambda: _seconds(graph.replay), _tolerance(tf32))


def _tolerance(tf32: bool) -> float:
    return TF32_TOLERANCE if tf32 else FP32_TOLERANCE


def _allow_tf32(allow: bool) -> None:
    rnn = import_module("torch.backends.cudnn.rnn")
    if hasattr(rnn, "fp32_precision"):  # where this exists, the older switch may not reach recurrent layers
        setattr(rnn, "fp32_precision", "tf32" if allow else "ieee")  # noqa: B010
    else:
        torch.backends.cudnn.allow_tf32 = allow


def _seconds(call: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def _to_device(x: Array) -> Any:
    return torch.from_numpy(x).transpose(0, 1).contiguous().to(DEVICE)


def _to_host(outputs: Any) -> NDArray[Any]:
    array: NDArray[Any] = outputs.transpose(0, 1).cpu().numpy()
    return array
