"""The bounds on one model's queue."""

from rnnserve.errors import UnavailableError
from rnnserve.model.signature import Signature
from rnnserve.serving.scheduler import Scheduler
from rnnserve.serving.settings import Settings

_USABLE_SHARE = 0.6  # of a deadline: a job also shares its batches with those behind it


class Admission:
    def __init__(self, scheduler: Scheduler, signature: Signature, settings: Settings) -> None:
        self._scheduler = scheduler
        self._max_steps = max(1, int(settings.max_queued_work / settings.processes // signature.work_per_step))
        self._max_requests = -(-settings.max_queued_requests // settings.processes)
        self._max_charge = max(1, self._max_steps // 8)  # so that one huge request cannot shut the queue
        self._seconds_per_step = 0.0
        self.charged_steps = 0

    def admit(self, steps: int, seconds_left: float) -> int:
        """Raises unless there is room. Returns the charge, to be taken off `charged_steps` when the work ends."""
        scheduler = self._scheduler
        if scheduler.count >= self._max_requests:
            raise _overloaded("max_queued_requests")
        if self.charged_steps >= self._max_steps:
            raise _overloaded("max_queued_work")
        # A job that would expire part of the way through wastes the time that the next ones need.
        if self.charged_steps > 4 * scheduler.batch_steps:
            ahead = scheduler.steps_ahead(steps)
            wait = (ahead + steps) * self._seconds_per_step
            if ahead > 4 * steps and wait > _USABLE_SHARE * seconds_left:
                message = (
                    f"the queue ahead would take about {wait * 1000:.0f} ms, which leaves too little of timeout_ms"
                )
                raise UnavailableError(message, code="deadline_exceeded")
        charge = steps if steps < self._max_charge else self._max_charge
        self.charged_steps += charge
        return charge

    def observe(self, steps: int, seconds: float) -> None:
        """A batch's time. A small one says little of a full queue."""
        if 2 * steps >= self._scheduler.batch_steps:
            self._seconds_per_step += (seconds / steps - self._seconds_per_step) / 16


def _overloaded(limit: str) -> UnavailableError:
    return UnavailableError(f"the model's queue is full ({limit}); retry shortly", code="overloaded")
