"""Retries, errors that are not the server's, the API key and TLS."""

import asyncio
import shutil
import socket
import ssl
import subprocess
import time
from email.utils import formatdate

import pytest

import rnnserve
from tests.client.relay import CUT_REPLY, LOSE_REPLY
from tests.support.server import metric, serve, wait_for

STEPS = [[[0.1, 0.2, 0.3]]]
OVERLOADED = b'{"error": "the queue is full", "code": "overloaded"}'


def test_passing_failures_are_retried_no_sooner_than_asked(connect, relay, local):
    relay.faults += [(503, {"retry-after": "1"}, OVERLOADED), (502, {"retry-after": "soon"}, b""), CUT_REPLY]
    with connect(relay.url) as client:
        assert client.run("gru", STEPS).final_states == local["gru"].run(STEPS).final_states
    assert len(relay.arrivals) == 4 and relay.arrivals[1] - relay.arrivals[0] >= 1


@pytest.mark.parametrize(
    "fault, kind, code, tries",
    [
        ((503, {}, OVERLOADED), rnnserve.UnavailableError, "overloaded", 2),
        ((429, {}, b"slow down"), rnnserve.UnavailableError, "overloaded", 2),
        (LOSE_REPLY, rnnserve.UnavailableError, "unavailable", 2),
        ((503, {"retry-after": "3600"}, OVERLOADED), rnnserve.UnavailableError, "overloaded", 1),
        ((503, {"retry-after": formatdate(time.time() + 86400)}, b""), rnnserve.UnavailableError, "unavailable", 1),
        ((413, {}, b"<html>too large</html>"), rnnserve.InputError, "too_large", 1),
        ((500, {}, b'{"error": "a bug", "code": "internal"}'), rnnserve.Error, "internal", 1),
        ((301, {"location": "/elsewhere"}, b"[]"), rnnserve.Error, "bad_reply", 1),
        ((200, {}, b"<html>Welcome</html>"), rnnserve.Error, "bad_reply", 1),
    ],
)
def test_retries_are_bounded_and_end_in_a_typed_error(connect, relay, fault, kind, code, tries):
    relay.faults += [fault] * 3
    with connect(relay.url, retries=1) as client, pytest.raises(rnnserve.Error) as raised:
        client.run("gru", STEPS)
    assert (raised.type, raised.value.code, len(relay.arrivals)) == (kind, code, tries)


def test_a_server_that_is_down_is_named(connect):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with connect(url, retries=0) as client, pytest.raises(rnnserve.UnavailableError, match=url):
            client.models()


@pytest.mark.parametrize(
    "url, options, words",
    [
        ("127.0.0.1:8000", {}, "URL"),
        ("http://127.0.0.1", {"api_key": "s3\ncret"}, "printable"),
        ("https://127.0.0.1", {"ca": __file__}, "PEM"),
        ("https://127.0.0.1", {"ca": False}, "PEM"),
    ],
)
def test_bad_options_are_refused_at_once(url, options, words):
    with pytest.raises(rnnserve.InputError, match=words) as raised:
        rnnserve.Client(url, **options)
    assert "cret" not in str(raised.value)


@pytest.fixture(scope="module")
def guarded(zoo, tmp_path_factory):
    """A server with a key and a certificate of its own, and that certificate."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    folder = tmp_path_factory.mktemp("tls")
    cert, key = folder / "cert.pem", folder / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    options = {"env": {"RNNSERVE_API_KEY": "s3cret"}, "tls": ssl.create_default_context(cafile=cert)}
    with serve(zoo[0] / "gru", "--tls-cert", cert, "--tls-key", key, **options) as running:
        yield running.url, cert


def test_a_private_authority_and_a_key(connect, guarded, monkeypatch):
    url, cert = guarded

    def outcome(**options):
        with connect(url, **options) as client:
            try:
                return client.run("gru", STEPS).final_states[0].position
            except rnnserve.Error as error:
                return error.code

    monkeypatch.delenv("RNNSERVE_API_KEY", raising=False)
    assert outcome(api_key="s3cret") == "untrusted_certificate"
    assert outcome(ca=cert) == "unauthorized"
    assert outcome(ca=cert, api_key="s3cret") == 1
    monkeypatch.setenv("RNNSERVE_API_KEY", "s3cret\n")
    assert outcome(ca=ssl.create_default_context(cafile=cert)) == 1
    assert outcome(ca=str(cert), api_key="wrong") == outcome(ca=cert, api_key="") == "unauthorized"


def test_concurrent_calls_share_a_bounded_set_of_connections_which_close_ends(server):
    before = metric(server, "connections")

    async def crowd():
        async with rnnserve.AsyncClient(server.url) as client:
            await asyncio.gather(*(client.run("gru", STEPS) for _ in range(150)))
            assert 1 < metric(server, "connections") - before <= 100
        wait_for(lambda: metric(server, "connections") <= before)
        with pytest.raises(RuntimeError, match="closed"):
            await client.run("gru", STEPS)

    asyncio.run(crowd())
