"""The protocol over gRPC, with Triton's clients as they come, and with messages that they would not send."""

import asyncio
import os
import queue
import re
import signal
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from tests.support.chains import assert_close
from tests.support.server import free_port, metric, needs_serve, run_cli, serve, wait_for, workers
from tests.support.zoo import save_gru

pytestmark = needs_serve

STEPS = np.random.default_rng(0).normal(size=(50, 40, 3)).astype(np.float32)
SERVICE = "/inference.GRPCInferenceService"
DIRECT = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
Code = grpc.StatusCode


@contextmanager
def serve_grpc(*arguments, **options):
    with serve(*arguments, "--grpc-port", 0, **options) as server:
        server.grpc = wait_for(lambda: re.search(r"serving gRPC on (\S+)", server.log()))[1]
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def server(zoo, tmp_path_factory):
    slow = tmp_path_factory.mktemp("slow") / "slow"
    save_gru(slow, hidden=512)
    with serve_grpc(zoo[0], slow, "--max-body-bytes", 8 << 20, "--repository-control", "--threads", 2) as running:
        yield running
        wait_for(lambda: metric(running, "held_bytes") == metric(running, "queued_requests") == 0)


def connect(server, module=triton, **options):
    return module.InferenceServerClient(server.grpc, channel_args=DIRECT, **options)


@pytest.fixture
def client(server):
    with connect(server) as connected:
        yield connected


@pytest.fixture
def call(server):
    """Sends any bytes."""
    with grpc.insecure_channel(server.grpc, DIRECT) as channel:
        yield lambda data, method="ModelInfer", **options: channel.unary_unary(f"{SERVICE}/{method}")(data, **options)


def tensors(**arrays):
    kinds = {"float32": "FP32", "int32": "INT32", "int64": "INT64", "float64": "FP64"}
    return [
        triton.InferInput(name, each.shape, kinds[each.dtype.name]).set_data_from_numpy(each)
        for name, each in arrays.items()
    ]


def request(steps=STEPS[:1, :2], name="gru", **fields):
    made = service_pb2.ModelInferRequest(model_name=name, raw_input_contents=[steps.tobytes()], **fields)
    made.inputs.add(name="input", datatype="FP32", shape=steps.shape)
    return made


def sent_in_turn(client, sends, count=None):
    """Sends them all without waiting. Gives a result or an error for each."""
    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put(error or result))
    for name, steps, options in sends:
        client.async_stream_infer(name, tensors(input=steps), **options)
    found = [replies.get(timeout=30) for _ in range(count or len(sends))]
    client.stop_stream()
    return found


def test_health_metadata_and_configuration(server, client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("gru", "1")
    assert not any(client.is_model_ready(*each) for each in [("nope",), ("gru", "2"), ("gru/config",), ("",)])
    assert client.get_server_metadata(as_json=True) == server.http.get("/v2").json()
    metadata = client.get_model_metadata("stack")
    described = [{"name": each.name, "datatype": each.datatype, "shape": list(each.shape)} for each in metadata.outputs]
    assert described == server.http.get("/v2/models/stack").json()["outputs"]
    config = client.get_model_config("tokens").config
    assert (config.input[0].data_type, list(config.input[0].dims)) == (triton.model_config_pb2.TYPE_INT64, [-1, -1])
    assert config.HasField("dynamic_batching") and config.input[1].optional
    with grpc.insecure_channel(server.grpc, DIRECT) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"
    with pytest.raises(InferenceServerException, match="UNIMPLEMENTED"):
        client.get_inference_statistics()


def test_the_repository(client):
    def states():
        return {each.name: each.state for each in client.get_model_repository_index().models}

    client.unload_model("mean")
    assert states()["mean"] == "UNAVAILABLE" and not client.is_model_ready("mean")
    with pytest.raises(InferenceServerException, match="send no config"):
        client.load_model("mean", config="{}")
    client.load_model("mean")
    assert set(states().values()) == {"READY"}


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_the_blocking_client_carries_a_state_on(client, references, compression):
    lengths, reference = np.int32([7, 3]), references["stack"]
    first = client.infer(
        "stack", tensors(input=STEPS[:2, :7], lengths=lengths), request_id="é", compression_algorithm=compression
    )
    states = {f"initial_{part}": first.as_numpy(f"final_{part}") for part in ("hidden", "cell")}
    wanted = [triton.InferRequestedOutput("output")]
    second = client.infer("stack", tensors(input=STEPS[:2, 7:], **states), outputs=wanted)
    assert_close(second.as_numpy("output")[0], reference.run(STEPS[:1]).outputs[0][7:], 2e-5)
    assert_close(
        second.as_numpy("output")[1], reference.run([np.delete(STEPS[1], range(3, 7), 0)]).outputs[0][3:], 2e-5
    )
    response = first.get_response()
    assert (response.id, response.model_name, response.model_version) == ("é", "stack", "1")
    assert response.parameters["fingerprint"].string_param == reference.fingerprint
    assert [each.name for each in second.get_response().outputs] == ["output"]


def test_the_asyncio_client_carries_states_on_in_shared_batches(server, references):
    async def in_two(client, row):
        first = await client.infer("gru", tensors(input=STEPS[row, None, :9]), sequence_id=row + 1, sequence_start=True)
        last = await client.infer("gru", tensors(input=STEPS[row, None, 9:]), sequence_id=row + 1, sequence_end=True)
        return np.concatenate([first.as_numpy("output")[0], last.as_numpy("output")[0]])

    async def requests():
        for start in (0, 20):
            inputs = tensors(input=STEPS[:1, start : start + 20])
            yield {"model_name": "gru", "inputs": inputs, "sequence_id": "s", "sequence_start": not start}

    async def main():
        async with connect(server, tritonclient.grpc.aio) as client:
            streamed = [result.as_numpy("output")[0] async for result, _ in client.stream_infer(requests())]
            return streamed, await asyncio.gather(*(in_two(client, row) for row in range(len(STEPS))))

    before = metric(server, "requests_total", model="gru", code="ok")
    streamed, outputs = asyncio.run(main())
    assert_close(outputs, references["gru"].run(STEPS).outputs, 2e-5)
    assert_close(np.concatenate(streamed), outputs[0], 1e-7)
    assert metric(server, "requests_total", model="gru", code="ok") - before == 102
    assert server.http.get("/v1/models/gru/streams/s").json()["state"]["position"] == 40


def test_a_stream_keeps_each_sequences_requests_in_order(client, references):
    cuts = [0, 17, 18, 19, 30, 31, 32, 33, 40]
    sends = [
        (
            "stack",
            STEPS[row, None, start:stop],
            {"sequence_id": f"in order {row}", "sequence_start": not start, "request_id": str(row)},
        )
        for start, stop in pairwise(cuts)
        for row in range(len(STEPS))
    ]
    results = sent_in_turn(client, sends)
    assert [each.get_response().id for each in results] == [options["request_id"] for *_, options in sends]
    outputs = [np.concatenate([each.as_numpy("output")[0] for each in results[row::50]]) for row in range(50)]
    assert_close(outputs, references["stack"].run(STEPS).outputs, 2e-5)
    assert results[-1].get_response().parameters["position"].int64_param == 40


def test_a_refused_request_leaves_its_stream_and_its_sequence_as_they_were(client, references):
    own, bad = {"sequence_id": "refused"}, np.full((1, 1, 3), np.nan, np.float32)
    sends = [
        ("gru", STEPS[:1, :5], own | {"sequence_start": True}),
        ("gru", bad, own),
        ("a/b", bad, {}),
        ("gru", STEPS[:1, 5:], own),
    ]
    _, refused, unknown, last = sent_in_turn(client, sends)
    assert "expected a finite float32" in refused.message() and "no model's name" in unknown.message()
    assert_close(last.as_numpy("output")[0], references["gru"].run(STEPS[:1]).outputs[0][5:], 2e-5)
    # After a start that failed, the next request would go on from the old sequence.
    _, after = sent_in_turn(client, [("gru", bad, own | {"sequence_start": True}), ("gru", STEPS[:1], own)])
    assert "an earlier request of sequence 'refused' failed" in after.message()


@pytest.mark.parametrize("failure", [{"timeout": 1}, {"model_version": "2"}], ids=str)
def test_what_follows_a_good_request_that_failed_goes_on_only_at_its_position(client, failure):
    def at(position):
        return own | {"parameters": {"sequence_position": position}}

    own, (first, same, last) = {"sequence_id": "late"}, np.split(STEPS[:1, :30], 3, 1)
    sends = [(first, own | {"sequence_start": True}), (same, own | failure), (same, own), (same, at(20))]
    sends += [(same, at(10)), (same, own), (last, own)]
    _, failed, equal, misplaced, *_, result = sent_in_turn(client, [("slow", *each) for each in sends])
    assert "failed" not in failed.message() and "an earlier request of sequence 'late' failed" in equal.message()
    assert "the stream is at position 10" in misplaced.message()
    whole = client.infer("slow", tensors(input=np.concatenate([first, same, same, last], 1)))
    assert np.array_equal(result.as_numpy("output"), whole.as_numpy("output")[:, 30:])


def test_a_stream_that_sends_far_ahead_waits_and_a_shutdown_answers_all_that_it_ran(tmp_path):
    save_gru(tmp_path / "slow", hidden=256)
    chunk, options = np.ones((1, 2000, 3), np.float32), {"sequence_id": 1, "parameters": {"output_steps": "none"}}
    flags = "--max-held-bytes", 1 << 20, "--shutdown-timeout-s", 0.01, "--threads", 2, "--state-dir", tmp_path / "kept"
    with serve_grpc(tmp_path / "slow", *flags) as server, connect(server) as client:
        sends = [("slow", chunk, options | {"sequence_start": not at}) for at in range(60)]
        assert sent_in_turn(client, sends)[-1].get_response().parameters["position"].int64_param == 120_000
        replies = queue.Queue()
        client.start_stream(lambda result, error: replies.put(error or result))
        for _ in range(60):
            client.async_stream_infer("slow", tensors(input=chunk), **options)
        answered = [replies.get(timeout=30)]
        server.process.terminate()
        while "no request that has no reply was run" not in str(reply := replies.get(timeout=30)):
            if isinstance(reply, InferenceServerException):
                assert reply.status() is None
            else:
                answered.append(reply)
        server.process.wait(30)
    with serve_grpc(tmp_path / "slow", *flags, port=server.port) as server, connect(server) as client:
        after = client.infer("slow", tensors(input=chunk[:, :1]), **options).get_response()
        assert after.parameters["position"].int64_param == 120_000 + 2000 * len(answered) + 1


def test_a_request_with_its_position_is_applied_once(client):
    def send(start, stop, **options):
        position = {"sequence_position": start}
        return client.infer(
            "gru", tensors(input=STEPS[:1, start:stop]), sequence_id="once", parameters=position, **options
        )

    send(0, 3, sequence_start=True)
    first, again = send(3, 5), send(3, 5)
    assert first.get_response() == again.get_response() and again.get_response().parameters["position"].int64_param == 5
    for span in [(3, 6), (6, 7)]:
        with pytest.raises(InferenceServerException, match=r"FAILED_PRECONDITION.*the stream is at position 5"):
            send(*span)
    with pytest.raises(InferenceServerException, match="needs a sequence_id"):
        client.infer("gru", tensors(input=STEPS[:1]), parameters={"sequence_position": 3})


@pytest.mark.parametrize(
    ("name", "values", "datatype", "field"),
    [
        ("gru", STEPS[:2], "FP32", "fp32_contents"),
        ("gru", np.tile(STEPS, (1, 50, 1)), "FP32", "fp32_contents"),  # which is read off the event loop
        ("tokens", np.array([[1, 8, 0]]), "INT32", "int_contents"),
        ("tokens", np.array([[1, 8, 0]] * 4000), "INT64", "int64_contents"),
    ],
    ids=["floats", "many floats", "tokens", "many tokens"],
)
def test_typed_contents(call, references, name, values, datatype, field):
    made = service_pb2.ModelInferRequest(model_name=name, outputs=[{"name": "final_hidden"}])
    made.inputs.add(name="input", datatype=datatype, shape=values.shape, contents={field: values.ravel().tolist()})
    (raw,) = service_pb2.ModelInferResponse.FromString(call(made.SerializeToString())).raw_output_contents
    expected = references[name].run(values[-1:]).final_states[0].hidden[0]
    assert_close(np.frombuffer(raw, np.float32)[-len(expected) :], expected, 2e-5)


def edited(edit):
    edit(made := request())
    return made.SerializeToString()


def typed(made, **contents):
    made.ClearField("raw_input_contents")
    made.inputs[0].contents.MergeFrom(service_pb2.InferTensorContents(**contents))


REFUSALS = {
    "no protobuf": (b"\xff\xff\xff", Code.INVALID_ARGUMENT, "not a valid ModelInferRequest"),
    "much of it": (b"\xff" * 100_000, Code.INVALID_ARGUMENT, "not a valid ModelInferRequest"),
    "cut short": (request(STEPS).SerializeToString()[:-5], Code.INVALID_ARGUMENT, "not a valid ModelInferRequest"),
    "empty": (b"", Code.NOT_FOUND, "no model's name"),
    "no such model": (request(name="é" * 5000).SerializeToString(), Code.NOT_FOUND, "there is no model"),
    "no such version": (request(model_version="7").SerializeToString(), Code.NOT_FOUND, "no version '7'"),
    "too wide": (request(np.ones((1, 2, 4), "f")).SerializeToString(), Code.INVALID_ARGUMENT, "expected [B, T, 3]"),
    "doubles": (request(np.ones((1, 2, 3))).SerializeToString(), Code.INVALID_ARGUMENT, "contents of size 48"),
    "negative": (edited(lambda made: made.inputs[0].shape.insert(0, -1)), Code.INVALID_ARGUMENT, "shape[0] is -1"),
    "extra contents": (
        edited(lambda made: made.raw_input_contents.append(b"")),
        Code.INVALID_ARGUMENT,
        "1 inputs and 2",
    ),
    "both": (
        edited(lambda made: made.inputs[0].contents.fp32_contents.append(1)),
        Code.INVALID_ARGUMENT,
        "or else typed",
    ),
    "mistyped": (edited(lambda made: typed(made, fp64_contents=[1] * 6)), Code.INVALID_ARGUMENT, "has fp64_contents"),
    "too few": (edited(lambda made: typed(made, fp32_contents=[1] * 5)), Code.INVALID_ARGUMENT, "takes 24 bytes"),
    "misspelt": (
        request(parameters={"sequence_idd": {"int64_param": 1}}).SerializeToString(),
        Code.INVALID_ARGUMENT,
        "did you mean",
    ),
    "no start": (
        request(parameters={"sequence_id": {"uint64_param": 2**63}}).SerializeToString(),
        Code.NOT_FOUND,
        "START",
    ),
    "overflow": (request(STEPS[:1] * 1e30, "growing").SerializeToString(), Code.INVALID_ARGUMENT, "overflowed"),
    "too many rows": (
        request(np.ones((5000, 1, 3), "f")).SerializeToString(),
        Code.RESOURCE_EXHAUSTED,
        "max_sequences",
    ),
    "too large": (request(np.ones((1, 1 << 20, 3), "f")).SerializeToString(), Code.RESOURCE_EXHAUSTED, "8388608"),
    "millions of inputs": (b"\x2a\x00" * 4_000_000, Code.RESOURCE_EXHAUSTED, "over 4096 fields"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_has_a_status_and_our_message(server, call, case):
    data, code, words = REFUSALS[case]
    with pytest.raises(grpc.RpcError) as caught:
        call(data)
    assert caught.value.code() == code and words in caught.value.details()
    assert case == "too large" or dict(caught.value.trailing_metadata())["rnnserve-code"]
    assert call(request().SerializeToString())


def test_a_compressed_message_is_bounded_as_it_is_inflated(server, call):
    pids = workers(server) or [server.process.pid]

    def peak():
        return sum(int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) for pid in pids) / 1024

    before = peak()
    with pytest.raises(grpc.RpcError) as caught:
        call(bytes(400 << 20), compression=grpc.Compression.Gzip)
    assert caught.value.code() == Code.RESOURCE_EXHAUSTED and peak() - before < 100


def test_a_message_that_cannot_be_read_ends_its_stream_after_those_before(server):
    good = request().SerializeToString()
    with grpc.insecure_channel(server.grpc, DIRECT) as channel:
        replies = channel.stream_stream(f"{SERVICE}/ModelStreamInfer")(iter([good, b"\xff", good]))
        assert service_pb2.ModelStreamInferResponse.FromString(next(replies)).infer_response.raw_output_contents
        with pytest.raises(grpc.RpcError, match="Neither that request nor any later was run"):
            next(replies)


def test_work_ends_with_its_deadline_or_its_caller(server, client):
    long, options = tensors(input=np.ones((1, 600_000, 3), np.float32)), {"parameters": {"output_steps": "none"}}
    before = metric(server, "steps_total")
    with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
        client.infer("slow", long, client_timeout=0.5, **options)
    wait_for(lambda: metric(server, "queued_requests") == 0, 5)
    client.start_stream(lambda result, error: None)
    client.async_stream_infer("slow", long, sequence_id="gone", sequence_start=True, **options)
    wait_for(lambda: metric(server, "queued_requests") == 1 == metric(server, "open_streams", kind="grpc"))
    client.stop_stream(cancel_requests=True)
    wait_for(lambda: metric(server, "queued_requests") == metric(server, "held_bytes") == 0, 5)
    assert metric(server, "steps_total") - before < 600_000
    assert server.http.get("/v1/models/slow/streams/gone").status_code == 404


def test_the_key_and_tls(tmp_path):
    reference = save_gru(tmp_path / "gru")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", "cert", "-keyout", "key"], check=True, capture_output=True, cwd=tmp_path)
    (tmp_path / "both").write_text((tmp_path / "cert").read_text() + (tmp_path / "key").read_text())
    options = {"env": {"RNNSERVE_API_KEY": "sesame"}, "tls": ssl.create_default_context(cafile=tmp_path / "cert")}
    with (
        serve_grpc(tmp_path / "gru", "--tls-cert", tmp_path / "both", **options) as server,
        connect(server, ssl=True, root_certificates=str(tmp_path / "cert")) as client,
        connect(server) as plain,
    ):
        assert client.is_server_ready()
        result = client.infer("gru", tensors(input=STEPS), headers={"authorization": "Bearer sesame"})
        assert_close(result.as_numpy("output"), reference.run(STEPS).outputs, 2e-5)
        for ask in (
            lambda: client.infer("gru", tensors(input=STEPS), headers={"authorization": "Bearer wrong"}),
            lambda: client.is_model_ready("gru"),
            client.get_model_repository_index,
        ):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                ask()
        assert "UNAUTHENTICATED" in sent_in_turn(client, [], 1)[0].status()
        with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
            plain.is_server_live()


def test_a_port_that_another_server_has_is_not_shared(server, zoo):
    ended = run_cli(
        "serve", zoo[0] / "gru", "--workers", 2, "--port", free_port(), "--grpc-port", server.grpc.split(":")[1]
    )
    assert ended.returncode == 1 and "change --host or --grpc-port" in ended.stderr


def test_shutdown_finishes_what_was_accepted(tmp_path):
    save_gru(tmp_path / "slow", hidden=512)
    long, options = tensors(input=np.ones((1, 20_000, 3), np.float32)), {"parameters": {"output_steps": "none"}}
    with (
        serve_grpc(tmp_path / "slow", "--threads", 2) as server,
        connect(server) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        replies = queue.Queue()
        client.start_stream(lambda result, error: replies.put(error or result))
        client.async_stream_infer("slow", long, **options)
        unary = pool.submit(client.infer, "slow", long, **options)
        wait_for(lambda: metric(server, "queued_requests") == 2)
        server.process.terminate()
        assert np.array_equal(replies.get(timeout=30).as_numpy("final_hidden"), unary.result().as_numpy("final_hidden"))
        assert "no request that has no reply was run" in replies.get(timeout=30).message()
        assert server.process.wait(10) == 0


def is_ready(server):
    with connect(server) as client, suppress(InferenceServerException):
        return client.is_model_ready("stack")
    return False


def test_fifty_streaming_sequences_are_exact_while_workers_are_killed(zoo, references):
    def run(row):
        """Sends each step with its position, and after a break sends the unanswered one again."""
        outputs, breaks = [], 0
        while len(outputs) < STEPS.shape[1]:
            replies = queue.Queue()
            with connect(server) as client:
                client.start_stream(lambda result, error, replies=replies: replies.put(error or result))
                for at in range(len(outputs), STEPS.shape[1]):
                    options = {
                        "sequence_id": row + 1,
                        "sequence_start": not at,
                        "parameters": {"sequence_position": at},
                    }
                    with suppress(InferenceServerException):  # the stream has broken, and the callback is told
                        client.async_stream_infer("stack", tensors(input=STEPS[row, None, at : at + 1]), **options)
                    if isinstance(reply := replies.get(timeout=30), InferenceServerException):
                        assert "UNAVAILABLE" in reply.status()
                        breaks += 1
                        break
                    outputs.append(reply.as_numpy("output")[0, 0])
        return outputs, breaks

    with serve_grpc(zoo[0] / "stack", "--workers", 2, "--threads", 2) as server, ThreadPoolExecutor(50) as pool:
        first, second = workers(server)
        results = pool.map(run, range(50))
        wait_for(lambda: metric(server, "steps_total") > 300)
        os.kill(first, signal.SIGKILL)
        outputs, breaks = zip(*results, strict=True)
        assert_close(outputs, references["stack"].run(STEPS).outputs, 2e-5)
        assert any(breaks)
        wait_for(lambda: "has taken its place" in server.log())
        os.kill(second, signal.SIGKILL)
        wait_for(lambda: second not in workers(server))
        assert wait_for(lambda: is_ready(server))
