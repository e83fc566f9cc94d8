"""Numbered versions of a model, side by side."""

import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import tritonclient.http as triton
from websockets.sync.client import connect

import rnnserve
from tests.formats.onnx.graphs import Graph, run_onnxruntime, save
from tests.support.chains import assert_close, recurrent
from tests.support.manifests import save_example, save_manifest, save_weights
from tests.support.server import assert_refused, metric, serve, wait_for
from tests.support.streams import OVERFLOWING, ok, save_model, send
from tests.support.zoo import save_gru

STEPS = [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]]
BODY = {"sequences": [STEPS]}


def publish(root, number, **shape):
    """Whole, as the manual says."""
    reference = save_gru(root / ".draft", seed=number, **shape)
    (root / "gru").mkdir(exist_ok=True)
    (root / ".draft").rename(root / "gru" / str(number))
    return reference


def reload(server, versions):
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: server.http.get("/v2/models/gru").json()["versions"] == versions)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    root = tmp_path_factory.mktemp("versions")
    references = {2: publish(root, 2), 10: publish(root, 10, hidden=7)}
    with serve(root) as server:
        yield server, references


def test_the_highest_answers_unless_the_url_chooses(rig):
    server, references = rig
    with rnnserve.Client(server.url) as client:
        assert_close(client.run("gru", [STEPS]).outputs, references[10].run([STEPS]).outputs, 2e-5)
        for number, reference in references.items():
            expected = reference.run([STEPS]).outputs
            assert_close(client.run("gru", [STEPS], version=number).outputs, expected, 2e-5)
            path = f"/v1/models/gru/versions/{number}"
            assert_close(ok(server.http.post(f"{path}/infer", json=BODY))["outputs"], expected, 2e-5)
            info = ok(server.http.get(path))
            assert (info["fingerprint"], info["version"], info["versions"]) == (
                reference.fingerprint,
                str(number),
                ["2", "10"],
            )
    assert_refused(server.http.post("/v1/models/gru/versions/1/infer", json=BODY), 404, "model_not_found", "2, 10")


def test_a_state_goes_to_the_version_that_made_it(rig):
    server, references = rig
    old, new = (ok(server.http.post(f"/v1/models/gru/versions/{n}/infer", json=BODY))["final_states"] for n in (2, 10))
    expected = references[2].run([STEPS * 2]).outputs[0][2:]
    resumed = BODY | {"initial_states": old}
    assert_close(ok(server.http.post("/v1/models/gru/infer", json=resumed))["outputs"][0], expected, 2e-5)
    assert_refused(server.http.post("/v1/models/gru/versions/10/infer", json=resumed), 409, "model_changed")
    mixed = {"sequences": [STEPS] * 2, "initial_states": old + new}
    assert_refused(server.http.post("/v1/models/gru/infer", json=mixed), 409, "model_changed", "versions 2 and 10")

    ok(server.http.put("/v1/models/gru/streams/resumed", json={"state": old[0]}))
    assert_close(ok(send(server, "/v1/models/gru/streams/resumed", STEPS, 2))["outputs"], expected, 2e-5)
    with connect(f"ws://127.0.0.1:{server.port}/v1/models/gru/stream", proxy=None) as socket:
        socket.send(json.dumps({"steps": STEPS, "state": old[0]}))
        assert_close(json.loads(socket.recv())["outputs"], expected, 2e-5)
    with rnnserve.Client(server.url) as client:
        states = client.run("gru", [STEPS], version=2).final_states
        assert_close(client.run("gru", [STEPS], initial_states=states).outputs[0], expected, 2e-5)


def test_the_version_is_read_from_the_state_however_that_is_spelled(rig):
    server, references = rig
    states = ok(server.http.post("/v1/models/gru/versions/2/infer", json=BODY))["final_states"]
    plain = json.dumps(BODY | {"initial_states": states})
    for key in ('"\\u0066ingerprint":', '"fingerprint":' + 200 * " "):
        reply = server.http.post("/v1/models/gru/infer", content=plain.replace('"fingerprint":', key))
        assert ok(reply)["version"] == "2"
    assert_refused(server.http.post("/v1/models/gru/infer", content=plain[:-1]), 400, "malformed", "ends early")
    # A tensor's parameters are ignored, so a fingerprint there chooses nothing.
    tensor = {"name": "input", "datatype": "FP32", "shape": [1, 2, 3], "data": [STEPS]}
    decoy = {"inputs": [tensor | {"parameters": {"note": {"fingerprint": references[2].fingerprint}}}]}
    assert ok(server.http.post("/v2/models/gru/infer", json=decoy))["model_version"] == "10"
    ignored = {"inputs": [tensor], "parameters": {"fingerprint": references[2].fingerprint, "note": float("nan")}}
    assert ok(server.http.post("/v2/models/gru/infer", content=json.dumps(ignored)))["model_version"] == "2"


def test_a_message_with_its_own_state_is_not_blamed_on_the_connections(tmp_path):
    for number in (1, 2):
        save_model(tmp_path / "net" / str(number), seed=number - 1)
    with serve(tmp_path) as server, connect(f"ws://127.0.0.1:{server.port}/v1/models/net/stream", proxy=None) as socket:
        (state,) = ok(server.http.post("/v1/models/net/versions/1/infer", json=BODY))["final_states"]
        socket.send(json.dumps({"steps": OVERFLOWING, "state": state}))
        assert json.loads(socket.recv())["code"] == "non_finite_output"


def test_versions_come_and_go_under_load_with_no_wrong_answer(tmp_path):
    references, done, seen = [publish(tmp_path, 1)], threading.Event(), set()
    long = STEPS * 5

    def call(index):
        with httpx.Client(base_url=server.url, trust_env=False, verify=False) as http:
            while not done.is_set():
                reply = ok(http.post("/v1/models/gru/infer", json=BODY))
                seen.add(fingerprint := reply["final_states"][0]["fingerprint"])
                (maker,) = [each for each in references if each.fingerprint == fingerprint]
                assert_close(reply["outputs"], maker.run([STEPS]).outputs, 2e-5)

    with serve(tmp_path) as server, ThreadPoolExecutor(3) as pool, rnnserve.Client(server.url) as client:
        calls = [pool.submit(call, index) for index in range(3)]
        try:
            ok(server.http.put(held := "/v1/models/gru/streams/held"))
            with connect(f"ws://127.0.0.1:{server.port}/v1/models/gru/stream", proxy=None) as socket:
                stream, outputs = client.stream("gru"), []

                def advance(position):
                    socket.send(json.dumps({"steps": STEPS}))
                    others = json.loads(socket.recv())["outputs"], ok(send(server, held, STEPS, position))["outputs"]
                    outputs.append([stream.send(STEPS), *others])

                advance(0)
                wait_for(lambda: seen)
                references.append(publish(tmp_path, 2, hidden=6))
                reload(server, ["1", "2"])
                for position in range(2, len(long), 2):
                    advance(position)
                assert_close(np.concatenate(outputs, 1), references[0].run([long] * 3).outputs, 2e-5)

            (tmp_path / "gru" / "3").mkdir()  # still being copied
            (tmp_path / "gru" / "3" / "model.toml").write_text("weights = ")
            server.process.send_signal(signal.SIGHUP)
            wait_for(lambda: "version 3 could not be loaded" in server.log())
            shutil.rmtree(tmp_path / "gru" / "3")
            shutil.rmtree(tmp_path / "gru" / "1")
            reload(server, ["2"])
            assert_refused(send(server, held, STEPS, len(long)), 409, "model_changed")
            wait_for(lambda: len(seen) == 2)
        finally:
            done.set()
        for each in calls:
            each.result()


def test_a_triton_repository_is_served_as_it_lies(tmp_path):
    steps, expected = np.array([STEPS], np.float32), {}
    for number in ("1", "3"):
        g = Graph(seed=int(number))
        y = g.recurrent("GRU", g.Transpose(g.input("x", ["n", "t", 3]), perm=[1, 0, 2]), 3, 4)[0]
        model = g.model(g.Transpose(g.Squeeze(y, [1]), perm=[1, 0, 2]))
        (tmp_path / "net" / number).mkdir(parents=True)
        save(tmp_path / "net" / number, model)
        expected[number] = run_onnxruntime(model, x=steps)[0]
    (tmp_path / "net" / "config.pbtxt").write_text('name: "net"\nbackend: "onnxruntime"\nmax_batch_size: 8\n')
    (tmp_path / "net" / "labels.txt").write_text("a\nb\n")
    with serve(tmp_path) as server, triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert client.get_model_metadata("net")["versions"] == ["1", "3"]
        assert [(each["version"], each["state"]) for each in client.get_model_repository_index()] == [
            ("1", "READY"),
            ("3", "READY"),
        ]
        tensor = triton.InferInput("input", [1, 2, 3], "FP32").set_data_from_numpy(steps)
        for asked, number in (("", "3"), ("1", "1")):
            result = client.infer("net", [tensor], asked)
            assert result.get_response()["model_version"] == number
            assert_close(result.as_numpy("output"), expected[number], 2e-5)
    assert_close(rnnserve.load(tmp_path / "net", "cpu").run(steps).outputs, expected["3"], 2e-5)


def test_a_version_that_is_broken_from_the_start(tmp_path):
    for number in (1, 2, 3):
        publish(tmp_path, number)
    (tmp_path / "gru" / "2" / "net.safetensors").write_bytes(b"cut short")
    with serve(tmp_path) as server:
        index = ok(server.http.post("/v2/repository/index"))
        assert ["failed to load" in entry["reason"] for entry in index] == [False, True, False]
        shutil.rmtree(tmp_path / "gru" / "1")
        reload(server, ["3"])


def test_a_zero_padded_version_is_not_skipped_in_silence(tmp_path, caplog):
    publish(tmp_path, 1)
    save_gru(tmp_path / "gru" / "02")
    rnnserve.create_app(tmp_path, device="cpu")
    assert "02: a version is a folder such as 1 or 20, with no leading zero" in caplog.text


def test_replies_name_the_version_that_answered(rig):
    server, _ = rig
    for path, version in {"/v1/models/gru": "10", "/v1/models/gru/versions/2": "2"}.items():
        stream = f"{path}/streams/named-{version}"
        replies = [
            server.http.post(f"{path}/infer", json=BODY),
            server.http.put(stream),
            send(server, stream, STEPS, 0),
        ]
        with connect(f"ws://127.0.0.1:{server.port}{path}/stream", proxy=None) as socket:
            socket.send(json.dumps({"steps": STEPS}))
            assert {reply["version"] for reply in (*map(ok, replies), json.loads(socket.recv()))} == {version}


@pytest.mark.parametrize(("lost", "number"), [("manifest", 3), ("example", 3), ("example", 2), ("manifest", 1)])
def test_a_reload_does_not_lose_a_manifest_or_an_example(tmp_path, rng, lost, number):
    def write(version, has):
        gru, folder = recurrent(rng, "gru", 3, 5), tmp_path / "gru" / str(version)
        save_weights(folder / "net.safetensors", **{"": gru})
        save_example(folder, [gru])
        if "manifest" in has:
            save_manifest(folder, "gru", top='example = "example.json"' if "example" in has else "")

    def after_a_reload():
        count = metric(server, "reloads_total")
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: metric(server, "reloads_total") >= count + 1 + (number > 2))
        return ok(server.http.post("/v1/models/gru/infer", json=BODY))

    write(2, {"manifest", "example"})
    with serve(tmp_path) as server:
        before = ok(server.http.post("/v1/models/gru/infer", json=BODY))
        write(number, {"manifest"} - {lost})
        if number < 2:  # a roll-back
            shutil.rmtree(tmp_path / "gru" / "2")
        assert after_a_reload() == before and before["version"] == "2"
        wait_for(lambda: f"it has no {lost}" in server.log())
        write(number, {"manifest", "example"})
        after = after_a_reload()
        assert after["version"] == str(number) and after["outputs"] != before["outputs"]
