import asyncio

import pytest

from rnnserve.serving.service import Service
from rnnserve.serving.settings import Settings
from tests.serving.streams.rig import Rig
from tests.support.streams import save_model
from tests.support.valkey import run_valkey


@pytest.fixture(scope="module")
def valkey():
    with run_valkey() as running:
        yield running


@pytest.fixture(params=["memory", "valkey"])
def rig(request, tmp_path):
    valkey = request.getfixturevalue("valkey") if request.param == "valkey" else None
    settings = Settings(
        device="cpu",
        threads=1,
        stream_store=valkey and valkey.url,
        stream_store_timeout_s=30,
        stream_ttl_s=Rig.TTL_S,
        max_streams=Rig.CAP,
        max_stream_reply_bytes=Rig.KEPT_STEPS * 8,
    )
    with asyncio.Runner() as runner:
        rig = Rig(Service([save_model(tmp_path / "net")], settings), valkey, runner.get_loop().run_until_complete)
        rig.wait(2 * Rig.TTL_S)
        yield rig
        runner.run(rig.service.close())
