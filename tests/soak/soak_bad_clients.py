"""Huge uploads, gzip bombs, and clients that trickle or never read, beside one that behaves."""

import asyncio
import http.client
import select
import socket
import struct
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import chain, repeat

import numpy as np
import pytest

from tests.soak.criteria import Criteria, memory_mib, scaled
from tests.soak.traffic import Traffic, infer_request, is_right, random_steps
from tests.support.chains import linear
from tests.support.manifests import save_manifest, save_weights
from tests.support.raw_http import RawConnection, post
from tests.support.server import metric, serve, wait_for
from tests.support.zoo import save_gru

MIB, GIB = 1 << 20, 1 << 30
HELD_MIB = 256
CAP_MIB = 2 * HELD_MIB  # the proportion in deploy/kubernetes
TRANSFER_SECONDS = 3
PATIENCE_SECONDS = 30
WIDE = 1000  # outputs a step, so that a small request has a large reply
INFER = "/v1/models/gru/infer"
SPACES = b" " * MIB


class BadConnection(RawConnection):
    def __init__(self, connection):
        super().__init__(connection)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)  # or the kernel would read for it
        self.socket = connection


def answer_to(raw, parts, pause=0.0):
    """Sends `parts` until the server speaks."""
    with suppress(ConnectionError):
        for part in parts:
            raw.send(part)
            if select.select([raw.socket], [], [], pause)[0]:
                break
    reply = raw.reply()
    return f"{reply.status_code} {reply.json().get('code')}"


def open_websocket(raw, model):
    key = "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA=="
    upgrade = f"Host: test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n{key}"
    raw.send(f"GET /v1/models/{model}/stream HTTP/1.1\r\n{upgrade}\r\n\r\n".encode())
    assert raw.reply().status_code == 101


def frame_head(first_byte, length):
    """With a mask of zeros, which leaves the payload as it is."""
    return struct.pack("!BBQI", first_byte, 0xFF, length, 0)


def upload_declared(raw):
    return answer_to(raw, chain([post(INFER, b"", f"Content-Length: {GIB}", length=False)], repeat(SPACES, 1024)))


def upload_chunked(raw):
    head = post(INFER, b"", "Transfer-Encoding: chunked", length=False)
    return answer_to(raw, chain([head], repeat(b"%x\r\n%s\r\n" % (MIB, SPACES), 1024), [b"0\r\n\r\n"]))


def upload_by_websocket(raw):
    open_websocket(raw, "gru")
    with suppress(ConnectionError):
        for opcode in [0x01, *[0x00] * 1022, 0x80]:  # one text message, in fragments
            raw.send(frame_head(opcode, MIB) + SPACES)
            if select.select([raw.socket], [], [], 0)[0]:
                break
    opcode, _, code = struct.unpack("!BBH", raw.incoming.read(4))
    return f"close {code}" if opcode == 0x88 else "answered"


@cache
def gzip_bomb():
    """A valid file of about 1 MB that holds 1 GB. After a full flush, each megabyte packs to the same bytes."""
    packer, checksum = zlib.compressobj(9, wbits=-15), 0
    block = packer.compress(SPACES) + packer.flush(zlib.Z_FULL_FLUSH)
    for _ in range(1024):
        checksum = zlib.crc32(SPACES, checksum)
    return b"\x1f\x8b\x08" + bytes(7) + block * 1024 + packer.flush() + struct.pack("<II", checksum, GIB)


def send_bomb(raw):
    return answer_to(raw, [post(INFER, gzip_bomb(), "Content-Encoding: gzip")])


def trickle(raw, start, rest):
    return answer_to(raw, chain([start], repeat(rest, 5 * PATIENCE_SECONDS)), pause=0.2)


def trickle_head(raw):
    return trickle(raw, f"POST {INFER} HTTP/1.1\r\nX-Slow: ".encode(), b"a")


def trickle_body(raw):
    return trickle(raw, post(INFER, b"", "Content-Length: 100000", length=False), b" ")


def never_read_a_large_reply(raw):
    """About 25 MB. It reads only when the time is long past, to learn what became of the reply."""
    raw.send(infer_request("wide", [np.ones((2000, 1))]))
    assert select.select([raw.socket], [], [], PATIENCE_SECONDS)[0]
    time.sleep(3 * TRANSFER_SECONDS)
    reply = http.client.HTTPResponse(raw.socket)
    try:
        reply.begin()
        reply.read()
    except (ConnectionError, http.client.IncompleteRead):
        return "dropped"
    return "503 overloaded" if reply.status == 503 else f"kept, with status {reply.status}"


def send_until_dropped(raw, message):
    try:
        for _ in range(GIB // len(message)):
            raw.send(message)
    except ConnectionError:
        return "dropped"
    return "kept"


def never_read_and_keep_asking(raw):
    return send_until_dropped(raw, infer_request("wide", [np.ones((20, 1))]) * 100)


def never_read_a_websocket(raw):
    open_websocket(raw, "wide")
    chunk = b'{"steps": [%s]}' % b",".join([b"[1]"] * 20)
    return send_until_dropped(raw, (b"\x81%c\0\0\0\0%s" % (0x80 | len(chunk), chunk)) * 100)


# The client, how many there are, what at least one must meet, and what the others may meet while memory is full.
CASES = [
    (upload_declared, 8, "413 too_large", None),
    (upload_chunked, 8, "413 too_large", "503 overloaded"),
    (upload_by_websocket, 8, "close 1009", "close 1013"),
    (send_bomb, 32, "413 too_large", "503 overloaded"),
    (trickle_head, 200, "408 request_timeout", None),
    (trickle_body, 200, "408 request_timeout", None),
    (never_read_a_large_reply, 32, "dropped", "503 overloaded"),
    (never_read_and_keep_asking, 32, "dropped", None),
    (never_read_a_websocket, 32, "dropped", None),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    wide = linear(np.random.default_rng(0), 1, WIDE)
    save_weights(root / "wide/net.safetensors", fc=wide)
    save_manifest(root / "wide", "linear:fc")
    return root, save_gru(root / "gru")


@pytest.mark.parametrize(("client", "count", "usual", "when_full"), CASES, ids=[case[0].__name__ for case in CASES])
def test_bad_clients(models, rng, client, count, usual, when_full):
    (root, reference), steps, count = models, random_steps(rng, 10, 3), scaled(count, 4)
    flags = ["--threads", 1, "--max-held-bytes", HELD_MIB * MIB]
    if client.__name__.startswith(("trickle", "never")):  # the rest must be stopped by their size, not by the clock
        flags += ["--transfer-timeout-s", TRANSFER_SECONDS]
    gzip_bomb()

    def misbehave(_):
        with socket.create_connection(("127.0.0.1", server.port), PATIENCE_SECONDS) as connection:
            raw = BadConnection(connection)
            try:
                return client(raw)
            except TimeoutError:
                return "left hanging"
            finally:
                raw.incoming.close()

    with serve(root, *flags) as server, Criteria(f"{count} clients at once: {client.__name__}") as criteria:
        idle, good = memory_mib(server), Traffic(server, [infer_request("gru", [steps])])
        with ThreadPoolExecutor(1 + count) as threads:
            behaving = threads.submit(asyncio.run, good.closed_loop(1, pause=0.01))
            try:
                wait_for(lambda: good.replies)
                started, outcomes = time.monotonic(), Counter()
                while (seconds := time.monotonic() - started) < 2:  # for the good client to meet even brief ones
                    outcomes.update(threads.map(misbehave, range(count)))
            finally:
                good.stopped = True
        behaving.result()
        with suppress(AssertionError):
            wait_for(lambda: metric(server, "connections") == 1 and metric(server, "held_bytes") == 0, 10)

        expected, peak = reference.run([steps]), memory_mib(server, "VmHWM")
        unserved = good.count(lambda reply: reply.status != 200 or not is_right(reply.body, expected))
        left = metric(server, "connections") - 1, metric(server, "held_bytes")
        criteria.require(
            usual in outcomes and outcomes.keys() <= {usual, when_full}, f"in {seconds:.1f} s: {dict(outcomes)}"
        )
        criteria.require(peak <= CAP_MIB, f"memory: {idle:.0f} MiB idle, {peak:.0f} at most (cap {CAP_MIB})")
        criteria.require(unserved == 0, f"the good client: {good.outcomes()}; {unserved} failed or wrong")
        criteria.require_at_full_length(
            good.latency_ms(100) < 1000,
            f"its latency: p50 {good.latency_ms(50):.1f} ms, longest {good.latency_ms(100):.0f} (under 1000)",
        )
        criteria.require(left == (0, 0), "left over: {:.0f} connections, {:.0f} bytes".format(*left))
        criteria.require_health(server)
