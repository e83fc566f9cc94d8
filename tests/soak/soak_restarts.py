"""Two replicas are restarted in turn, behind HAProxy as deploy/ sets it up, with their streams in Valkey."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event
from unittest.mock import patch

import httpx
import numpy as np
import pytest

from rnnserve import AsyncClient, Client, Error
from rnnserve.client.transport import Attempts
from tests.soak.criteria import Criteria, scaled
from tests.soak.traffic import TOLERANCE, random_steps
from tests.support.server import free_port, metric, serve, wait_for
from tests.support.valkey import run_valkey
from tests.support.zoo import save_gru

PROXY_CONFIG = Path(__file__).parents[2] / "deploy/compose/haproxy.cfg"
INPUTS, ASYNC_USERS, PAUSE_SECONDS = 3, 8, 0.02
SHUTDOWN_DELAY_SECONDS = 3  # HAProxy takes two checks, a second apart, to notice


@contextmanager
def run_proxy(folder, replica_ports):
    """Only Docker's name service is replaced, with fixed addresses. gRPC's listener is left out."""
    config = re.sub(r"^(resolvers|listen grpc).*\n( +.*\n)+", "", PROXY_CONFIG.read_text(), flags=re.MULTILINE)
    servers = "\n".join(f"    server replica{port} 127.0.0.1:{port}" for port in replica_ports)
    config, replaced = re.subn(r"^ +server-template .*", servers, config, flags=re.MULTILINE)
    assert replaced == 1 and "nameserver" not in config and "${LISTEN" in config
    (folder / "haproxy.cfg").write_text(config)
    address = f"127.0.0.1:{free_port()}"

    def answers():
        assert process.poll() is None, (folder / "haproxy.log").read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{address}/health/ready", trust_env=False).is_success

    with (folder / "haproxy.log").open("w") as log:
        command = [find_program("haproxy"), "-db", "-f", folder / "haproxy.cfg"]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"LISTEN": address})
    try:
        wait_for(answers)
        yield f"http://{address}"
    finally:
        process.kill()
        process.wait()


def find_program(*names):
    """A soak that is skipped would show nothing, so this fails."""
    found = [shutil.which(name) or shutil.which(name, path="/usr/sbin") for name in names]
    return next(filter(None, found), None) or pytest.fail(f"install {' or '.join(names)}", pytrace=False)


class User:
    """Sends each chunk to a stream, and also to `infer` with the state that it carries itself."""

    def __init__(self, seed):
        self._rng = np.random.default_rng(seed)
        self.chunks, self.streamed, self.inferred = [], [], []
        self.carried = self.final_state = self.failure = None

    def run(self, url, done):
        try:
            with Client(url) as client, client.stream("gru") as stream:
                while not done.wait(PAUSE_SECONDS):
                    steps = self._next_chunk()
                    self._keep(stream.send(steps), client.run("gru", [steps], initial_states=self.carried))
                self.final_state = stream.state()
        except Error as error:
            self.failure = f"{error.code}: {error}"

    async def run_async(self, url, done):
        try:
            async with AsyncClient(url) as client, await client.stream("gru") as stream:
                while not done.is_set():
                    steps = self._next_chunk()
                    self._keep(await stream.send(steps), await client.run("gru", [steps], initial_states=self.carried))
                    await asyncio.sleep(PAUSE_SECONDS)
                self.final_state = await stream.state()
        except Error as error:
            self.failure = f"{error.code}: {error}"

    def _next_chunk(self):
        self.chunks.append(random_steps(self._rng, self._rng.integers(1, 4), INPUTS))
        return self.chunks[-1]

    def _keep(self, outputs, result):
        self.streamed.append(outputs)
        self.inferred.append(result.outputs[0])
        self.carried = result.final_states


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_rolling_restart(tmp_path, stop):
    """SIGKILL cuts requests off, which is what makes the clients retry."""
    find_program("valkey-server", "redis-server")
    reference, ports = save_gru(tmp_path / "gru", inputs=INPUTS, hidden=16), [free_port(), free_port()]
    users, done, rounds = [User(seed) for seed in range(1 + ASYNC_USERS)], Event(), scaled(3, 1)
    exits, logs = [], []

    def start(port):
        flags = ["--threads", 1, "--stream-store", valkey.url, "--shutdown-delay-s", SHUTDOWN_DELAY_SECONDS]
        return stack.enter_context(serve(tmp_path / "gru", *flags, port=port))

    def wait_until_in_use(replica):
        wait_for(lambda: metric(replica, "steps_total") > 100 or any(user.failure for user in users))

    async def run_async_users():
        await asyncio.gather(*(user.run_async(url, done) for user in users[1:]))

    with ExitStack() as stack, Criteria(f"{2 * rounds} restarts by {stop.name}, under load") as criteria:
        retry = stack.enter_context(
            patch.object(Attempts, "pause_after", autospec=True, side_effect=Attempts.pause_after)
        )
        valkey = stack.enter_context(run_valkey())
        replicas = [start(port) for port in ports]
        url = stack.enter_context(run_proxy(tmp_path, ports))
        with ThreadPoolExecutor(2) as threads:
            running = [threads.submit(users[0].run, url, done), threads.submit(asyncio.run, run_async_users())]
            try:
                for index in [0, 1] * rounds:
                    for replica in replicas:
                        wait_until_in_use(replica)
                    time.sleep(scaled(3, 0))
                    if stop == signal.SIGKILL:  # so that it dies with requests in it
                        replicas[index].process.send_signal(signal.SIGSTOP)
                        time.sleep(0.5)
                    replicas[index].process.send_signal(stop)
                    exits.append(replicas[index].process.wait(60))
                    logs.append(replicas[index].log())
                    replicas[index] = start(ports[index])
                wait_until_in_use(replicas[1])
            finally:
                done.set()
        for future in running:
            future.result()

        failures = [user.failure for user in users if user.failure]
        miscounted = wrong = 0
        for user in (user for user in users if not user.failure):
            (expected,) = reference.run([np.concatenate(user.chunks)]).outputs
            miscounted += sum(abs(state.position - len(expected)) for state in (user.final_state, *user.carried))
            for outputs in (user.streamed, user.inferred):
                wrong += np.sum(~(np.abs(np.concatenate(outputs) - expected).max(axis=1) <= TOLERANCE))
        chunks = [chunk for user in users for chunk in user.chunks]

        criteria.note(f"{len(users)} streams, {2 * len(chunks)} requests, {sum(map(len, chunks))} stream steps")
        criteria.require(stop == signal.SIGTERM or retry.called, f"retries: {retry.call_count}")
        criteria.require(not failures, f"failed requests: {failures or 0}")
        criteria.require(miscounted == 0, f"steps lost or doubled: {miscounted}")
        criteria.require(wrong == 0, f"steps whose output is not the reference's for the whole sequence: {wrong}")
        criteria.require(set(exits) == {0 if stop == signal.SIGTERM else -stop}, f"exit statuses: {exits}")
        crashes = [log for log in logs + [replica.log() for replica in replicas] if "Traceback" in log]
        criteria.require(not crashes, f"crashes logged: {crashes or 0}")
