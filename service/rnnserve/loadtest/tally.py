"""What a run asks for, and the counts that come back from it."""

from array import array
from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Load:
    """A closed loop of `connections`; or, given a `rate`, an open loop that may use that many."""

    connections: int
    rate: float | None
    warmup: float
    duration: float

    def __str__(self) -> str:
        return f"concurrency {self.connections}" if self.rate is None else f"rate {self.rate:,.6g}/s"


@dataclass
class Tally:
    """Throughput counts the replies that came in the measured time; the rest, the requests that were due in it."""

    seconds: float = 0.0  # measured so far
    replies: int = 0
    steps: int = 0
    latencies: "array[float]" = field(default_factory=lambda: array("f"))  # seconds, of successes
    errors: Counter[str] = field(default_factory=Counter)
    messages: dict[str, str] = field(default_factory=dict)  # one for each code
    held_back: int = 0  # open loop: requests that were due while every connection was in use
    busy: dict[int, float] = field(default_factory=dict)  # by process: the share of its time that it was not waiting

    def fail(self, code: str, message: str, count: int = 1) -> None:
        self.errors[code] += count
        self.messages.setdefault(code, message)

    def add(self, other: "Tally") -> None:
        self.seconds = max(self.seconds, other.seconds)
        self.replies += other.replies
        self.steps += other.steps
        self.latencies += other.latencies
        self.errors += other.errors
        self.messages = other.messages | self.messages
        self.held_back += other.held_back
        self.busy |= other.busy
