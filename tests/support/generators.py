"""Models that can feed themselves, and generation as the plain loop over the reference."""

import numpy as np

from rnnserve.model import layers
from tests.support.chains import BOTH, linear, recurrent
from tests.support.manifests import pool, reference_for, save_manifest, save_weights

TOKENS = 6


def save_generators(root):
    """Returns each model's reference, by name."""
    rng, references = np.random.default_rng(3), {}

    def add(name, entries, graph, top="", **modules):
        save_weights(root / name / "net.safetensors", **modules)
        save_manifest(root / name, *entries, top=top)
        references[name] = reference_for(root / name, graph)

    table, lstm = 3 * rng.normal(size=(TOKENS, 4)).astype(np.float32), recurrent(rng, "lstm", 4, 24)
    head = layers.Linear(weight=2 * rng.normal(size=(TOKENS, 24)), bias=np.zeros(TOKENS))
    entries, graph = ["embedding:words", "lstm:a", "linear:fc"], [layers.Embedding(table=table), lstm, head]
    modules = {"a": lstm, "fc": head, "words.weight": table}
    add("text", entries, graph, **modules)
    add("chances", [*entries, "softmax"], graph, **modules)  # its reference gives the logits
    gru, head = recurrent(rng, "gru", 2, 9), linear(rng, 9, 2)
    add("series", ["gru:a", "linear:fc"], [gru, head], a=gru, fc=head)
    add("windowed", ["gru:a", "linear:fc"], [gru, head], "window = 2", a=gru, fc=head)
    add("wide", ["gru:a"], [gru], a=gru)
    both, head = recurrent(rng, "gru", 2, 4, BOTH), linear(rng, 8, 2)
    add("both-ways", ["gru:a", "mean", "linear:fc"], [both, pool("mean"), head], a=both, fc=head)
    growing = layers.Linear(weight=1e9 * np.eye(2), bias=np.zeros(2))
    add("growing", ["linear:fc"], [growing], fc=growing)
    ahead = recurrent(rng, "gru", 2, 2)
    save_weights(root / "horizon" / "net.safetensors", a=ahead)
    save_manifest(root / "horizon", "last", '{ type = "repeat", steps = 4 }', "gru:a")
    return references


def looped(reference, sequence, steps, window=None, stop=(), **options):
    """Greedy, and from the whole history each time."""
    history, takes_tokens = list(sequence), reference.info()["input_kind"] == "token"
    for _ in range(steps):
        last = reference.run([history[-window:] if window else history], output_steps="last", **options).outputs[0]
        history.append(int(last.argmax()) if takes_tokens else last.tolist())
        if history[-1] in stop:
            break
    return history[len(sequence) :]
