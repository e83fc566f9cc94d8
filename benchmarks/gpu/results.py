"""The tables that a run prints."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.report import MISSING, divide, microseconds, speedup, table

# Estimates for an H100, as speed-ups over fp32 cuDNN or ncps: (cell, H, B) -> target.
TARGETS = {
    **{("gru", hidden, batch): 1.3 for hidden in (64, 128) for batch in (1, 32)},
    ("gru", 256, 1): 4,
    ("gru", 512, 1): 3,
    **{("cfc", hidden, batch): 20 for hidden in (32, 64) for batch in (1, 32)},
}
_PEERS = ("fp32", "tf32", "graph")


@dataclass(frozen=True)
class Row:
    cell: str
    hidden: int
    batch: int
    kernels: str
    on_device: dict[str, float]  # seconds, for "rnnserve" and those of _PEERS that ran
    host_to_host: dict[str, float]  # seconds, for "cuda" and "cpu"

    @property
    def shape(self) -> list[str]:
        return [self.cell, str(self.hidden), str(self.batch)]


def markdown(rows: Sequence[Row], steps: int) -> str:
    header = ["cell", "H", "B", "kernels", "µs a step", "over fp32", "over TF32", "over graph", "target"]
    return "\n\n".join(
        [
            f"T = {steps}, I = H, data on the GPU, medians by CUDA events. Speed-ups are over cuDNN, or ncps for cfc.",
            table(header, [_on_device(row, steps) for row in rows]),
            "`model.run` from host arrays to host arrays, in µs.",
            table(["cell", "H", "B", "cuda", "cpu", "cuda over cpu"], map(_host_to_host, rows)),
        ]
    )


def _on_device(row: Row, steps: int) -> list[str]:
    ours = row.on_device["rnnserve"]
    ratios = [divide(row.on_device.get(peer), ours) for peer in _PEERS]
    target = TARGETS.get((row.cell, row.hidden, row.batch))
    verdict = "" if target is None else f"{target:g}x {'met' if (ratios[0] or 0) >= target else '**missed**'}"
    columns = [speedup(ratio).replace(MISSING, "n/a") for ratio in ratios]
    return [*row.shape, row.kernels, f"{ours / steps * 1e6:.2f}", *columns, verdict]


def _host_to_host(row: Row) -> list[str]:
    cuda, cpu = row.host_to_host["cuda"], row.host_to_host["cpu"]
    return [*row.shape, microseconds(cuda), microseconds(cpu), speedup(cpu / cuda)]
