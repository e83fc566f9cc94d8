"""HTTP/1.1 as clients really send it, and the limits on a request and a connection."""

import gzip
import json
import zlib
from contextlib import ExitStack

import numpy as np
import pytest

from tests.support.raw_http import connect, post
from tests.support.server import WAY, assert_refused, metric, needs_one_process, needs_serve, serve, stopped, wait_for
from tests.support.zoo import save_gru, save_zoo

INFER = "/v1/models/gru/infer"
STEP = [0.1, 0.2, 0.3]
LIMITS = {
    "max_body_bytes": 2_000_000,
    "max_held_bytes": 4_000_000,
    "max_sequences": 50,
    "max_steps": 5000,
    "max_reversed_steps": 30,
    "max_request_work": 4_000_000,
    "max_reply_bytes": 60_000,
}


def body(steps=1, sequences=1, **fields):
    return json.dumps({"sequences": [[STEP] * steps] * sequences, **fields}).encode()


def chunked(*parts):
    return b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (*parts, b""))


def position(reply):
    return reply.json()["final_states"][0]["position"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    save_zoo(folder)
    with serve(folder, env={f"RNNSERVE_{name.upper()}": str(value) for name, value in LIMITS.items()}) as running:
        yield running
        wait_for(lambda: metric(running, "held_bytes") == 0)
        assert "Traceback" not in running.log()


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_gru(folder / "gru", hidden=64)
    with serve(folder, "--transfer-timeout-s", 1, "--idle-timeout-s", 2, "--max-connections", 6) as running:
        yield running


def test_concurrent_requests_share_a_batch(server):
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(server)) for _ in range(20)]
        for connection in connections:
            connection.send(post(INFER, body()))
            assert connection.reply().status_code == 200
        before = metric(server, "batches_total")
        with stopped(server):
            for steps, connection in enumerate(connections, 1):
                connection.send(post(INFER, body(steps)))
        assert [position(connection.reply()) for connection in connections] == list(range(1, 21))
    assert metric(server, "batches_total") - before <= 3


def test_pipelined_requests_are_answered_in_order(server):
    with connect(server) as connection:
        connection.send(post(INFER, body(900)) + post(INFER, b"{") + post(INFER, body(2)))
        replies = [connection.reply() for _ in range(3)]
    assert (position(replies[0]), replies[1].status_code, position(replies[2])) == (900, 400, 2)


def test_a_chunked_body_sent_a_byte_at_a_time(server):
    request = post(INFER, chunked(body(3)[:9], body(3)[9:]), "Transfer-Encoding: chunked", length=False)
    with connect(server) as connection:
        for byte in request:
            connection.send(bytes([byte]))
        assert position(connection.reply()) == 3


def test_expect_continue(server):
    with connect(server) as connection:
        connection.send(post(INFER, body(2), "Expect: 100-continue").removesuffix(body(2)))
        assert connection.reply().status_code == 100
        connection.send(body(2))
        assert position(connection.reply()) == 2


@pytest.mark.parametrize("steps", [2, 900])
@needs_serve
def test_an_offer_of_http2_is_declined_and_the_request_served(server, steps):
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
    padded = body(steps) + b" " * (steps * 1000)
    with connect(server) as connection:
        for _ in range(2):
            connection.send(post(INFER, padded, *offer))
            assert position(connection.reply()) == steps


@pytest.mark.parametrize(
    "request_bytes", [post(INFER, body(), "Connection: close"), post(INFER, body()).replace(b"HTTP/1.1", b"HTTP/1.0")]
)
def test_a_client_that_wants_one_reply(server, request_bytes):
    with connect(server) as connection:
        connection.send(request_bytes)
        assert position(connection.reply()) == 1
        assert connection.is_closed()


@needs_serve
def test_many_pipelined_offers_of_http2(server):
    with connect(server) as connection:
        connection.send(b"GET /health/live HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n" * 600)
        assert [connection.reply().status_code for _ in range(600)] == [200] * 600


@pytest.mark.parametrize("path", ["/health/live", "/health/ready", "/v1/models"])
def test_head_gives_the_headers_alone(server, path):
    reply = server.http.head(path)
    assert (reply.status_code, reply.content) == (200, b"")
    assert int(reply.headers["content-length"]) == len(server.http.get(path).content)


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"\x16\x03\x01\x02\x00\x01\r\n\r\n",
        post(INFER, b"", "Content-Length: -1", length=False),
        post(INFER, b"{}", "Content-Length: 3"),
        post(INFER, chunked(b"{}"), "Transfer-Encoding: chunked"),
        post(INFER, b"zz\r\n", "Transfer-Encoding: chunked", length=False),
        b"GET http://[ HTTP/1.1\r\n\r\n",
    ],
)
@needs_serve
def test_broken_http_is_malformed_and_ends_the_connection(server, request_bytes):
    with connect(server) as connection:
        connection.send(request_bytes)
        assert_refused(connection.reply(), 400, "malformed")
        assert connection.is_closed()


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (post(INFER, b"", "Content-Length: 1000000000", length=False), "max_body_bytes"),
        (post("/nowhere", b"", "Content-Length: 1000000000", "Expect: 100-continue", length=False), "max_body_bytes"),
        (post(INFER, b"fffffff\r\n" + b" " * 2_100_000, "Transfer-Encoding: chunked", length=False), "max_body_bytes"),
        (b"GET /x HTTP/1.1\r\nEndless: " + b"x" * 1_000_000, "headers"),
        (b"GET /x HTTP/1.1\r\nWhole: " + b"x" * 70_000 + b"\r\n\r\n", "headers"),
        (b"GET /x HTTP/1.1\r\n" + b"".join(b"%d:\r\n" % number for number in range(300)), "256 headers"),
        (b"GET /" + b"x" * 1_000_000, "headers"),
        (post(INFER, b"0\r\nEndless: " + b"x" * 1_000_000, "Transfer-Encoding: chunked", length=False), "headers"),
    ],
    ids=["declared", "expected", "chunked", "header", "whole head", "many headers", "url", "trailer"],
)
def test_too_much_is_refused_before_it_has_all_come(server, start, words):
    if WAY == "app" and words != "max_body_bytes":
        pytest.skip("the ASGI server reads the head")
    with connect(server) as connection:
        connection.send(start)
        assert_refused(connection.reply(), 413, "too_large", words)


@pytest.mark.parametrize(
    ("name", "within", "beyond", "limit"),
    [
        ("gru", body(1, 50), body(1, 51), "max_sequences"),
        ("gru", body(1, 50), body(1, 9000), "max_sequences"),
        ("gru", body(), body(**{f"key{index}": 0 for index in range(1100)}), "more entries"),
        ("gru", body(2500, 2, output_steps="last"), body(2501, 2, output_steps="last"), "max_steps"),
        ("both-ways", body(30), body(31), "max_reversed_steps"),
        ("stack", body(2000, output_steps="last"), body(4900, output_steps="last"), "max_request_work"),
        ("gru", body(1100, output_steps="last"), body(1100), "max_reply_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_past_a_limit_is_told_which(server, name, within, beyond, limit):
    assert_refused(server.http.post(f"/v1/models/{name}/infer", content=beyond), 413, "too_large", limit)
    assert server.http.post(f"/v1/models/{name}/infer", content=within).status_code == 200


def test_a_compressed_body_counts_at_its_inflated_size(server):
    bomb = gzip.compress(body() + b" " * 3_000_000)
    reply = server.http.post(INFER, content=bomb, headers={"content-encoding": "gzip"})
    assert_refused(reply, 413, "too_large", "max_body_bytes")


def test_uploads_together_are_bounded_and_leave_room_for_small_requests(server):
    large = post(INFER, body() + b" " * 1_900_000)
    with connect(server) as first, connect(server) as second:
        first.send(large[:-1])
        wait_for(lambda: metric(server, "held_bytes") > 1_900_000)
        second.send(large[:-1])
        refusal = second.reply()
        assert_refused(refusal, 503, "overloaded", "max_held_bytes")
        assert refusal.headers["retry-after"] == "1"
        assert position(server.http.post(INFER, content=body())) == 1
        first.send(large[-1:])
        assert position(first.reply()) == 1


@pytest.mark.parametrize("cut", [pytest.param(10, marks=needs_serve), -1])
def test_a_request_that_stalls_is_a_408(impatient, cut):
    with connect(impatient) as connection:
        connection.send(post(INFER, body())[:cut])
        assert_refused(connection.reply(), 408, "request_timeout", "transfer_timeout_s")


def test_headers_and_then_silence_are_a_408(impatient):
    with connect(impatient) as connection:
        connection.send(post(INFER, body()).partition(b"\r\n\r\n")[0] + b"\r\n\r\n")
        assert_refused(connection.reply(), 408, "request_timeout", "transfer_timeout_s")


@needs_serve
def test_an_idle_connection_is_closed(impatient):
    with connect(impatient) as connection:
        assert connection.is_closed()


def test_a_client_that_never_reads_is_dropped(impatient):
    sequences = np.random.default_rng(0).integers(0, 3, (1, 30_000, 3)).tolist()
    before = metric(impatient, "requests_total", code="ok")
    with connect(impatient) as connection:
        connection.send(post(INFER, json.dumps({"sequences": sequences}).encode()))
        wait_for(lambda: metric(impatient, "requests_total", code="ok") > before)
        wait_for(lambda: metric(impatient, "held_bytes") == 0)
        with pytest.raises((ConnectionError, ValueError)):
            connection.reply().json()


@needs_serve
def test_beyond_max_connections_only_probes_and_metrics_are_answered(impatient):
    with ExitStack() as stack:
        for _ in range(6):  # each is counted by the time that it is answered
            (idle := stack.enter_context(connect(impatient))).send(b"GET /health/live HTTP/1.1\r\n\r\n")
            idle.reply()
        extra, probe, scraper = [stack.enter_context(connect(impatient)) for _ in range(3)]
        extra.send(post(INFER, body()))
        probe.send(b"GET /health/ready HTTP/1.1\r\n\r\n")
        scraper.send(b"GET /metrics HTTP/1.1\r\n\r\n")
        assert_refused(extra.reply(), 503, "overloaded", "max_connections")
        assert "rnnserve_connections" in scraper.reply().text
        assert probe.reply().status_code == 200
    wait_for(lambda: impatient.http.post(INFER, content=body()).status_code == 200)


@needs_one_process
def test_pipelined_requests_take_turns_with_other_connections(server):
    """One connection advances a stream that the other reads, so its position shows the order."""
    path, chunk = "/v1/models/gru/streams/turns", json.dumps({"steps": [STEP], "position": 0}).encode()
    server.http.put(path).raise_for_status()
    with connect(server) as greedy, connect(server) as other:
        for connection in (greedy, other):
            connection.send(b"GET /health/live HTTP/1.1\r\n\r\n")
            connection.reply()
        with stopped(server):
            greedy.send(f"GET {path} HTTP/1.1\r\n\r\n".encode() * 100)
            other.send(post(path, chunk))
        positions = [greedy.reply().json()["state"]["position"] for _ in range(100)]
    assert positions[20:] == [1] * 80


@needs_serve
def test_pipelined_requests_count_as_held(server):
    with connect(server) as connection:
        with stopped(server):
            connection.send(b"GET /x HTTP/1.1\r\n\r\n" * 3000)
        refusal = next(reply for reply in (connection.reply() for _ in range(3000)) if reply.status_code != 404)
    assert_refused(refusal, 503, "overloaded", "max_held_bytes")


@pytest.mark.parametrize("path", ["/health/live", "/v2/health/ready", "/docs"])
def test_a_route_that_needs_no_key_neither_keeps_nor_inflates_a_body(server, path):
    request = post(path, b"x" * 1_900_000, "Content-Encoding: gzip").replace(b"POST", b"GET")
    with connect(server) as first, connect(server) as second:  # more than max_held_bytes has room for
        for part in (request[:-1], request[-1:]):
            first.send(part)
            second.send(part)
        assert (first.reply().status_code, second.reply().status_code) == (200, 200)


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_a_compressed_body_of_many_pieces(server, compress):
    noise = np.random.default_rng(0).choice(list(b" \t\r\n"), 1_500_000).astype(np.uint8).tobytes()
    packed = compress(noise + body(3), 1)

    def send(content):
        return server.http.post(INFER, content=content, headers={"content-encoding": "gzip"})

    assert position(send(packed)) == 3
    for broken in (packed[:-1], packed[:300_000], packed + b"x", packed[:-4] + b"xxxx"):
        assert_refused(send(broken), 400, "malformed", "compressed")


@pytest.mark.parametrize("spaces", [0, 1_500_000])
def test_a_gzip_body_of_several_members(server, spaces):
    noise = np.random.default_rng(0).choice(list(b" \t\r\n"), spaces).astype(np.uint8).tobytes()
    packed = b"".join(gzip.compress(part, 1) for part in (body(3)[:9], b"", noise.join([body(3)[9:-1], b""]), b"}"))
    headers = {"content-encoding": "gzip"}
    assert position(server.http.post(INFER, content=packed, headers=headers)) == 3
    assert_refused(server.http.post(INFER, content=packed[:-1], headers=headers), 400, "malformed", "cut short")
    endless = packed + gzip.compress(b"") * 5000
    assert_refused(server.http.post(INFER, content=endless, headers=headers), 413, "too_large", "members")


@needs_serve
def test_the_heads_of_pipelined_requests_count_as_held(server):
    request = b"GET /x HTTP/1.1\r\n" + b"".join(b"%d:\r\n" % number for number in range(250)) + b"\r\n"
    with connect(server) as first, connect(server) as second, connect(server) as third:
        with stopped(server):
            for connection in (first, second, third):
                connection.send(request * 60)
        refusals = (reply for each in (first, second, third) for reply in (each.reply() for _ in range(60)))
        assert_refused(
            next(reply for reply in refusals if reply.status_code != 404), 503, "overloaded", "max_held_bytes"
        )


def test_a_head_that_repeats_frames_each_body_by_its_own_length(server):
    def known():
        connection = stack.enter_context(connect(server))
        for steps in (1, 2, 30, 1):
            connection.send(post(INFER, body(steps)))
            assert position(connection.reply()) == steps
        return connection

    with ExitStack() as stack:
        connection, whole = known(), post(INFER, body(3))
        connection.send(whole + post(INFER, body(4)))
        assert [position(connection.reply()) for _ in range(2)] == [3, 4]
        # A body that is itself a request is still a body.
        connection.send(post(INFER, whole).removesuffix(whole))
        wait_for(lambda: server.http.get("/health/live"))
        connection.send(whole)
        assert_refused(connection.reply(), 400, "malformed", "not valid JSON")
        connection.send(whole.replace(b"test", b"test\r\nOrigin: http://other.test"))
        assert_refused(connection.reply(), 403, "forbidden")
        for spoiled in (b"+", b"-", b"0x", b"1 "):
            connection = known()
            connection.send(whole.replace(b"Length: ", b"Length: " + spoiled))
            assert connection.reply().status_code == 400


@needs_serve
def test_a_head_that_repeats_is_held_to_the_limit_on_a_body(tmp_path):
    save_gru(tmp_path / "gru")
    with serve(tmp_path, "--max-body-bytes", 100) as small, connect(small) as connection:
        ids = set()
        for _ in range(4):
            connection.send(post(INFER, body()))
            ids.add(connection.reply().headers["x-request-id"])
        connection.send(post(INFER, body(9)))
        assert_refused(connection.reply(), 413, "too_large", "max_body_bytes")
        assert len(ids) == metric(small, "requests_total", code="ok") == metric(small, "queue_seconds_count") == 4
