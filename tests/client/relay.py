"""A proxy on loopback that fails as it is told to."""

import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

LOSE_REQUEST, LOSE_REPLY, CUT_REPLY, STALL = "lose the request", "lose the reply", "cut the reply", "stall"


class _Handler(BaseHTTPRequestHandler):
    def relay(self):
        relay = self.server
        relay.arrivals.append(time.monotonic())
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        fault = relay.faults.popleft() if relay.faults else None
        if isinstance(fault, tuple):
            return self.reply(*fault)
        if fault == LOSE_REQUEST:
            return None
        try:
            reply = relay.choose().http.request(self.command, self.path, content=body, headers=dict(self.headers))
        except httpx.TransportError:
            return self.reply(502, {}, b"<html>Bad Gateway</html>")
        if fault == STALL:
            return self.rfile.read(1)  # until the client hangs up
        if fault != LOSE_REPLY:
            self.reply(reply.status_code, reply.headers, reply.content[: -1 if fault == CUT_REPLY else None])
        return None

    def reply(self, status, headers, body):
        with suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = relay


@contextmanager
def run_relay(choose):
    """`choose()` gives the server for a request. Each request takes the next of `faults`, if there is one:
    a constant above, None, or a reply as (status, headers, body)."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as relay:
        relay.choose, relay.faults, relay.arrivals = choose, deque(), []
        relay.url = f"http://127.0.0.1:{relay.server_port}"
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
