"""What changes a model's fingerprint, and what does not."""

import json
import pickle
import re
import shutil
import struct
from dataclasses import replace
from hashlib import sha256

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from rnnserve.formats.rlx.container import RnnParams
from rnnserve.loading.fingerprint import fingerprint as fingerprint_of
from rnnserve.loading.loader import assemble, open_model
from rnnserve.loading.manifest.assemble import BuiltEntry
from rnnserve.loading.v1_fingerprint import v1_fingerprint
from rnnserve.model.binding import Binding
from rnnserve.model.digest import digest
from tests.backends.onnxruntime import graphs as onnxruntime
from tests.formats.burn import cases as burn
from tests.formats.keras import saved as keras
from tests.formats.onnx.graphs import Graph
from tests.formats.rlx import cases as rlx
from tests.support.chains import linear, recurrent
from tests.support.manifests import save_manifest, save_weights
from tests.support.questions import with_defaults
from tests.support.records import read_model


def fingerprint(path):
    return read_model(path).graph.signature.fingerprint


@pytest.fixture
def modules(rng):
    square = {name: linear(rng, 4, 4) for name in ("fc", "fc2")}
    vectors = {name: rng.normal(size=4) for name in ("mean", "std")}
    return {"a": recurrent(rng, "gru", 4, 4), "b": recurrent(rng, "gru", 4, 4), **square, **vectors}


@pytest.fixture
def of(tmp_path, modules):
    save_weights(tmp_path / "net.safetensors", **modules)
    return lambda *entries, top="": fingerprint(save_manifest(tmp_path, *entries, top=top))


def entry(kind, **keys):
    return "{ " + ", ".join(f"{key} = {json.dumps(value)}" for key, value in {"type": kind, **keys}.items()) + " }"


def test_the_encoding_spelled_out():
    def hashed(tag, *parts):
        return sha256(tag + b":" + b"".join(parts)).digest()

    pair = hashed(b"list", hashed(b"text", b"eps"), hashed(b"number", b"0.5"))
    tensor = hashed(b"tensor[1, 2]", struct.pack("<2f", 1, 2))
    expected = hashed(b"list", hashed(b"dict", pair), tensor, hashed(b"number", b"None"))
    assert digest({"eps": 0.5}, np.array([[1.0, 2.0]]), None) == expected


def test_manifests_that_compute_different_things_differ(of):
    a, b = (entry("gru", name=name, input="input", **{"from": name}) for name in "ab")
    found = [
        of("gru:a"),
        of("gru:b"),
        of("gru:a", "gru:b"),
        of("gru:b", "gru:a"),
        of("gru:a", "linear:fc"),
        of("gru:a", "linear:fc2"),
        of("linear:fc", "gru:a"),
        of("gru:a", "relu"),
        of("gru:a", "elu"),
        of("gru:a", entry("elu", alpha=0.5)),
        of(entry("gru", reset_after=False, **{"from": "a"})),
        of(entry("gru", initial_hidden="mean", **{"from": "a"})),
        of(entry("scale", add="mean"), "gru:a"),
        of(entry("scale", add="std"), "gru:a"),
        of(entry("scale", multiply="std"), "gru:a"),
        of(entry("scale", multiply=2), "gru:a"),
        of("gru:a", top='before = [{ type = "tanh" }]'),
        of("gru:a", top='after = [{ type = "tanh" }]'),
        of(a, b, top='outputs = ["a", "b"]'),
        of(a, b, top='outputs = ["b", "a"]'),
        of(b, a, top='outputs = ["a", "b"]'),  # the state's vectors change places
        of(a, b, entry("subtract", **{"with": "a"})),
        of(a, b, entry("subtract", input="a", **{"with": "b"})),
    ]
    assert len(set(found)) == len(found) and all(re.fullmatch("v2-[0-9a-f]{32}", each) for each in found)


def test_stated_defaults_names_and_limits_do_not_count(of):
    stated = entry("gru", reset_after=True, reverse=False, bias=True, batch_first=True, name="h", **{"from": "a"})
    top = 'name = "other"\nfeatures = ["w", "x", "y", "z"]\nwindow = 5\nhorizon = 2\nmax_steps = 9\noutputs = ["out"]'
    expected = of("gru:a", "leaky_relu")
    assert of(stated, entry("leaky_relu", alpha=0.01, input="h", name="out"), top=top) == expected


def test_only_the_tensors_that_entries_take_count(of, modules, tmp_path):
    expected, scaled = of("gru:a"), of(entry("scale", add="mean"), "gru:a")
    save_weights(tmp_path / "net.safetensors", renamed=modules["a"])
    assert of("gru") == of("gru:renamed") == expected
    save_weights(tmp_path / "net.safetensors", a=modules["a"], mean=modules["std"])
    assert of(entry("scale", add="mean"), "gru:a") != scaled


def test_a_tensor_counts_to_its_last_bit_and_in_its_role(rng, tmp_path):
    def of(first, second):
        save_file({"weight_ih_l0": first, "weight_hh_l0": second}, tmp_path / "net.safetensors")
        return fingerprint(tmp_path / "net.safetensors")

    first, second = rng.normal(size=(2, 12, 4)).astype(np.float16).astype(np.float32)
    assert of(first, second) == of(first.astype(np.float16), second.astype(np.float64))
    assert len({of(first, second), of(second, first), of(np.nextafter(first, np.float32(9)), second)}) == 3


def test_the_layers_that_a_reader_makes_do_not_count(of, rng, tmp_path):
    expected = of("gru:a", "linear:fc")
    record = assemble(open_model(tmp_path))
    first, last = record.pieces
    respelled = BuiltEntry(last.spec, replace(last.built, layers=(linear(rng, 4, 9), linear(rng, 9, 4))))
    assert fingerprint_of([first, respelled], record.opened.manifest, record.graph.signature) == expected


@pytest.mark.parametrize("name", ["0.21/gru.mpk", "0.21/gru.bin", "0.21/lstm.bpk", "0.16/ltc_mixed.mpk"])
def test_pasting_burns_defaults_keeps_it(name, tmp_path):
    path = shutil.copy(burn.FIXTURES / name, tmp_path)
    if name.endswith(".bin"):
        save_manifest(tmp_path, "gru", weights=path)
    assert read_model(tmp_path).settings
    expected = fingerprint(tmp_path)
    assert fingerprint(with_defaults(tmp_path)) == expected and not read_model(tmp_path).settings


def test_burns_two_gelus_differ_though_the_file_names_one(tmp_path):
    def of(**settings):
        weights = burn.FIXTURES / "0.21/rnn_gelu_tanh.mpk"
        return fingerprint(save_manifest(tmp_path, entry("rnn", **settings), weights=weights.as_posix()))

    assert of() == of(activation="gelu") != of(activation="gelu_tanh")


def test_a_keras_model_is_its_config_and_its_tensors(tmp_path):
    def of(data):
        return fingerprint(keras.write(tmp_path, data))

    def saved_again(config):
        config["compile_config"] = {"loss": "mae"}
        config["config"] = json.loads(re.sub(r'(shared_object_id": )', r"\g<1>1", json.dumps(config["config"])))

    def with_relu(config):
        gru = next(each for each in config["config"]["layers"] if each["class_name"] == "GRU")
        gru["config"]["activation"] = "relu"

    def retrained(file):
        file["layers/gru/cell/vars/0"][0, 0] += 1

    name = "3.16.0/gru.keras"
    original = of(keras.FILES[name])
    assert of(keras.with_config(name, saved_again)) == original
    assert len({original, of(keras.with_config(name, with_relu)), of(keras.with_hdf5(name, retrained))}) == 3


def test_an_rlx_model_is_its_weights_and_not_the_rest_of_its_arena(tmp_path):
    container = json.loads(rlx.CASES["tanh_16"].read_text())

    def changed(offset):
        arena = list(container["arena"])
        arena[container["params"][0][RnnParams._fields.index(offset)]] += 1
        (tmp_path / "net.json").write_text(json.dumps(container | {"arena": arena}))
        return fingerprint(tmp_path / "net.json")

    original = fingerprint(rlx.CASES["tanh_16"])
    assert changed("x_off") == changed("out_off") == original
    assert len({original, changed("wih_off"), changed("whh_off"), changed("bias_off")}) == 4


def two_heads(alpha=0.1):
    g = Graph()
    y = g.Squeeze(g.recurrent("GRU", g.input("x", ["t", "n", 3]), 3, 8)[0], [1])
    return onnxruntime.finish(g, p=g.LeakyRelu(y, alpha=alpha), q=g.Tanh(y))


@pytest.mark.parametrize("runtime", ["native", "onnxruntime"])
def test_an_onnx_model_is_its_graph_its_data_and_the_outputs_chosen(runtime, tmp_path):
    def of(model, *lines):
        return onnxruntime.load(tmp_path, model, f'runtime = "{runtime}"', *lines).fingerprint

    original, annotated = of(two_heads()), two_heads()
    annotated.doc_string = annotated.producer_version = annotated.graph.name = annotated.graph.node[0].name = "again"
    onnx.helper.set_metadata_props(annotated.graph.node[0], {"stack_trace": "train.py"})
    assert of(annotated) == of(two_heads(), 'outputs = ["p", "q"]') == original

    split = two_heads()
    onnx.save(split, tmp_path / "model.onnx", save_as_external_data=True, location="net.data", size_threshold=64)
    assert of(split) == original
    data = tmp_path / "net.data"
    data.write_bytes(bytes(4) + data.read_bytes()[4:])
    others = [of(two_heads(), f"outputs = {names}") for names in (["p"], ["q"], ["q", "p"])]
    assert len({original, of(split), of(two_heads(0.2)), *others}) == 6


def test_entries_around_an_onnx_file_count(tmp_path):
    lines = ["", 'before = [{ type = "tanh" }]', 'after = [{ type = "tanh" }]']
    lines += ['after = [{ type = "tanh", input = "q" }]', 'after = [{ type = "add", with = "q" }]']
    assert len({fingerprint(onnxruntime.install(tmp_path, two_heads(), line)) for line in lines}) == len(lines)


def test_a_model_that_is_pickled_for_a_worker_keeps_both_fingerprints(tmp_path):
    for model in (onnxruntime.load(tmp_path, onnxruntime.lstm()), onnxruntime.load(tmp_path, two_heads(), "")):
        _, copy = pickle.loads(pickle.dumps((model.graph, model.signature)))
        assert copy.fingerprint == model.fingerprint and copy.accepts(model.signature.v1_fingerprint())


def test_a_file_that_moves_from_onnxruntime_to_our_kernels_keeps_both_fingerprints(tmp_path):
    """Its reader gives the binding that onnxruntime's roles had, and layers whose state has the same layout."""
    served = onnxruntime.load(tmp_path, two_heads())
    record = assemble(open_model(tmp_path))
    pieces = [BuiltEntry(None, replace(record.pieces[0].built, binding=Binding((("x", 0, (1, 1, 3)),), ())))]
    same_layout = replace(record.graph.signature, hidden_sizes=[])
    assert fingerprint_of(pieces, record.opened.manifest, same_layout) == served.fingerprint
    assert v1_fingerprint(pieces, record.opened.source, record.graph)() == served.signature.v1_fingerprint()
