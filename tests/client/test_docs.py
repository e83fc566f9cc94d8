import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["python.md", "open-inference-protocol.md"])
def test_the_examples_run(server, page):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    script = "\n".join(examples).replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
