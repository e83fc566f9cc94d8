"""Damaged and hostile files, and weights stored beside the model."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import ModelProto, numpy_helper

import rnnserve
from tests.formats.onnx.cases import CASES, EXPORTS
from tests.formats.onnx.graphs import Graph, refusal, save
from tests.support.records import read_model

GOOD = "torch/classifier/script-dynamic"
MEMORY_LIMIT = 100 << 20


@pytest.fixture
def bounded_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < MEMORY_LIMIT


def good():
    return ModelProto.FromString(EXPORTS[GOOD][0])


def weights_of(model):
    name = next(node for node in model.graph.node if node.op_type == "GRU").input[1]
    return next(tensor for tensor in model.graph.initializer if tensor.name == name)


def field(number, content):
    """A protobuf field that has a length."""
    size, head = len(content), [number << 3 | 2]
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + content


def nested(depth):
    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))  # a node, its attribute, and that one's graph
    return b"\x08\x0a" + field(7, graph)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"),
        (b"<!DOCTYPE html><html></html>", "web page"),
        (b"not a model", "not a valid ONNX file"),
        (EXPORTS[GOOD][0][:900], "cut short"),
        (b"\x08\x0a\x3a\xff\xff\xff\xff\x07\x0a\x00", "cut short"),
        (b"\x08\x0a\x3a\x00", "no opset or no outputs"),
        (nested(2000), "nested too deeply"),
        (b"\x08\x0a" + field(7, b"\x0a\x00" * 3_000_000), "over 200000 fields"),
    ],
    ids=["empty", "lfs", "html", "text", "cut", "length", "hollow", "deep", "empty nodes"],
)
def test_what_is_no_model(content, cause, tmp_path):
    assert cause in refusal(save(tmp_path, content))


@pytest.mark.parametrize("name", ["model.bin", "model.pth", "model", "MODEL.ONNX"])
def test_the_content_decides_and_not_the_suffix(name, tmp_path):
    case = CASES[GOOD]()
    case.check(rnnserve.load(case.install(tmp_path, name), "cpu"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (np.full((1, 12, 4), np.nan, np.float32), "holds NaN"),
        (np.full((1, 12, 4), 1e300), "beyond float32"),
        (np.ones((1, 12, 4), np.int8), "INT8, as in a quantised model"),
        (np.ones((1, 12, 4), np.int64), "not floating-point"),
        (np.ones((1, 16, 4), np.float32), "W has shape [1, 16, 4]; expected [1, 12, 4]"),
        (np.ones((12, 4), np.float32), "W has shape [12, 4]"),
    ],
    ids=["nan", "huge", "quantised", "integers", "shape", "rank"],
)
def test_bad_weights(data, cause, tmp_path):
    model = good()
    weights_of(model).CopyFrom(numpy_helper.from_array(data, weights_of(model).name))
    assert cause in refusal(save(tmp_path, model))


@pytest.mark.parametrize(
    ("dims", "cause"),
    [([1, 12, 1 << 30], "but holds 48 values"), ([-1, -12, 4], "impossible shape"), ([0, 1 << 62, 8], "impossible")],
)
def test_a_shape_that_the_data_does_not_fill(dims, cause, tmp_path, bounded_memory):
    model = good()
    weights_of(model).dims[:] = dims
    assert cause in refusal(save(tmp_path, model))


def test_an_old_opset_and_sparse_weights(tmp_path):
    model = good()
    model.graph.sparse_initializer.add()
    assert "sparse" in refusal(save(tmp_path, model))
    model.opset_import[0].version = 6
    assert "opset 7 or later" in refusal(save(tmp_path, model))


def repeated(value, times, function):
    for _ in range(times):
        value = function(value)
    return value


BOMBS = {
    "ConstantOfShape": lambda g: g.ConstantOfShape([1 << 20, 1 << 20]),
    "Expand": lambda g: g.Expand(1.0, [1 << 31]),
    "Tile": lambda g: g.Tile([1.0], [1 << 40]),
    "Range": lambda g: g.Range(0, 1 << 40, 1),
    "broadcast": lambda g: g.Add(g.Expand(1.0, [1 << 17, 1]), g.Expand(1.0, [1 << 17])),
    "Gather": lambda g: g.Gather(g.Expand(1.0, [1, 1 << 17]), g.Expand(0, [1 << 17])),
    "doubling": lambda g: repeated(g.store([1.0]), 60, lambda value: g.Concat(value, value, axis=0)),
    "copies": lambda g: repeated(g.Expand(1.0, [1 << 19]), 4000, g.Neg),
    "wide input": lambda g: g.input("other", [1 << 40]),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_graph_cannot_ask_for_huge_tensors(name, tmp_path, bounded_memory):
    graph = Graph()
    y, _ = graph.recurrent("GRU", graph.input("x", ["time", "batch", 3]), 3, 4)
    assert "the graph asks for more than" in refusal(save(tmp_path, graph.model(graph.Add(y, BOMBS[name](graph)))))


def test_too_many_nodes_and_a_cycle(tmp_path):
    graph = Graph()
    y, _ = graph.recurrent("GRU", graph.input("x", ["time", "batch", 3]), 3, 4)
    assert "over 5000 nodes" in refusal(save(tmp_path, graph.model(repeated(y, 5000, graph.Relu))))
    graph.nodes[1].input[0] = graph.nodes[1].output[0]
    graph.nodes[2].CopyFrom(onnx.helper.make_node("Add", [y, graph.nodes[1].output[0]], ["sum"]))
    assert "which no earlier node gives" in refusal(save(tmp_path, graph.model("sum")))


def with_external_data(folder, **options):
    folder.mkdir(exist_ok=True)
    onnx.save(good(), folder / "model.onnx", save_as_external_data=True, size_threshold=0, **options)
    return folder / "model.onnx"


def edit_external_data(path, **entries):
    model = ModelProto.FromString(path.read_bytes())
    for entry in weights_of(model).external_data:
        entry.value = entries.get(entry.key, entry.value)
    return save(path.parent, model)


def test_external_data_in_one_file(tmp_path):
    path = with_external_data(tmp_path, location="model.onnx.data")
    CASES[GOOD]().check(rnnserve.load(tmp_path, "cpu"))
    assert read_model(path).files == (path, tmp_path / "model.onnx.data")


def test_external_data_in_a_file_for_each_tensor(tmp_path):
    CASES[GOOD]().check(rnnserve.load(with_external_data(tmp_path, all_tensors_to_one_file=False), "cpu"))


@pytest.mark.parametrize("location", ["inner/data", "inner\\data", "./data"])
def test_external_data_within_the_folder(location, tmp_path):
    path = with_external_data(tmp_path, location="data")
    (tmp_path / "inner").mkdir()
    os.link(tmp_path / "data", tmp_path / "inner" / "data")
    CASES[GOOD]().check(rnnserve.load(edit_external_data(path, location=location), "cpu"))


@pytest.mark.parametrize("location", ["../data", "..\\data", "inner/../../data", "{outside}/data"])
def test_external_data_outside_the_folder_is_refused_though_it_exists(location, tmp_path):
    path = with_external_data(tmp_path / "model", location="data")
    (tmp_path / "model" / "inner").mkdir()
    os.link(tmp_path / "model" / "data", tmp_path / "data")
    assert "outside its own folder" in refusal(edit_external_data(path, location=location.format(outside=tmp_path)))


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "gone"}, "'gone', which is missing"),
        ({"location": ""}, "which is missing"),
        ({"location": "pipe"}, "which is missing"),
        ({"location": "x" * 5000}, "cannot be read"),
        ({"offset": "-4"}, "copy both files again"),
        ({"offset": str(1 << 70)}, "copy both files again"),
        ({"length": str(1 << 40)}, "copy both files again"),
        ({"length": "many"}, "cannot be read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_external_data(entries, cause, tmp_path, bounded_memory):
    os.mkfifo(tmp_path / "pipe")
    assert cause in refusal(edit_external_data(with_external_data(tmp_path, location="data"), **entries))


def test_external_data_that_is_cut_short_or_too_large(tmp_path):
    path = with_external_data(tmp_path, location="data")
    os.truncate(tmp_path / "data", 100)
    assert "which has 100" in refusal(path)
    os.truncate(tmp_path / "data", 3 << 30)  # a hole, which takes no room
    assert "over the limit" in refusal(path)
