"""Containers that hold the weights of a real torch.nn.RNN, each with that module's answer to a request."""

from pathlib import Path

from tests.support.fixtures import assert_answers

FIXTURES = Path(__file__).parents[2] / "fixtures" / "rlx"
CASES = {path.name.partition(".")[0]: path for path in sorted(FIXTURES.glob("*.rlx.json"))}


def check(name, model):
    """`check(name, rnnserve.load(CASES[name], device=...))` runs one on any device."""
    assert_answers(model, FIXTURES / f"{name}.expected.json")
