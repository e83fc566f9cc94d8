"""A real `rnnserve serve` process on a loopback port."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

RNNSERVE = [sys.executable, "-m", "rnnserve"]


@dataclass
class Server:
    url: str
    port: int
    process: subprocess.Popen
    http: httpx.Client
    log_path: Path

    def log(self):
        return self.log_path.read_text()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_cli(*arguments, env=None, cwd=None):
    return subprocess.run(
        [*RNNSERVE, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | (env or {}),
        cwd=cwd,
    )


@contextmanager
def serve(*arguments, env=None, port=None):
    """Yields once the server is ready; ends it afterwards."""
    port = port or free_port()
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder, httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
        log_path = Path(folder, "server.log")
        with log_path.open("w") as log:
            process = subprocess.Popen(
                [*RNNSERVE, "serve", *map(str, arguments), "--port", str(port)],
                stdout=log,
                stderr=log,
                env=os.environ | {"RNNSERVE_DEVICE": "cpu"} | (env or {}),
            )
        try:
            _wait_until_ready(http, process, log_path)
            yield Server(url, port, process, http, log_path)
        finally:
            process.kill()
            process.wait()


def _wait_until_ready(http, process, log_path):
    deadline = time.monotonic() + 90
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if http.get("/health/ready").status_code == 200:
                return
        except httpx.TransportError:
            pass
        time.sleep(0.05)
    raise AssertionError(f"the server did not become ready:\n{log_path.read_text()}")
