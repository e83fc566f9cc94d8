"""Asking for int16: who decides, the check at load, and states that move between precisions."""

import json
import logging
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from fastapi.testclient import TestClient

import rnnserve
from rnnserve.model import layers
from rnnserve.serving.repository import DEMOS
from tests.backends.onnxruntime import graphs as on_onnxruntime
from tests.formats.onnx.graphs import Graph
from tests.support.chains import CELLS, assert_close, linear, recurrent
from tests.support.manifests import pool, save_example, save_manifest, save_weights
from tests.support.server import run_cli, serve
from tests.support.zoo import save_gru

X = np.random.default_rng(0).normal(size=(2, 20, 3)).round(3)


@pytest.fixture
def reference(tmp_path):
    return save_gru(tmp_path / "gru", hidden=64)


def load(folder, top="", **options):
    return rnnserve.load(save_manifest(folder, "gru:rnn", top=top), "cpu", **options)


def assert_is_int16(outputs, reference):
    """Near the reference, but further than float32's rounding."""
    expected = np.array(reference.run(X).outputs)
    assert_close(outputs, expected, 1e-3)
    assert np.abs(np.array(outputs) - expected).max() > 1e-5


@pytest.mark.parametrize("stated", [None, "float32", "int16"])
@pytest.mark.parametrize("asked", [None, "float32", "int16"])
def test_int16_is_used_if_someone_asks_for_it_and_nobody_asks_for_float32(tmp_path, reference, stated, asked):
    model = load(tmp_path / "gru", f'precision = "{stated}"' if stated else "", precision=asked)
    info, outputs = model.info(), model.run(X).outputs
    if (stated, asked) in [("int16", None), (None, "int16"), ("int16", "int16")]:
        assert info["precision"] == "int16" and 1e-5 < info["precision_error"] < 1e-3
        assert_is_int16(outputs, reference)
    else:
        assert info["precision"] == "float32" and "precision_error" not in info
        assert_close(outputs, reference.run(X).outputs, 2e-6)


def test_a_state_moves_between_precisions(tmp_path, reference):
    models, states = [load(tmp_path / "gru", precision=each) for each in ("int16", "float32")], None
    for number in range(4):
        result = models[number % 2].run(X[:, 5 * number :][:, :5], initial_states=states)
        states = result.final_states
    assert_close(result.outputs, np.array(reference.run(X).outputs)[:, 15:], 1e-3)


def save_chaotic(folder, rng, input_gain=1.0):
    """Each rounding grows, unless the inputs are large enough to saturate the gates."""
    cell = CELLS["gru"](rng, 3, 64)
    cell = replace(cell, hidden_weight=9 * cell.hidden_weight, input_weight=input_gain * cell.input_weight)
    layer = layers.Recurrent(directions=(layers.Direction(cell=cell),))
    save_weights(folder / "net.safetensors", rnn=layer)


def test_a_model_that_it_harms_is_refused_until_the_bound_is_raised(tmp_path, rng):
    save_chaotic(tmp_path, rng)
    with pytest.raises(rnnserve.LoadError, match=r"changes column \d+ of 'output' by .* and 0.01 is allowed.*float32"):
        load(tmp_path, precision="int16")
    assert load(tmp_path, precision="int16", max_precision_error=5).info()["precision_error"] > 0.01
    assert load(tmp_path, "max_precision_error = 5", precision="int16", max_precision_error=0.01).precision == "int16"
    assert load(tmp_path, 'precision = "float32"', precision="int16").precision == "float32"


def test_small_outputs_do_not_hide_the_harm(tmp_path, rng):
    cell, head = CELLS["gru"](rng, 3, 64), linear(rng, 64, 2)
    gru = layers.Recurrent(directions=(layers.Direction(cell=replace(cell, hidden_weight=9 * cell.hidden_weight)),))
    save_weights(tmp_path / "net.safetensors", rnn=gru, fc=replace(head, weight=head.weight / 1e6, bias=0 * head.bias))
    with pytest.raises(rnnserve.LoadError, match="int16 changes"):
        rnnserve.load(save_manifest(tmp_path, "gru:rnn", "linear:fc"), "cpu", precision="int16")


def test_the_check_does_not_hold_all_the_outputs_of_a_wide_head(tmp_path, rng):
    save_weights(tmp_path / "net.safetensors", rnn=recurrent(rng, "gru", 3, 48), fc=linear(rng, 48, 1000))
    manifest = save_manifest(tmp_path, "gru:rnn", "linear:fc")
    tracemalloc.start()
    try:
        assert rnnserve.load(manifest, "cpu", precision="int16").precision == "int16"
        assert tracemalloc.get_traced_memory()[1] < 16 * 256 * 1000 * 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("input_gain", "top"),
    [
        (1000, ""),
        (1, 'before = [{ type = "scale", multiply = [0.14, 1, 0], add = [-145, 0, 0] }]'),
        (1, 'before = [{ type = "scale", add = -1013 }, { type = "scale", multiply = 0.14, add = 50 }]'),
    ],
)
def test_noise_that_would_saturate_the_gates_does_not_hide_the_harm(tmp_path, rng, input_gain, top):
    save_chaotic(tmp_path, rng, input_gain)
    with pytest.raises(rnnserve.LoadError, match=r"int16 changes.*made-up input"):
        load(tmp_path, top, precision="int16")


def test_an_example_gives_the_inputs_their_scale_and_need_not_be_long(tmp_path, rng):
    """Large inputs saturate this model. An example of two steps is too short to show any harm by itself."""

    def with_example(sequences):
        outputs = [each.tolist() for each in load(tmp_path).run(sequences).outputs]
        (tmp_path / "example.json").write_text(json.dumps({"sequences": sequences.tolist(), "outputs": outputs}))
        return load(tmp_path, 'example = "example.json"', precision="int16")

    save_chaotic(tmp_path, rng)
    assert with_example(X * 1000).precision == "int16"
    with pytest.raises(rnnserve.LoadError, match=r"int16 changes.*accept that$"):
        with_example(X[:, :2])


def test_a_pooled_model_with_one_sequence_in_its_example(tmp_path, rng):
    """That example has no range, and is matched in float32 however tight its tolerance."""
    gru, head = recurrent(rng, "gru", 3, 64), linear(rng, 64, 30)
    save_weights(tmp_path / "net.safetensors", rnn=gru, fc=head)
    save_example(tmp_path, [gru, pool("last"), head], lengths=[7])
    manifest = save_manifest(tmp_path, "gru:rnn", "last", "linear:fc", top='example = "example.json"\natol = 1e-6')
    assert 0 < rnnserve.load(manifest, "cpu", precision="int16").info()["precision_error"] < 1e-3


def test_a_model_that_cannot_gain_stays_in_float32_and_says_why(tmp_path, caplog):
    caplog.set_level(logging.WARNING)
    save_gru(tmp_path / "small")
    assert load(tmp_path / "small", precision="int16").info()["precision"] == "float32"
    assert "stays in float32, since each of its products is too small to gain" in caplog.text
    g = Graph()
    graph = g.model(g.Tanh(g.input("x", ["n", "t", 3])))
    model = on_onnxruntime.load(tmp_path, graph, 'runtime = "onnxruntime"', 'precision = "int16"')
    assert model.precision == "float32" and "since it runs on onnxruntime" in caplog.text


@pytest.mark.parametrize(
    ("top", "options", "words"),
    [
        ('precision = "int8"', {}, 'precision.*"float32" or "int16"'),
        ("max_precision_error = 0", {}, "max_precision_error.*a number above 0"),
        ("", {"precision": "float16"}, "precision is 'float16'; expected"),
        ("", {"max_precision_error": float("nan")}, "max_precision_error is nan"),
        ("", {"max_precision_error": "1"}, "max_precision_error is '1'"),
    ],
)
def test_a_bad_setting(tmp_path, reference, top, options, words):
    with pytest.raises(rnnserve.LoadError, match=words):
        load(tmp_path / "gru", top, **options)


def test_the_demos_load_when_int16_is_asked_for():
    precisions = {each.name: rnnserve.load(each, "cpu", precision="int16").precision for each in DEMOS.iterdir()}
    assert precisions["opticks"] == "float32"


def test_inspect_checks_the_precision_that_a_manifest_states(tmp_path, reference):
    error = load(tmp_path / "gru", 'precision = "int16"').info()["precision_error"]
    assert f"In int16, its outputs change by up to {error:g} of" in run_cli("inspect", tmp_path / "gru").stdout


def test_a_reload_changes_the_precision_and_keeps_the_fingerprint(tmp_path, reference):
    with TestClient(rnnserve.create_app(tmp_path, device="cpu", repository_control=True)) as http:
        before = http.get("/v1/models/gru").json()
        save_manifest(tmp_path / "gru", "gru:rnn", top='precision = "int16"')
        assert http.post("/v2/repository/models/gru/load").status_code == 200
        after = http.get("/v1/models/gru").json()
        assert (before["precision"], after["precision"]) == ("float32", "int16")
        assert before["fingerprint"] == after["fingerprint"]
        assert_is_int16(http.post("/v1/models/gru/infer", json={"sequences": X.tolist()}).json()["outputs"], reference)


def test_every_worker_and_the_command_give_the_same_numbers(tmp_path, reference):
    request = tmp_path / "request.json"
    request.write_text(json.dumps({"sequences": X.tolist()}))
    expected = json.loads(run_cli("run", tmp_path / "gru", request, "--precision", "int16").stdout)["outputs"]
    assert_is_int16(expected, reference)
    with serve(tmp_path / "gru", "--precision", "int16", "--workers", 2) as server:
        server.http.headers["connection"] = "close"  # each connection goes to the next worker
        for _ in range(2):
            assert server.http.get("/v1/models/gru").json()["precision_error"] > 0
        for _ in range(2):
            assert server.http.post("/v1/models/gru/infer", content=request.read_bytes()).json()["outputs"] == expected
        assert "int16 with an error of" in server.log()
