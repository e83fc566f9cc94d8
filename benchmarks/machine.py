"""The cores that a run uses, and the words that describe them."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def pin_to_one_core() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores()[-1:])


def describe() -> str:
    name, virtual = platform.processor() or platform.machine(), False
    with suppress(OSError):
        text = Path("/proc/cpuinfo").read_text()
        virtual = " hypervisor" in text
        if found := re.search(r"model name\s*: (.+)", text):
            name = re.sub(r"\((R|TM)\)| Processor| CPU", "", found[1])
    return f"{name}, {len(cores())} {'virtual ' if virtual else ''}cores"


def kibibytes(file: Path, field: str) -> int:
    """A field of a /proc file, such as VmRSS."""
    found = re.search(rf"^{field}:\s+(\d+) kB", file.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0
