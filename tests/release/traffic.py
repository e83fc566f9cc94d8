"""Seeded bodies, valid and broken, through each door that runs a model. Several of each form follow one another.

To pin what the installed rnnserve answers: python -m tests.release.traffic
"""

import json
import re
import struct
import tempfile
import zlib
from contextlib import contextmanager
from pathlib import Path
from random import Random

import numpy as np
from websockets.sync.client import connect

from tests.support import raw_http, tutorials
from tests.support.manifests import save_manifest
from tests.support.server import serve
from tests.support.zoo import save_zoo

PINS = Path(__file__).with_name("replies.json")
DOORS = ("json", "binary", "chunks", "websocket")
FORMS, CLEAN, BODIES = 8, 3, 12  # of each model and door; and of each form, the first CLEAN are not spoiled

_FLOAT = re.compile(rb"-?\d+\.\d+(?:e[+-]\d+)?(?=[,\]])")
_ODD_POSITIONS = [0, 0, -1, 17, 19, 20, 10**15 - 1, 10**15, 2**53, 2**53 + 1]
_NOT_NUMBERS = [None, True, "1", [], 1.5, float("nan"), 1e39]


@contextmanager
def serving():
    with tempfile.TemporaryDirectory() as folder:
        save_zoo(root := Path(folder))
        labels = 'labels = ["a", "b", "c", "d", "e"]'
        save_manifest(root / "labelled", "gru:rnn", top=labels, weights="../gru/net.safetensors")
        for name in tutorials.MANIFESTS:
            tutorials.install(name, root)
        with serve(root) as server:
            yield server


class Draws:
    """`form` makes the same choices for every body of a form. Numbers differ, and now and then one is spoiled."""

    def __init__(self, seed, number, binary=False):
        self.form, self._values = Random(seed), Random(f"{seed} {number}")
        self._spoils, self._binary = number >= CLEAN and self._values.choice("ftspb"), binary

    def _or(self, kind, usual, odd, odds=0.4):
        if self._spoils != kind or self._values.random() > odds:
            return usual
        return self._values.choice(odd if self._binary else odd + _NOT_NUMBERS)

    def vector(self, size):
        values = [round(self._values.uniform(-1, 1), 3) for _ in range(size)]
        if size:
            values[-1] = self._or("f", values[-1], [float("inf"), float("nan"), -0.0, 0], 0.15)
        return values

    def entry(self, port):
        if words := port.get("vocabulary_size"):
            return self._or("t", self._values.randrange(words), [-1, words, words - 1, 2**31 - 1], 0.15)
        return self.vector(port["size"])

    def entries(self, port, length):
        return self.entry(port) if port["per"] == "sequence" else [self.entry(port) for _ in range(length)]

    def timespans(self, length):
        return [self._or("s", round(self._values.random(), 3), [-0.5, 0, -0.0], 0.15) for _ in range(length)]

    def position(self, usual=None):
        return self._or("p", self._values.randint(1, 9) if usual is None else usual, _ODD_POSITIONS, 0.7)

    def text(self, body):
        """Perhaps with a byte changed, added or dropped."""
        if self._spoils != "b":
            return body
        at, letter = self._values.randrange(len(body)), self._values.choice(b',:[]{}"0-# \\')
        return body[:at] + bytes([letter]) * self._values.randint(0, 1) + body[at + self._values.randint(0, 1) :]


def _length(draws, info):
    return min(info["min_steps"] + draws.form.randrange(4), info["max_steps"] or 99)


def _state(draws, info):
    if draws.form.random() < 0.15:
        return None
    sizes = {part: each for part, each in info["state_sizes"].items() if draws.form.random() < 0.9}
    state = {part: [draws.vector(size) for size in each] for part, each in sizes.items()}
    if draws.form.random() < 0.8:
        state["position"] = draws.position(None if info["streamable"] and draws.form.random() < 0.8 else 0)
    if draws.form.random() < 0.5:
        state["fingerprint"] = info["fingerprint"] if draws.form.random() < 0.9 else "v2-other"
    return dict(draws.form.sample(list(state.items()), len(state)))


def _dumps(draws, fields):
    fields["output_steps"] = draws.form.choice(["all", "all", "last", "none", None])
    return draws.text(json.dumps(dict(draws.form.sample(list(fields.items()), len(fields)))).encode())


def json_body(draws, info, **fields):
    lengths = [_length(draws, info) for _ in range(draws.form.choice([1, 1, 2, 3]))]
    first, *others = ([draws.entries(port, length) for length in lengths] for port in info["inputs"])
    fields |= {"sequences": first, "return_states": draws.form.random() < 0.8}
    fields["extra_inputs"] = {port["name"]: each for port, each in zip(info["inputs"][1:], others, strict=True)}
    if draws.form.random() < 0.7:
        fields["initial_states"] = [_state(draws, info) for _ in lengths]
    if draws.form.random() < (0.7 if info["accepts_timespans"] else 0.05):
        fields["timespans"] = [draws.timespans(length) if draws.form.random() < 0.9 else None for length in lengths]
    return _dumps(draws, fields)


def chunk_body(draws, info, position, is_frame):
    length = _length(draws, info)
    first, *others = (draws.entries(port, length) for port in info["inputs"])
    fields = {"steps": first, "position": draws.position(position)}
    fields["extra_inputs"] = {port["name"]: each for port, each in zip(info["inputs"][1:], others, strict=True)}
    if info["accepts_timespans"] and draws.form.random() < 0.7:
        fields["timespans"] = draws.timespans(length)
    if is_frame:
        fields["return_state"] = draws.form.random() < 0.2
        if draws.form.random() < 0.4:
            del fields["position"]
        if draws.form.random() < 0.15:
            fields["state"] = _state(draws, info)
    return _dumps(draws, fields)


def binary_body(draws, info, metadata, **parameters):
    """The JSON, and the bytes that follow it."""
    form, rows, length = draws.form, draws.form.choice([1, 1, 2, 3]), _length(draws, info)
    integers, specs = form.choice(["INT32", "INT64"]), {each["name"]: each for each in metadata["inputs"]}
    tensors = {
        name: [draws.entries(port, length) for _ in range(rows)]
        for name, port in zip(specs, info["inputs"], strict=False)
    }
    for name, spec in specs.items():
        if name.startswith("initial_") and form.random() < 0.8:
            tensors[name] = [draws.vector(spec["shape"][1]) for _ in range(rows)]
    if form.random() < 0.7:
        usual = None if info["streamable"] and form.random() < 0.6 else 0
        tensors["position"] = [draws.position(usual) for _ in range(rows)]
    if "timespans" in specs and form.random() < 0.7:
        tensors["timespans"] = [draws.timespans(length) for _ in range(rows)]
    if form.random() < 0.2:
        tensors["lengths"] = [form.randint(info["min_steps"], length) for _ in range(rows)]
    inputs, blobs = [], b""
    for name, values in form.sample(list(tensors.items()), len(tensors)):
        datatype = "FP32" if specs[name]["datatype"] == "FP32" else integers
        array = np.array(values).astype({"FP32": "<f4", "INT32": "<i4", "INT64": "<i8"}[datatype])
        sized = {"binary_data_size": array.nbytes}
        inputs.append({"name": name, "datatype": datatype, "shape": array.shape, "parameters": sized})
        blobs += array.tobytes()
    parameters |= {"binary_data_output": form.random() < 0.8, "output_steps": form.choice(["all", "last", "none"])}
    head = json.dumps({"inputs": inputs, "parameters": parameters}).encode()
    spoiled = draws.text(blobs)
    return head, spoiled if len(spoiled) != len(blobs) else blobs  # a changed byte could make a number of any size


def post(connection, path, body, blobs=None):
    """The reply's status and text, and the bytes after that."""
    headers = [] if blobs is None else [f"Inference-Header-Content-Length: {len(body)}"]
    connection.send(raw_http.post(path, body + (blobs or b""), *headers))
    reply = connection.reply()
    end = int(reply.headers.get("inference-header-content-length", len(reply.content)))
    return b"%d %s" % (reply.status_code, reply.content[:end]), reply.content[end:]


def replies(server, door, info, seed):
    name = info["name"]
    draws = [Draws(f"{name} {door} {seed}", number, door == "binary") for number in range(BODIES)]
    if door == "websocket":
        with connect(f"{server.url.replace('http', 'ws')}/v1/models/{name}/stream", proxy=None) as socket:

            def ask(body):
                socket.send(body.decode())
                return socket.recv(30).encode(), b""

            return _stream(draws, info, ask, is_frame=True)
    with raw_http.connect(server) as connection:
        if door == "json":
            return [post(connection, f"/v1/models/{name}/infer", json_body(each, info)) for each in draws]
        if door == "binary":
            metadata = server.http.get(f"/v2/models/{name}").json()
            return [post(connection, f"/v2/models/{name}/infer", *binary_body(each, info, metadata)) for each in draws]
        server.http.put(path := f"/v1/models/{name}/streams/{seed}", json={"reset": True})
        return _stream(draws, info, lambda body: post(connection, path, body), is_frame=False)


def _stream(draws, info, ask, is_frame):
    found, position = [], 0
    for number, each in enumerate(draws):
        body = chunk_body(each, info, position, is_frame)
        found += [ask(body) for _ in range(1 + (number == CLEAN))]  # one is repeated
        if b'"outputs"' in found[-1][0]:
            position = int(re.search(rb'"position":(\d+)', found[-1][0])[1])
    return found


def summary(found):
    """A checksum of all that is exact, and a weighted mean of the floats, whose last digits depend on the CPU."""
    exact, floats = b"", []
    for text, blobs in found:
        exact += _FLOAT.sub(b"f", text) + b"%d" % len(blobs)
        floats += map(float, _FLOAT.findall(text)) if b'"error"' not in text else ()
        floats += struct.unpack(f"<{len(blobs) // 4}f", blobs)
    weights = np.sin(np.arange(len(floats)) + 1)
    return zlib.crc32(exact), float(np.arcsinh(floats) @ weights / max(1, len(floats)) ** 0.5)


def conversations(server, door):
    for info in server.http.get("/v1/models").json()["models"]:
        for seed in range(FORMS) if info["streamable"] or door in ("json", "binary") else ():
            yield info["name"], seed, replies(server, door, info, seed)


if __name__ == "__main__":
    pins = {}
    with serving() as running:
        for way in DOORS:
            for model, _, answers in conversations(running, way):
                checksum, mean = summary(answers)
                pins.setdefault(f"{model} {way}", []).append([checksum, round(mean, 6)])
    PINS.write_text(
        "{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(each)}" for key, each in pins.items()) + "\n}\n"
    )
