"""How long a soak runs, and how it is judged. SOAK_SCALE=0.1 shortens it, and then speeds are shown but not judged."""

import os
import re
from pathlib import Path

SCALE = float(os.environ.get("SOAK_SCALE") or 1)
FLAT_MIB = 16  # what the allocator's own ups and downs may add


def scaled(full, least):
    return max(least, round(full * SCALE))


def memory_mib(server, field="VmRSS"):
    """VmHWM is the most that the process has ever had."""
    return int(re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1024


def cpu_seconds(server):
    user, system = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


class Criteria:
    """Prints every figure before failing on any."""

    def __init__(self, title):
        print(f"\n{title}")
        self._missed = []

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        assert kind or not self._missed, "; ".join(self._missed)

    def note(self, figure):
        print(f"{'':>12}  {figure}")

    def require(self, met, figure):
        print(f"{'met' if met else 'MISSED':>12}  {figure}")
        if not met:
            self._missed.append(figure)

    def require_at_full_length(self, met, figure):
        if SCALE >= 1:
            self.require(met, figure)
        else:
            print(f"{'not judged':>12}  {figure}")

    def require_flat(self, samples):
        third = len(samples) // 3
        early, late = max(samples[:third]), max(samples[-third:])
        figure = f"memory: up to {early:.0f} MiB in the first third, {late:.0f} in the last (may grow by {FLAT_MIB})"
        self.require_at_full_length(late - early <= FLAT_MIB, figure)

    def require_health(self, server):
        log = server.log()
        self.require(server.process.poll() is None and "Traceback" not in log, "the server runs, and logged no crash")
        if "Traceback" in log:
            print(log[log.index("Traceback") :][:4000])
