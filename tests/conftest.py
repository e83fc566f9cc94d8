import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # in each process that a test starts, a second thread would spin for a while

pytest.register_assert_rewrite("tests.support")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _state_folder(tmp_path_factory):
    """So that no server takes up the streams of one from another run."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """The folder of tests.support.zoo's models, and their references by name."""
    from tests.support.zoo import save_zoo  # after its asserts are registered for rewriting

    root = tmp_path_factory.mktemp("zoo")
    return root, save_zoo(root)


@pytest.fixture(scope="session")
def real_models():
    """Models that other people trained, which are not kept in this repository."""
    folder = os.environ.get("RNNSERVE_TEST_MODELS")
    if not folder:
        pytest.skip("RNNSERVE_TEST_MODELS is not set")
    return Path(folder).resolve(strict=True)
