"""The models in tests/fixtures/pytorch/cases, each with a request and the answer of real PyTorch or ncps."""

import json
from pathlib import Path

from rnnserve.model.state import State
from tests.support.chains import assert_close
from tests.support.records import read_model

PYTORCH_FIXTURES = Path(__file__).parents[1] / "fixtures" / "pytorch"
PYTORCH_CASES = sorted(folder.name for folder in (PYTORCH_FIXTURES / "cases").iterdir())


def check_pytorch_case(name, make_model):
    """`make_model` takes a Chain and gives a Model."""
    folder = PYTORCH_FIXTURES / "cases" / name
    record = read_model(folder)
    assert record.assumptions == ()
    assert_answers(make_model(record.graph), folder / "expected.json")


def assert_answers(model, expected_path, tolerance=2e-5):
    expected = json.loads(expected_path.read_text())
    states = [state and State.from_dict(state) for state in expected["initial_states"]]
    result = model.run(expected["sequences"], initial_states=states, timespans=expected.get("timespans"))
    for actual, outputs in zip(result.outputs, expected["outputs"], strict=True):
        assert_close(actual, outputs, tolerance)
    for actual, state in zip(result.final_states, expected["final_states"], strict=True):
        for name in ("hidden", "cell"):
            for vector, wanted in zip(getattr(actual, name) or [], state.get(name, []), strict=True):
                assert_close(vector, wanted, tolerance)
