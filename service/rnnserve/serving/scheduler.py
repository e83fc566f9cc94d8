"""Chooses what goes into the next batch.

Short jobs share one queue and run whole. Longer ones are sorted into queues by size, and run in slices. Batches
alternate between the short queue and the others in turn, so a job waits behind a much longer one for one slice at
most. Within a queue the first come are first served: under overload, sharing out time would make every job late.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import cast

from rnnserve.serving.jobs import Job, SlicedJob

_SHORT_JOBS_PER_BATCH = 8  # a job is short if this many like it fit in a batch
_BITS_PER_QUEUE = 3  # sizes within a queue differ by less than 2^3 times


class Scheduler:
    def __init__(self, batch_steps: int, batch_rows: int, runs_whole: bool, row_steps: int | None = None) -> None:
        """`row_steps` bounds a slice of one sequence, where that is slower for each step than a batch is."""
        self.batch_steps = batch_steps
        self.row_steps = row_steps or batch_steps
        self.short_steps = min(batch_steps // _SHORT_JOBS_PER_BATCH, self.row_steps)
        self.count = 0
        self._batch_rows = batch_rows
        self._runs_whole = runs_whole
        self._short: dict[Job, None] = {}  # dicts, as queues from which any job can be removed
        self._long: dict[int, dict[SlicedJob, None]] = {}
        self._short_went_last = False
        self._steps: defaultdict[int, int] = defaultdict(int)  # for each queue, its jobs' whole sizes

    def __iter__(self) -> Iterator[Job]:
        yield from self._short
        for queue in self._long.values():
            yield from queue

    def steps_ahead(self, steps: int) -> int:
        """The steps in the queue that a job of this size would join."""
        return self._steps[self._queue_of(steps)]

    def add(self, job: Job) -> None:
        self.count += 1
        if type(job) is SlicedJob:
            key = self._queue_of(job.steps)
            self._long.setdefault(key, {})[job] = None
            self._steps[key] += job.steps
        else:
            self._short[job] = None
            self._steps[0] += job.steps

    def remove(self, jobs: list[Job]) -> None:
        self.count -= len(jobs)
        short, steps = self._short, self._steps
        for job in jobs:
            if type(job) is SlicedJob:
                key = self._queue_of(job.steps)
                del self._long[key][job]
                if not self._long[key]:
                    del self._long[key]
                steps[key] -= job.steps
            else:
                del short[job]
                steps[0] -= job.steps

    def send_back(self, job: Job) -> None:
        """A short job that has more to do waits behind the others."""
        self._short[job] = self._short.pop(job)

    def front(self) -> list[Job]:
        """The jobs whose turn it is. They stay in their queue until removed."""
        self._short_went_last = bool(self._short) and not (self._short_went_last and self._long)
        jobs: list[Job] = []
        steps = rows = 0
        if self._short_went_last:
            for job in self._short:
                steps += job.steps_left
                if steps > self.batch_steps:
                    break
                jobs.append(job)
            return jobs
        key = next(iter(self._long))
        queue = self._long[key] = self._long.pop(key)  # to the back
        for sliced in queue:
            if rows >= self._batch_rows:
                break
            jobs.append(sliced)
            rows += len(sliced.waiting_rows)
        return jobs

    def cut(self, jobs: list[Job]) -> list[Job]:
        """A batch's worth of the jobs that `front` gave, each with its next piece."""
        if self._short_went_last or not jobs:
            return jobs
        sliced, budget = cast(list[SlicedJob], jobs), self.batch_steps
        if self._runs_whole or sum(job.steps_left for job in sliced) <= budget:
            stride = max(job.steps_left for job in sliced)
        else:
            stride = max(1, budget // min(self._batch_rows, sum(len(job.waiting_rows) for job in sliced)))
        stride = stride if self._runs_whole else min(stride, self.row_steps)
        taken: list[Job] = []
        for job in sliced:
            if budget > 0:
                job.take(budget, stride)
                taken.append(job)
                budget -= job.piece.form.steps
        return taken

    def _queue_of(self, steps: int) -> int:
        return 0 if steps <= self.short_steps else 1 + (steps // self.batch_steps).bit_length() // _BITS_PER_QUEUE
