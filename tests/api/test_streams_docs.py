import re
from pathlib import Path

from tests.support.server import metric, serve


def test_the_examples_run(monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "streaming.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve() as server:
        names = {}
        exec("\n".join(examples).replace("127.0.0.1:8000", f"127.0.0.1:{server.port}"), names)
        names["http"].close()
        assert len(names["live"]) == 5 and metric(server, "open_streams", kind="stored") == 0
