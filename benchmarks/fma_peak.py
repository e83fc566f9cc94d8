"""A call of known arithmetic that keeps a core's FMA units full."""

import ctypes
import os
import platform
import shlex
import subprocess
from pathlib import Path

from benchmarks.timing import Call

_X86_FLAGS = {"avx512": ["-mavx512f", "-mfma"], "avx2": ["-mavx2", "-mfma"]}
_LANES = {"avx512": 16, "avx2": 8}


def build_fma_loop(variant: str, folder: Path, flops: float) -> Call:
    """The call does `flops` operations at the variant's vector width, without the GIL."""
    lanes = _LANES.get(variant, 4)
    # Independent sums: more than FMA units times their latency, and few enough to stay in registers.
    chains = 12 if platform.machine() == "x86_64" else 24
    library = folder / f"fma_{variant}.so"
    command = [
        *shlex.split(os.environ.get("CXX", "c++")),
        "-std=c++17",
        "-O2",
        "-ffp-contract=fast",
        "-shared",
        "-fPIC",
    ]
    command += [f"-DLANES={lanes}", f"-DCHAINS={chains}", *_X86_FLAGS.get(variant, [])]
    subprocess.run([*command, Path(__file__).with_suffix(".cpp"), "-o", library], check=True)
    multiply_add = ctypes.CDLL(str(library)).multiply_add
    multiply_add.argtypes, multiply_add.restype = [ctypes.c_long, ctypes.c_float], ctypes.c_float
    rounds = round(flops / (2 * lanes * chains))
    return lambda: multiply_add(rounds, 0.5)
