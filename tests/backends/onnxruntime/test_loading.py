"""Which runtime serves a file, and what a file may not make onnxruntime do."""

import gc
import json
import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime.quantization import quantize_dynamic

import rnnserve
from rnnserve import InputError, LoadError, UnavailableError
from rnnserve.formats.onnx import converter
from tests.backends.onnxruntime.graphs import (
    ONNXRUNTIME,
    SIZE,
    WIDTH,
    alone,
    assert_each,
    endless,
    finish,
    greedy,
    install,
    load,
    lstm,
    random_sequences,
)
from tests.formats.onnx.graphs import Graph, run_onnxruntime, save
from tests.support.chains import assert_close
from tests.support.server import run_cli, wait_for

LIMITS = ("[onnx]", "max_seconds = 1")


def plain():
    g = Graph()
    return finish(g, y=g.recurrent("GRU", g.input("x", ["t", "n", WIDTH]), WIDTH, SIZE, linear_before_reset=1)[0])


def worker_of(served):
    return served.backend._worker.process


def test_the_runtime_that_is_chosen(tmp_path, caplog):
    caplog.set_level("INFO")
    assert load(tmp_path, plain(), "").info()["kernels"] != "onnxruntime"
    assert load(tmp_path, plain(), *LIMITS).info()["kernels"] != "onnxruntime"
    assert load(tmp_path, plain(), ONNXRUNTIME).info()["kernels"] == "onnxruntime"
    assert rnnserve.load(save(tmp_path, lstm(), "bare.onnx"), "cpu").info()["kernels"] == "onnxruntime"
    assert any("bare runs on onnxruntime because node 1 (Sin)" in message for message in caplog.messages)


def test_a_wrong_conversion_is_caught_at_load(tmp_path, rng, monkeypatch, caplog):
    def misread(graph, steps, convert=converter.convert):
        return convert(replace(graph, nodes=[replace(node, attributes={}) for node in graph.nodes]), steps)

    monkeypatch.setattr(converter, "convert", misread)
    (sequence,) = random_sequences(rng, 5)
    served = load(tmp_path, plain(), "")
    assert any("does not give onnxruntime's numbers" in message for message in caplog.messages)
    assert_close(served.run([sequence]).outputs[0], run_onnxruntime(plain(), x=sequence[:, None])[0][:, 0, 0], 2e-5)
    with pytest.raises(LoadError, match="output 'y' differs by"):
        load(tmp_path, plain(), 'runtime = "native"')


def test_without_onnxruntime(tmp_path):
    script = "import sys; sys.modules['onnxruntime'] = None; import rnnserve; [rnnserve.load(p) for p in sys.argv[1:]]"
    paths = save(tmp_path, plain(), "plain.onnx"), save(tmp_path, lstm(), "odd.onnx")
    error = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True).stderr
    assert "odd.onnx" in error and "rnnserve[onnxruntime]" in error and "node 1 (Sin)" in error


def test_a_dynamically_quantised_lstm(tmp_path, rng):
    quantize_dynamic(save(tmp_path, lstm(), "float.onnx"), tmp_path / "small.onnx")
    model, sequences = onnx.load(tmp_path / "small.onnx"), random_sequences(rng, 12, 12, 12, 5)
    assert "DynamicQuantizeLSTM" in [node.op_type for node in model.graph.node]
    served = rnnserve.load(tmp_path / "small.onnx", "cpu", 1)
    assert_each(served.run(sequences).outputs, [alone(model, each) for each in sequences])
    assert not served.info()["streamable"]  # a call's own values set its scale


def test_an_example_confirms_or_refuses(tmp_path, rng):
    (sequence,) = random_sequences(rng, 5)
    body = {"sequences": [sequence.tolist()], "outputs": [alone(lstm(), sequence).tolist()]}
    (tmp_path / "e.json").write_text(json.dumps(body))
    assert load(tmp_path, lstm(), 'example = "e.json"').assumptions == []
    with pytest.raises(LoadError, match="does not match it"):
        load(tmp_path, lstm(after=lambda g, y: g.Neg(y)), 'example = "e.json"')


def test_external_data_is_read_by_us_and_is_part_of_the_fingerprint(tmp_path, rng):
    path, (sequence,) = tmp_path / "m" / "net.onnx", random_sequences(rng, 4)
    path.parent.mkdir()
    onnx.save(lstm(), path, save_as_external_data=True, location="net.data", size_threshold=64)
    served, data = rnnserve.load(path, "cpu", 1), path.with_name("net.data")
    data.write_bytes(bytes(4) + data.read_bytes()[4:])
    assert rnnserve.load(path, "cpu", 1).fingerprint != served.fingerprint
    data.rename(tmp_path / "net.data")
    served.backend._worker.stop()  # it starts again from the bytes that it had
    assert_close(served.run([sequence]).outputs[0], alone(lstm(), sequence), 2e-5)


@pytest.mark.parametrize("place", ["initializer", "subgraph"])
def test_data_outside_the_folder_is_refused(tmp_path, place):
    (tmp_path / "other.bin").write_bytes(bytes(4))
    model = lstm(before=lambda g, x: endless(g, x, 9))
    tensor = onnx.TensorProto(name="outside", data_type=1, dims=[1], data_location=1)
    tensor.external_data.add(key="location", value="../other.bin")
    loop = next(node for node in model.graph.node if node.op_type == "Loop")
    (model.graph if place == "initializer" else loop.attribute[0].g).initializer.append(tensor)
    with pytest.raises(LoadError, match="outside its own folder"):
        load(tmp_path / "m", model)


@pytest.mark.parametrize(("domain", "operator"), [("ai.onnx.contrib", "PyOp"), ("com.microsoft", "EPContext")])
def test_custom_operators_are_refused(tmp_path, domain, operator):
    model = lstm(before=lambda g, x: g.node(operator, x, domain=domain))
    model.opset_import.append(helper.make_opsetid(domain, 1))
    with pytest.raises(LoadError, match=f"custom operator '{domain}.{operator}'"):
        load(tmp_path, model)


@pytest.mark.parametrize(("trap", "limit"), [(endless, "max_seconds"), (greedy, "max_memory_bytes")])
def test_limits_at_load(tmp_path, trap, limit):
    with pytest.raises(LoadError, match=limit):
        load(tmp_path, lstm(before=lambda g, x: trap(g, x, -9)), *LIMITS)
    assert load(tmp_path, lstm()).info()["streamable"]


@pytest.mark.parametrize(
    ("trap", "error", "code"), [(endless, UnavailableError, "deadline_exceeded"), (greedy, InputError, "too_large")]
)
def test_limits_while_running(tmp_path, rng, trap, error, code):
    served = load(tmp_path, lstm(before=lambda g, x: g.Add(x, g.Mul(trap(g, "x", 100), 0.0))), *LIMITS)
    with pytest.raises(error) as caught:
        served.run([[[1000.0] * WIDTH]])
    assert caught.value.code == code
    (sequence,) = random_sequences(rng, 4)
    assert_close(served.run([sequence]).outputs[0], alone(lstm(), sequence), 2e-5)


@pytest.mark.parametrize("hider", ["GRU", "ReduceMax"])
def test_a_nan_that_a_node_would_hide_is_an_error(tmp_path, hider):
    g = Graph()
    x = g.Log(g.Add(g.input("x", ["t", "n", WIDTH]), 50.0))
    y = g.recurrent("GRU", x if hider == "GRU" else "x", WIDTH, SIZE, linear_before_reset=1)[0]
    y = g.Squeeze(y, [1])
    served = load(tmp_path, finish(g, y=y if hider == "GRU" else g.Add(y, g.ReduceMax(x, [2]))))
    assert np.isfinite(served.run([[[1, 2, 3]]]).outputs[0]).all()
    with pytest.raises(InputError, match="inside the graph") as caught:
        served.run([[[1, -60, 3]]])
    assert caught.value.code == "non_finite_output"


def test_a_killed_worker_is_worth_a_retry(tmp_path, rng):
    served = load(tmp_path, lstm(before=lambda g, x: g.Add(x, g.Mul(endless(g, "x", 100), 0.0))))
    (sequence,) = random_sequences(rng, 4)
    served.run([sequence])
    threading.Timer(0.5, worker_of(served).kill).start()
    with pytest.raises(UnavailableError, match="killed") as caught:
        served.run([[[1000.0] * WIDTH]])
    assert caught.value.code == "unavailable"
    assert_close(served.run([sequence]).outputs[0], alone(lstm(), sequence), 2e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_worker_has_its_threads_no_telemetry_and_ends_with_its_model(tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    models = [rnnserve.load(install(tmp_path, lstm()), "cpu", threads) for threads in (1, 3)]
    folders = [Path(f"/proc/{worker_of(each).pid}") for each in models]
    one, three = (len(os.listdir(folder / "task")) for folder in folders)  # noqa: PTH208
    assert three == one + 2
    assert b"ORT_DISABLE_TELEMETRY=1" in (folders[0] / "environ").read_bytes().split(b"\0")
    models.clear()
    gc.collect()
    wait_for(lambda: not any(folder.exists() for folder in folders))


def test_a_fork_gets_a_worker_of_its_own(tmp_path):
    script = """import os, sys, rnnserve
model = rnnserve.load(sys.argv[1], "cpu", 1)
child = os.fork()
steps = [[[1.0 + bool(child), 2, 3]]]
answers = {model.run(steps).outputs[0].tobytes() for _ in range(200)}
if child:
    assert os.wait()[1] == 0
    answers.add(model.run(steps).outputs[0].tobytes())
assert len(answers) == 1"""
    assert subprocess.run([sys.executable, "-c", script, install(tmp_path, lstm())], timeout=100).returncode == 0


def test_inspect_and_run(tmp_path, rng):
    path, (sequence,) = save(tmp_path, lstm()), random_sequences(rng, 4)
    shown = run_cli("inspect", path, "--write").stdout
    assert "runs on onnxruntime because node 1 (Sin)" in shown and "State sizes [5, 5]" in shown
    np.save(tmp_path / "x.npy", sequence)
    reply = json.loads(run_cli("run", tmp_path, tmp_path / "x.npy", "--device", "cpu").stdout)
    assert_close(reply["outputs"][0], alone(lstm(), sequence), 2e-5)


def stateless():
    g = Graph()
    return finish(g, y=g.Sin(g.input("x", ["n", "t", WIDTH])))


def test_inspect_a_model_with_no_state(tmp_path):
    assert "No state; fingerprint" in run_cli("inspect", install(tmp_path, stateless(), ONNXRUNTIME)).stdout


def test_a_graph_that_cannot_be_native_gets_its_advice_once(tmp_path):
    with pytest.raises(LoadError, match=r'Sin.*leave out runtime = "native"') as caught:
        load(tmp_path, lstm(), 'runtime = "native"')
    assert str(caught.value).count("on onnxruntime") == 1


@pytest.mark.parametrize("seed", range(40))
def test_a_damaged_file_is_served_or_refused_clearly(tmp_path, seed):
    rng, content = np.random.default_rng(seed), bytearray(lstm().SerializeToString())
    for at in rng.integers(0, 500, 2):  # among its nodes, and its inputs and outputs
        content[at if seed % 2 else -1 - at // 2] = rng.integers(0, 16)
    try:
        served = load(tmp_path, bytes(content), *LIMITS)
    except LoadError as error:
        assert error.__cause__ is None and "could not be used" not in str(error)
    else:
        info = served.info()
        assert np.isfinite(served.run(np.ones((2, info["min_steps"], info["input_size"]))).outputs).all()


def test_an_input_of_integers_is_checked_with_integers(tmp_path):
    g = Graph()
    x = g.Mul(g.input("x", ["t", "n", WIDTH]), g.Cast(g.input("mask", ["t", "n", 1], onnx.TensorProto.INT64), to=1))
    model = finish(g, y=g.recurrent("GRU", x, WIDTH, SIZE)[0])
    assert load(tmp_path, model, "").info()["kernels"] != "onnxruntime"
