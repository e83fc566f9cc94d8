"""Triton's own clients, unmodified and with their defaults."""

import asyncio
import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.http as blocking
import tritonclient.http.aio as aio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.chains import assert_close
from tests.support.server import serve
from tests.support.zoo import save_gru

TOLERANCE = 1e-5


@pytest.fixture(params=["blocking", "asyncio"])
def triton(request, server):
    address = f"127.0.0.1:{server.port}"
    if request.param == "blocking":
        with blocking.InferenceServerClient(address) as client:
            yield client
        return

    async def make():
        return aio.InferenceServerClient(address)

    with asyncio.Runner() as runner:
        client = runner.run(make())
        methods = inspect.getmembers(client, inspect.iscoroutinefunction)
        yield SimpleNamespace(**{name: lambda *a, call=call, **k: runner.run(call(*a, **k)) for name, call in methods})
        runner.run(client.close())


def inputs(binary=True, **arrays):
    tensors = []
    for name, array in arrays.items():
        array = np.asarray(array, np.float32 if np.asarray(array).dtype.kind == "f" else None)
        tensors.append(blocking.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        tensors[-1].set_data_from_numpy(array, binary_data=binary)
    return tensors


def joined(states, field):
    return np.array([np.concatenate(getattr(state, field)) for state in states])


def refused(status, words):
    return pytest.raises(InferenceServerException, match=rf"\[{status}\].*{words}")


def test_health_and_metadata(triton):
    assert triton.is_server_live() and triton.is_server_ready()
    assert triton.is_model_ready("gru") and triton.is_model_ready("gru", "1")
    assert not triton.is_model_ready("absent") and not triton.is_model_ready("gru", "2")
    about = triton.get_server_metadata()
    assert about["name"] == "rnnserve"
    assert about["extensions"] == ["binary_tensor_data", "model_configuration", "sequence", "sequence(string_id)"]

    stack = triton.get_model_metadata("stack")
    assert stack == triton.get_model_metadata("stack", "1") and stack["versions"] == ["1"]
    assert [tuple(tensor.values()) for tensor in stack["inputs"] + stack["outputs"]] == [
        ("input", "FP32", [-1, -1, 3]),
        ("lengths", "INT64", [-1]),
        ("position", "INT64", [-1]),
        ("initial_hidden", "FP32", [-1, 11]),
        ("initial_cell", "FP32", [-1, 4]),
        ("output", "FP32", [-1, -1, 2]),
        ("final_hidden", "FP32", [-1, 11]),
        ("final_cell", "FP32", [-1, 4]),
    ]
    assert triton.get_model_metadata("mean")["outputs"][0]["shape"] == [-1, 7]
    assert "timespans" in [tensor["name"] for tensor in triton.get_model_metadata("co2-cfc")["inputs"]]
    config = triton.get_model_config("tokens")
    assert config == triton.get_model_config("tokens", "1")
    assert config["input"][0] == {"name": "input", "data_type": "TYPE_INT64", "dims": [-1, -1], "optional": False}
    assert all(tensor["optional"] for tensor in config["input"][1:])
    with refused(404, "no model 'absent'"):
        triton.get_model_config("absent")


def test_the_index_works_but_loading_is_off(triton, references):
    index = triton.get_model_repository_index()
    assert {entry["name"]: entry["state"] for entry in index} == dict.fromkeys([*references, "co2-cfc"], "READY")
    for change in (triton.load_model, triton.unload_model):
        with refused(404, "--repository-control"):
            change("gru")
    assert triton.is_model_ready("gru")


@pytest.mark.parametrize("name", ["gru", "stack", "mean", "both-ways", "growing"])
def test_a_plain_call_gives_the_references_numbers(triton, references, rng, name):
    batch = rng.uniform(size=(2, 6, 3)).astype(np.float32)
    expected = references[name].run(batch)
    result = triton.infer(name, inputs(input=batch))
    assert_close(result.as_numpy("output"), expected.outputs, TOLERANCE)
    if name == "growing":
        assert result.as_numpy("final_hidden") is None
    else:
        assert_close(result.as_numpy("final_hidden"), joined(expected.final_states, "hidden"), TOLERANCE)
    assert result.get_response()["parameters"]["fingerprint"] == references[name].fingerprint


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_padding_and_states_in_every_encoding(triton, references, rng, binary, compression):
    lengths, batch = [5, 1, 3], rng.normal(size=(3, 6, 3))
    hidden, cell = rng.normal(size=(3, 11)), rng.normal(size=(3, 4))
    states = [{"hidden": [h[:7], h[7:]], "cell": [c]} for h, c in zip(hidden, cell, strict=True)]
    expected = references["stack"].run([row[:n] for row, n in zip(batch, lengths, strict=True)], initial_states=states)
    batch[1, 1:] = np.nan if binary else 1e30
    result = triton.infer(
        "stack",
        inputs(binary, lengths=np.int32(lengths), input=batch, initial_cell=cell) + inputs(initial_hidden=hidden),
        model_version="1",
        outputs=[
            blocking.InferRequestedOutput("final_cell", binary_data=not binary),
            blocking.InferRequestedOutput("output", binary_data=binary),
        ],
        request_id='r"7é',
        priority=1,
        timeout=30_000_000,
        parameters={"team": "ours"},
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    for row, length, wanted in zip(result.as_numpy("output"), lengths, expected.outputs, strict=True):
        assert_close(row[:length], wanted, TOLERANCE)
        assert row.shape == (6, 2) and not row[length:].any()
    assert_close(result.as_numpy("final_cell"), joined(expected.final_states, "cell"), TOLERANCE)
    assert result.as_numpy("final_hidden") is None and result.get_response()["id"] == 'r"7é'


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("binary", [True, False])
def test_tokens_with_a_position_and_the_last_step(triton, references, dtype, binary):
    expected = references["tokens"].run([[3, 8, 0], [5]], initial_states=[{"position": 4}, None], output_steps="last")
    tensors = inputs(binary, input=dtype([[3, 8, 0], [5, -1, 99]]), lengths=dtype([3, 1]), position=dtype([4, 0]))
    result = triton.infer("tokens", tensors, parameters={"output_steps": "last"})
    assert_close(result.as_numpy("output"), expected.outputs, TOLERANCE)


def test_timespans(triton, cfc, rng):
    batch, timespans = rng.normal(size=(2, 4, 1)), np.array([[1, 2.5, 0, 3], [0.5, 2, -1, np.nan]])
    expected = cfc.run([batch[0], batch[1, :2]], timespans=[timespans[0], timespans[1, :2]])
    output = triton.infer("co2-cfc", inputs(input=batch, timespans=timespans, lengths=[4, 2])).as_numpy("output")
    assert np.array_equal(output[0], expected.outputs[0]) and np.array_equal(output[1, :2], expected.outputs[1])


def test_interleaved_sequences_equal_the_whole(triton, rng):
    ids = [7, 2**64 - 1, "sensor é/1"]
    batch = rng.normal(size=(3, 9, 3))
    whole = triton.infer("stack", inputs(input=batch))
    for start, stop in [(0, 1), (1, 6), (6, 9)]:
        for row, sequence_id in enumerate(ids):
            chunk = inputs(input=batch[row : row + 1, start:stop])
            result = triton.infer(
                "stack", chunk, sequence_id=sequence_id, sequence_start=start == 0, sequence_end=stop == 9
            )
            assert np.array_equal(result.as_numpy("output")[0], whole.as_numpy("output")[row, start:stop])
            assert result.get_response()["parameters"]["position"] == stop
            assert stop < 9 or np.array_equal(result.as_numpy("final_cell")[0], whole.as_numpy("final_cell")[row])
    for sequence_id in (*ids, "never started"):
        with refused(404, "START flag"):
            triton.infer("stack", chunk, sequence_id=sequence_id)


def test_a_sequence_is_a_stream_that_restarts_only_when_told(triton, server, references, rng):
    steps, hidden = rng.normal(size=(1, 4, 3)), rng.normal(size=(1, 5))
    expected = references["gru"].run(steps, initial_states=[{"hidden": hidden}])
    triton.infer("gru", inputs(input=steps), sequence_id=8, sequence_start=True)
    triton.infer(
        "gru", inputs(input=steps[:, :2], initial_hidden=hidden, position=[10]), sequence_id=8, sequence_start=True
    )

    with refused(422, "step 1"):
        triton.infer("gru", inputs(input=[[[0, 0, 0], [0, np.inf, 0]]]), sequence_id=8, sequence_start=True)
    with refused(422, "needs sequence_start"):
        triton.infer("gru", inputs(input=steps, initial_hidden=hidden), sequence_id=8, sequence_end=True)
    with refused(422, "2 sequences"):
        triton.infer("gru", inputs(input=np.zeros((2, 1, 3))), sequence_id=8)
    with refused(409, "other weights"):
        triton.infer("gru", inputs(input=steps), sequence_id=8, parameters={"fingerprint": "other"})

    assert server.http.get("/v1/models/gru/streams/8").json()["state"]["position"] == 12
    result = triton.infer("gru", inputs(input=steps[:, 2:]), sequence_id=8, sequence_end=True)
    assert_close(result.as_numpy("output")[0], expected.outputs[0][2:], TOLERANCE)
    assert server.http.get("/v1/models/gru/streams/8").status_code == 404


def test_a_model_that_cannot_stream_takes_only_one_request_sequences(triton, references, rng):
    steps = rng.normal(size=(1, 4, 3))
    result = triton.infer("mean", inputs(input=steps), sequence_id=9, sequence_start=True, sequence_end=True)
    assert_close(result.as_numpy("output"), references["mean"].run(steps).outputs, TOLERANCE)
    with refused(422, "pools"):
        triton.infer("mean", inputs(input=steps), sequence_id=9, sequence_start=True)


def test_async_infer(server, references, rng):
    batches = [rng.normal(size=(1, length, 3)) for length in range(1, 7)]
    with blocking.InferenceServerClient(f"127.0.0.1:{server.port}", concurrency=3) as triton:
        for batch, pending in [(batch, triton.async_infer("gru", inputs(input=batch))) for batch in batches]:
            assert_close(pending.get_result().as_numpy("output"), references["gru"].run(batch).outputs, TOLERANCE)


def test_repository_control_behind_a_key(tmp_path):
    def key():
        return {"Authorization": "Bearer s3cret"}  # a new one each time, since `infer` writes into it

    step = np.ones((1, 1, 3))
    save_gru(tmp_path / "first")
    with (
        serve(tmp_path, "--repository-control", env={"RNNSERVE_API_KEY": "s3cret"}) as server,
        blocking.InferenceServerClient(f"127.0.0.1:{server.port}") as triton,
    ):

        def index():
            entries = triton.get_model_repository_index(headers=key())
            assert tmp_path.name not in str(entries)
            return {entry["name"]: (entry["state"], entry["reason"].split(";")[0].split(",")[0]) for entry in entries}

        def assert_serves(name, reference):
            output = triton.infer(name, inputs(input=step), headers=key()).as_numpy("output")
            assert_close(output, reference.run(step).outputs, TOLERANCE)

        assert (
            triton.is_server_ready() and "model_repository" in triton.get_server_metadata(headers=key())["extensions"]
        )
        with refused(401, "API key"):
            triton.unload_model("first")

        second = save_gru(tmp_path / "second", seed=1)
        assert index() == {"first": ("READY", ""), "second": ("UNAVAILABLE", "unloaded")}
        triton.load_model("second", headers=key())
        assert_serves("second", second)

        second = save_gru(tmp_path / "second", seed=2, hidden=6)  # the same request, with a reply of another shape
        triton.load_model("second", headers=key())
        assert_serves("second", second)

        (tmp_path / "second/net.safetensors").write_bytes(b"half a file")
        with refused(400, "log says why") as raised:
            triton.load_model("second", headers=key())
        assert tmp_path.name not in str(raised.value) and str(tmp_path) in server.log()
        assert_serves("second", second)

        triton.unload_model("first", headers=key())
        triton.unload_model("absent", headers=key())
        assert index() == {"first": ("UNAVAILABLE", "unloaded"), "second": ("READY", "its reload failed")}
        ready = server.http.post("/v2/repository/index", json={"ready": True}, headers=key()).json()
        assert [entry["name"] for entry in ready] == ["second"] and not triton.is_model_ready("first", headers=key())
        with refused(404, "no model 'absent'"):
            triton.load_model("absent", headers=key())
        for files in (None, {"file:1/model.onnx": b"x"}, {"file:1/model.onnx": bytes(5000)}):
            with refused("4..", "only from the served paths"):
                triton.load_model("first", headers=key(), config="{}", files=files)
        triton.load_model("first", headers=key())
        assert triton.is_model_ready("first", headers=key())
