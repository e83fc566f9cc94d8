"""Compiles with CuPy's own code and options, but for a named architecture, which needs no GPU."""

import io
import os
import re
from typing import NamedTuple
from unittest import mock

from cupy._core.core import assemble_cupy_compiler_options
from cupy.cuda import compiler

_REPORT = re.compile(r"Compiling entry function '(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers", re.DOTALL)


class Usage(NamedTuple):
    registers: int
    local_bytes: int  # spilled registers go here, and so does an array that is indexed at run time


def compile_for(architecture, source, *, cooperative=False):
    """What each kernel uses, by name. This is RawModule's path, less the two steps that ask the driver."""
    log = io.StringIO()
    with (
        mock.patch.dict(os.environ, CUPY_CACHE_IN_MEMORY="1", CUDA_CACHE_DISABLE="1"),
        mock.patch.object(compiler, "_get_arch_for_options_for_nvrtc", lambda arch: (f"-arch=sm_{arch}", "cubin")),
        mock.patch.object(compiler, "function"),  # loads the cubin
    ):
        options = assemble_cupy_compiler_options(("--ptxas-options=-v",))
        compiler._compile_module_with_cache(
            source, options, arch=str(architecture), enable_cooperative_groups=cooperative, log_stream=log
        )
    text = log.getvalue()
    assert "warning" not in text, text
    return {name: Usage(int(registers), int(local)) for name, local, registers in _REPORT.findall(text)}
