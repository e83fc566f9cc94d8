import json
import signal
import socket
from contextlib import ExitStack, contextmanager

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.frames import Frame, Opcode
from websockets.sync.client import connect

from tests.support import raw_http
from tests.support.server import WAY, assert_refused, metric, needs_serve, serve, wait_for
from tests.support.streams import OVERFLOWING, random_steps, save_model, whole
from tests.support.zoo import save_zoo

KEY = "a-key"
HANDSHAKE = (
    f"GET /v1/models/%s/stream HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\nConnection: Upgrade\r\n"
    "Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n"
).encode()
MAX_BYTES = 300_000


@contextmanager
def serve_with_key(*arguments):
    with serve(*arguments, env={"RNNSERVE_API_KEY": KEY}) as running:
        running.http.headers["authorization"] = f"Bearer {KEY}"
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save_zoo(root)
    save_model(root / "net")
    save_model(root / "wide", outputs=500)
    limits = ["--max-body-bytes", MAX_BYTES, "--max-held-bytes", 1_000_000, "--max-connections", 12]
    with serve_with_key(root, *limits, "--transfer-timeout-s", 3) as running:
        yield running


@pytest.fixture(autouse=True)
def nothing_is_left_held(server):
    yield
    wait_for(lambda: metric(server, "connections") <= 1 and metric(server, "open_streams") == held(server) == 0)


def held(server):
    return metric(server, "held_bytes")


def opened(server, model="net", key=KEY):
    url = f"ws://127.0.0.1:{server.port}/v1/models/{model}/stream"
    plain = socket.create_connection(("127.0.0.1", server.port))  # so that no proxy setting applies
    return connect(url, sock=plain, additional_headers={"authorization": f"Bearer {key}"} if key else {})


def ask(stream, **message):
    stream.send(json.dumps(message))
    return json.loads(stream.recv(30))


def refusal_of(server, **options):
    with pytest.raises(InvalidStatus) as caught, opened(server, **options):
        pass
    return caught.value.response.status_code, json.loads(caught.value.response.body)["code"]


def close_of(stream):
    with pytest.raises(ConnectionClosed) as caught:
        stream.recv(30)
    return caught.value.rcvd


def frame(data, opcode=Opcode.TEXT):
    return Frame(opcode, data).serialize(mask=True)


def test_messages_sent_without_waiting_are_answered_in_order_and_equal_the_whole(server, rng):
    steps = random_steps(rng, 300)
    outputs, state = whole(server, "net", steps)
    before = metric(server, "requests_total", model="net", code="non_finite_output")
    with opened(server) as stream:
        for start in range(0, 300, 3):
            stream.send(json.dumps({"steps": OVERFLOWING}))
            stream.send(json.dumps({"steps": steps[start : start + 3]}))
        for start in range(0, 300, 3):
            assert json.loads(stream.recv(30))["code"] == "non_finite_output"
            assert json.loads(stream.recv(30)) == {"outputs": outputs[start : start + 3], "position": start + 3}
        assert ask(stream, return_state=True) == {"position": 300, "state": state}
        assert metric(server, "open_streams", kind="websocket") == 1
        assert stream.ping().wait(30)
    assert stream.protocol.close_code == 1000
    assert metric(server, "requests_total", model="net", code="non_finite_output") == before + 100


@needs_serve
def test_a_frame_inside_another_is_only_its_payload(server):
    inner = frame(b'{"return_state": true}')
    with raw_http.connect(server) as connection:
        connection.send(HANDSHAKE % b"net")
        assert connection.reply().status_code == 101
        connection.send(bytes([0x82, 0x80 + len(inner)]) + bytes(4))
        wait_for(lambda: metric(server, "open_streams", kind="websocket"))  # by when it has read that
        connection.send(inner)
        assert b"the message is binary" in connection.incoming.read(connection.incoming.read(2)[1])


def test_a_state_moves_to_another_connection(server, rng):
    steps = random_steps(rng, 5)
    outputs, final = whole(server, "net", steps)
    with opened(server) as first, opened(server) as second:
        state = ask(first, steps=steps[:3], return_state=True)["state"]
        assert ask(second, steps=steps[:1])["outputs"] == outputs[:1]
        assert ask(second, state=state) == {"position": 3}
        expected = {"outputs": outputs[-1], "position": 5, "state": final}
        assert ask(second, steps=steps[3:], output_steps="last", return_state=True) == expected
        assert ask(second, state=state, steps=steps[3:], output_steps="last", return_state=True) == expected
        assert ask(second, state={}) == {"position": 0}
        assert ask(second, steps=steps)["outputs"] == outputs


def test_an_error_changes_nothing_and_does_not_close(server, rng):
    steps = random_steps(rng, 2)
    with opened(server) as stream:
        reply = ask(stream, steps=steps, position=0, return_state=True)
        for message, code, word in [
            ("", "malformed", "JSON"),
            (b"{}", "malformed", "binary"),
            ("[]", "invalid_input", "object"),
            ("{}", "invalid_input", "nothing to do"),
            ('{"state": null}', "invalid_input", "nothing to do"),
            ('{"step": [[1, 2, 3]]}', "invalid_input", "did you mean steps"),
            ('{"steps": [[1, 2]]}', "invalid_input", "expected 3"),
            ('{"state": {}, "position": 7}', "invalid_input", "position"),
            ('{"state": {"hidden": [[1]]}}', "invalid_input", "hidden"),
            ('{"state": {"fingerprint": "other"}}', "model_changed", "other"),
            ('{"steps": [[1, 2, 3]], "position": 0}', "wrong_position", "position 2"),
            ('{"steps": [[1, 2, 3]], "timeout_ms": 1e-6}', "deadline_exceeded", "timeout_ms"),
            (json.dumps({"state": {}, "steps": OVERFLOWING}), "non_finite_output", "overflowed"),
        ]:
            stream.send(message)
            error = json.loads(stream.recv(30))
            assert error["code"] == code and word in error["error"], error
        assert ask(stream, steps=steps, position=0, return_state=True) == reply


def test_a_message_may_come_in_fragments(server):
    with opened(server, "tokens") as stream:
        stream.send(['{"ste', 'ps": [1,', "", " 2]}"])
        assert json.loads(stream.recv(30))["outputs"] == whole(server, "tokens", [1, 2])[0]


def test_the_handshake_is_refused_as_a_request_would_be(server):
    assert refusal_of(server, key=None) == refusal_of(server, key="wrong") == (401, "unauthorized")
    assert refusal_of(server, model="none") == (404, "model_not_found")
    assert refusal_of(server, model="a/b") == (404, "not_found")
    assert refusal_of(server, model="mean") == (422, "not_streamable")
    assert_refused(server.http.get("/v1/models/net/stream"), 400, "malformed", "WebSocket")


@needs_serve
def test_a_broken_handshake_is_malformed(server):
    for broken in (HANDSHAKE.replace(b": 13", b": 7"), HANDSHAKE.replace(b"ZQ==", b"")):
        with raw_http.connect(server) as connection:
            connection.send(broken % b"net")
            assert_refused(connection.reply(), 400, "malformed", "handshake")
    with raw_http.connect(server) as connection:
        connection.send(HANDSHAKE.replace(b"/v1", b"//[/v1") % b"net")
        assert_refused(connection.reply(), 404, "not_found")


@needs_serve
def test_websockets_count_as_connections(server):
    with ExitStack() as stack:
        streams = [stack.enter_context(opened(server)) for _ in range(11)]
        assert refusal_of(server) == (503, "overloaded")
        assert ask(streams[0], steps=[[1, 2, 3]])["position"] == 1


@pytest.mark.parametrize("parts", [1, 3])
def test_a_message_over_the_limit_closes_it(server, parts):
    with opened(server) as stream:
        stream.send('{"steps": [[1, 2, 3]]}'.ljust(MAX_BYTES))
        with pytest.raises(ConnectionClosed) as caught:
            stream.send([" " * (MAX_BYTES // parts + 1)] * parts)
            stream.recv(30)
            stream.recv(30)
        assert caught.value.rcvd.code == 1009 and "max_body_bytes" in caught.value.rcvd.reason


@needs_serve
def test_earlier_replies_are_sent_before_that_close(server):
    with raw_http.connect(server) as connection:
        connection.send(HANDSHAKE % b"net" + frame(b'{"state": {}}') + frame(bytes(MAX_BYTES + 1)))
        assert connection.reply().status_code == 101
        assert connection.incoming.read().startswith(b'\x81\x0e{"position":0}\x88')


@needs_serve
def test_unfinished_messages_count_against_the_budget_and_are_timed(server):
    unfinished = frame(bytes(MAX_BYTES))[:-1]
    with opened(server) as a, opened(server) as b, opened(server) as c, opened(server) as d, opened(server) as small:
        for stream in (a, b, c):
            stream.socket.sendall(unfinished)
        wait_for(lambda: held(server) == 3 * (MAX_BYTES - 1))
        d.socket.sendall(unfinished)
        assert close_of(d).code == 1013 and "max_held_bytes" in close_of(d).reason
        assert ask(small, steps=[[1, 2, 3]] * 1400, output_steps="none")["position"] == 1400
        assert all("transfer_timeout_s" in close_of(stream).reason for stream in (a, b, c))
    with opened(server, "wide") as stream:
        assert ask(stream, steps=[[1, 2, 3]] * 200)["code"] == "too_large"
        assert ask(stream, steps=[[1, 2, 3]])["position"] == 1


@pytest.mark.parametrize("message", [frame(b'{"steps": [[1, 2, 3]]}'), frame(bytes(125), Opcode.PING)], ids=len)
@needs_serve
def test_a_client_that_never_reads_is_held_back_and_then_dropped(server, message):
    def resident():
        text = server.http.get("/metrics").text
        return float(text.partition("\nprocess_resident_memory_bytes ")[2].split()[0]) if "resident" in text else 0

    before, burst = resident(), message * (100_000 // len(message))
    with socket.socket() as deaf, opened(server) as other:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.connect(("127.0.0.1", server.port))
        deaf.sendall(HANDSHAKE % b"wide")
        deaf.settimeout(1)
        with pytest.raises((TimeoutError, ConnectionError)):
            for _ in range(640):
                deaf.sendall(burst)
        assert ask(other, steps=[[1, 2, 3]])["position"] == 1
        assert resident() - before < 8 << 20
        wait_for(lambda: metric(server, "open_streams", kind="websocket") == 1)


def test_a_broken_frame_closes_it(server):
    with opened(server) as stream:
        stream.socket.sendall(Frame(Opcode.TEXT, b"{}").serialize(mask=False))
        assert close_of(stream).code == 1002


def test_a_reload_and_then_a_shutdown(tmp_path, rng):
    steps, model = random_steps(rng, 2), save_model(tmp_path / "net")
    with serve_with_key(model) as server, opened(server) as stream, opened(server) as idle:
        old = ask(stream, steps=steps, return_state=True)["state"]
        save_model(model, seed=1, hidden=256)
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: metric(server, "reloads_total", outcome="ok"))
        assert ask(stream, steps=steps)["code"] == "model_changed"
        assert ask(stream, return_state=True)["state"] == old
        assert ask(stream, state={}, steps=steps)["outputs"] == whole(server, "net", steps)[0]
        if WAY == "app":  # the ASGI server does the stopping
            return

        before = metric(server, "steps_total")
        stream.send(json.dumps({"steps": [[1, 2, 3]] * 4000, "output_steps": "none"}))
        stream.send(json.dumps({"return_state": True}))
        wait_for(lambda: metric(server, "steps_total") > before)
        server.process.terminate()
        assert close_of(idle).code == 1001
        assert json.loads(stream.recv(30)) == {"outputs": None, "position": 4002}
        assert json.loads(stream.recv(30))["state"]["position"] == 4002
        assert close_of(stream).code == 1001
        assert server.process.wait(15) == 0


@needs_serve
def test_a_handshake_may_have_any_head_that_a_request_may(server):
    more = b"Cookie: %s\r\n%sHost:" % (b"x" * 9000, b"".join(b"X-%d: y\r\n" % number for number in range(200)))
    with raw_http.connect(server) as connection:
        connection.send((HANDSHAKE % b"net").replace(b"Host:", more).replace(b"/stream", b"/stream?" + b"q" * 9000))
        reply = connection.reply()
    assert (reply.status_code, reply.headers["sec-websocket-accept"]) == (101, "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=")
