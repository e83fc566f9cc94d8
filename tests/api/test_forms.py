"""A request whose form has been seen before takes a shorter way, and must get just the same reply."""

import json
from collections import Counter

import pytest
from fastapi.testclient import TestClient

import rnnserve
from rnnserve.api.codec import plans
from rnnserve.api.codec.sequences import SequencesCodec
from rnnserve.api.oip.codec import TensorCodec
from tests.release import traffic
from tests.support import raw_http, tutorials
from tests.support.streams import ok

SEED = 1  # of forms that are valid, and have no lengths or null timespans


@pytest.fixture(scope="module")
def server():
    with traffic.serving() as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.mark.parametrize("door", traffic.DOORS)
def test_answers_and_errors_are_as_pinned(server, door):
    """The pins are from a server that checked every request in Python."""
    pins, outcomes = json.loads(traffic.PINS.read_text()), Counter()
    for name, seed, replies in traffic.conversations(server, door):
        checksum, mean = traffic.summary(replies)
        assert [checksum, mean] == [
            pins[f"{name} {door}"][seed][0],
            pytest.approx(pins[f"{name} {door}"][seed][1], abs=1e-5),
        ], (name, seed, replies)
        outcomes.update(b'"error"' in text for text, _ in replies)
    assert min(outcomes[True], outcomes[False]) > 100


def test_a_known_form_gives_the_same_bytes_as_a_new_one(server):
    """A timeout of its own makes a body's form new."""
    with raw_http.connect(server) as connection:
        for info in ok(server.http.get("/v1/models"))["models"]:
            name, metadata = info["name"], ok(server.http.get(f"/v2/models/{info['name']}"))
            for seed in range(4):
                for number in range(traffic.BODIES):
                    replies = []
                    for timeout in (50_000, 50_001 + number):
                        draws = [traffic.Draws(f"{name} {seed}", number, binary) for binary in (False, True)]
                        text = traffic.json_body(draws[0], info, timeout_ms=timeout)
                        tensors = traffic.binary_body(draws[1], info, metadata, timeout_ms=timeout)
                        replies.append(traffic.post(connection, f"/v1/models/{name}/infer", text))
                        replies.append(traffic.post(connection, f"/v2/models/{name}/infer", *tensors))
                    assert replies[1] == replies[3]
                    assert replies[0] == replies[2] or b"not valid JSON" in replies[0][0]  # which may quote the timeout


def test_a_repeated_key_does_not_move_a_position_to_another_state(server):
    states = '[{"position": %d, "position": 0}, {"position": %d}]'
    body = '{"sequences": [[[1, 2, 3]], [[1, 2, 3]]], "initial_states": ' + states + "}"
    for unused, position in [(5, 5), (5, 5), (5, 5), (7, 9)]:
        reply = ok(server.http.post("/v1/models/gru/infer", content=body % (unused, position)))
        assert [state["position"] for state in reply["final_states"]] == [1, position + 1]


@pytest.mark.parametrize("name", ["words_and_features", "static_features", "causal_convolution", "mixed_ltc"])
def test_python_checks_a_form_only_twice_and_keeps_only_so_many(tmp_path, monkeypatch, name):
    checks = Counter()
    for codec in (SequencesCodec, TensorCodec):
        monkeypatch.setattr(
            codec, "_check", lambda *each, check=codec._check: (checks.update([type(each[0])]), check(*each))[1]
        )
    monkeypatch.setattr(plans, "_MAX_FORMS", 2)
    tutorials.install(name, tmp_path)
    with TestClient(rnnserve.create_app(tmp_path, device="cpu")) as http:
        info, metadata = (ok(http.get(f"/{version}/models/{name}")) for version in ("v1", "v2"))

        def send(**options):
            ok(
                http.post(
                    f"/v1/models/{name}/infer", content=traffic.json_body(traffic.Draws(SEED, 0), info, **options)
                )
            )
            head, blobs = traffic.binary_body(traffic.Draws(SEED, 0, True), info, metadata, **options)
            headers = {"inference-header-content-length": str(len(head))}
            assert http.post(f"/v2/models/{name}/infer", content=head + blobs, headers=headers).status_code == 200

        for _ in range(6):
            send()
        assert checks == {SequencesCodec: 2, TensorCodec: 2}
        for timeout in (9001, 9002, 9003):
            send(timeout_ms=timeout)
        send()
        assert checks == {SequencesCodec: 6, TensorCodec: 6}
