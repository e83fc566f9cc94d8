"""A real Valkey or Redis server on a loopback port."""

import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress

import pytest

from tests.support.server import free_port, wait_for


class Valkey:
    def __init__(self, folder, options, password):
        program = shutil.which("valkey-server") or shutil.which("redis-server")
        if program is None:
            pytest.skip("the shared stream store is not tested: install valkey-server or redis-server")
        self._library = pytest.importorskip("valkey", reason="the shared stream store needs rnnserve[valkey]")
        self.port = free_port()
        self.url = f"valkey://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self.client = self._library.Valkey("127.0.0.1", self.port, password=password)
        self._command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--dir", folder, "--save", ""]
        self._command += [*options, *(["--requirepass", password] if password else [])]

    def start(self):
        """Also after `stop`: the port and the files are the same."""
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_for(self._answers)

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        self.process.wait()
        self.client.close()

    def _answers(self):
        assert self.process.poll() is None, f"{self._command[0]} did not start"
        with suppress(self._library.ConnectionError):
            return self.client.ping()


@contextmanager
def run_valkey(*options, password=None):
    """Yields once it answers. It saves nothing unless `options` say so."""
    with tempfile.TemporaryDirectory() as folder:
        valkey = Valkey(folder, options, password)
        try:
            valkey.start()
            yield valkey
        finally:
            valkey.stop()
