"""Checks every input that the fuzzer kept against Python's own parser: compare.py FOLDER"""

import sys
from pathlib import Path

from tests.support.json_oracle import assert_agrees_with_python

accepted = [assert_agrees_with_python(path.read_bytes()) for path in Path(sys.argv[1]).iterdir()]
assert any(accepted) and not all(accepted)
print(f"{len(accepted)} inputs agree with Python's parser; {sum(accepted)} of them are valid requests")
