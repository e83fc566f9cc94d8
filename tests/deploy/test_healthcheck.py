"""The image's health check, against real servers."""

import os
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import serve, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

SCRIPT = Path(__file__).parents[2] / "deploy/healthcheck.py"


def check(pid, **variables):
    command = [sys.executable, SCRIPT, str(pid)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=60)


def test_it_is_healthy_only_while_the_server_is_ready():
    with serve("--shutdown-delay-s", 60) as server:
        port = {"RNNSERVE_PORT": str(server.port)}
        assert check(server.process.pid).returncode == 0
        assert check(os.getpid(), **port).returncode == 0
        server.process.terminate()
        wait_for(lambda: server.http.get("/health/ready").status_code == 503)
        draining = check(server.process.pid)
        assert draining.returncode == 1 and "shutting down" in draining.stderr
    stopped = check(os.getpid(), **port)
    assert stopped.returncode == 1 and stopped.stderr.startswith("no answer")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_and_an_api_key(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    options = {"env": {"RNNSERVE_API_KEY": "sesame"}, "tls": ssl.create_default_context(cafile=cert)}
    with serve(f"--tls-cert={cert}", "--tls-key", key, **options) as server:
        assert check(server.process.pid).returncode == 0
        assert check(os.getpid(), RNNSERVE_PORT=str(server.port), RNNSERVE_TLS_CERT=str(cert)).returncode == 0
