"""Models for the stream tests, and what a stream is compared with: the same steps sent whole."""

import numpy as np

from tests.support.chains import linear, recurrent
from tests.support.fixtures import PYTORCH_FIXTURES
from tests.support.manifests import save_manifest, save_weights

CASES = PYTORCH_FIXTURES / "cases"
OVERFLOWING = [[3e38, 3e38, 3e38], [3e38, -3e38, 3e38], [-3e38, -3e38, -3e38]]


def save_model(folder, seed=0, inputs=3, hidden=8, outputs=2):
    """A ReLU RNN, which OVERFLOWING overflows, and then an LSTM, which has a cell state."""
    rng = np.random.default_rng(seed)
    first = recurrent(rng, "rnn_relu", inputs, hidden)
    modules = {"a": first, "b": recurrent(rng, "lstm", hidden, hidden), "c": linear(rng, hidden, outputs)}
    save_weights(folder / "net.safetensors", **modules)
    save_manifest(folder, '{ type = "rnn", from = "a", activation = "relu" }', "lstm:b", "linear:c")
    return folder


def random_steps(rng, count, width=3):
    return rng.normal(size=(count, width)).round(3).tolist()


def whole(server, model, steps, **options):
    """The outputs and the final state."""
    reply = server.http.post(f"/v1/models/{model}/infer", json={"sequences": [steps], **options})
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"][0], reply.json()["final_states"][0]


def ok(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()


def send(server, path, steps, position, **options):
    return server.http.post(path, json={"steps": steps, "position": position, **options})
