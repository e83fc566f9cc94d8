"""Compiles with NVRTC as cupy.RawModule does, but for a named architecture, which needs no GPU."""

import re

from cuda.bindings import nvrtc
from cupy._core.core import assemble_cupy_compiler_options

ARCHITECTURES = (75, 80, 90)


def _checked(result):
    status, *values = result
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, status
    return values[0] if values else None


def compile_for(architecture, source):
    """Each kernel's (registers, bytes of local memory). Spilled registers go to local memory."""
    options = (
        *assemble_cupy_compiler_options(()),
        *("-ftz=true", "--device-as-default-execution-space", f"-arch=sm_{architecture}"),  # as cupy.cuda.compiler adds
        "--ptxas-options=-v",
    )
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        buffer = b" " * _checked(nvrtc.nvrtcGetProgramLogSize(program))
        _checked(nvrtc.nvrtcGetProgramLog(program, buffer))
    finally:
        _checked(nvrtc.nvrtcDestroyProgram(program))
    log = buffer.decode()
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS and "warning" not in log, log
    report = r"Compiling entry function '(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers"
    return {name: (int(registers), int(local)) for name, local, registers in re.findall(report, log, re.DOTALL)}
