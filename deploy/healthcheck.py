"""The image's health check: exits 0 if the server in this container is ready.

Usage: healthcheck.py [PID]. The address comes from the flags of that process (1 by default), else from the
RNNSERVE_* variables. It imports only the standard library, since it runs every few seconds.
"""

import os
import ssl
import sys
from argparse import ArgumentParser, Namespace
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path

_TIMEOUT_S = 4


def read_address(pid: str) -> Namespace:
    words = os.fsdecode(Path("/proc", pid, "cmdline").read_bytes()).split("\0")
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--host", default=os.environ.get("RNNSERVE_HOST") or "127.0.0.1")
    parser.add_argument("--port", default=os.environ.get("RNNSERVE_PORT") or "8000", type=int)
    parser.add_argument("--tls-cert", default=os.environ.get("RNNSERVE_TLS_CERT"))
    return parser.parse_known_args(words[words.index("serve") :] if "serve" in words else [])[0]


def connect(address: Namespace) -> HTTPConnection:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host)
    if not address.tls_cert:
        return HTTPConnection(host, address.port, timeout=_TIMEOUT_S)
    # The certificate is for the public name, and nothing secret is sent: probes need no API key.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return HTTPSConnection(host, address.port, timeout=_TIMEOUT_S, context=context)


def main(pid: str = "1") -> str | None:
    """Why the server is not ready, if it is not."""
    connection = connect(read_address(pid))
    try:
        connection.request("GET", "/health/ready")
        reply = connection.getresponse()
        return None if reply.status == 200 else f"{reply.status} {reply.read(500).decode(errors='replace')}"
    except (OSError, HTTPException) as error:
        return f"no answer on {connection.host}:{connection.port}: {error}"


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
