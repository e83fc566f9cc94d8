"""Runs a program on the device, one batch at a time."""

import logging
import threading
from collections import deque

import numpy as np

from rnnserve.backends.contract import Speed
from rnnserve.backends.cuda.channel import Channel, Pointer
from rnnserve.backends.cuda.device import FLOAT, Device, ceil_div, is_out_of_memory, one_line, why_forked
from rnnserve.backends.cuda.operations import Choose, Launchers
from rnnserve.backends.cuda.products import Products
from rnnserve.backends.cuda.replay import Replays
from rnnserve.backends.cuda.work import Work
from rnnserve.compiler.operations import (
    FIRST_WORKING_SLOT,
    OUTPUTS,
    STATES,
    Buffer,
    Copy,
    FusedScan,
    Matmul,
    Operation,
    Program,
)
from rnnserve.errors import Error, UnavailableError
from rnnserve.model.batch import Batch, Carry
from rnnserve.model.pieces import Piece, pieces
from rnnserve.model.tensors import Array

logger = logging.getLogger("rnnserve")

PIECE_BYTES = 512 << 20  # about the most working memory that one piece of a batch takes
OVERLAP_BYTES = 4 << 20  # the least that a piece must copy for overlapping to repay its launches
SMALL_WORK = 200_000_000  # multiply-adds of products: up to here, launches should cost more than cuBLAS saves
_MAX_OVERLAPPED_PIECES = 8


class CudaBackend:
    """Made by `Selection`, inside `gpu.current()`."""

    def __init__(self, gpu: Device, program: Program, products: Products, choose: Choose) -> None:
        choices = {op: choose(op) for op in program.operations if isinstance(op, FusedScan)}
        self.device = f"cuda:{gpu.index}"
        self.kernels = "; ".join(dict.fromkeys(map(str, choices.values()))) or products.large.name
        self._failure: str | None = None
        self.speed: Speed | None = None
        self.gpu, self.program = gpu, program
        self.full_rows = max((choice.full_rows for choice in choices.values()), default=1)
        self.overlaps = False  # copies with kernels, once that has been checked
        self.reruns = 0  # pieces that ran again in float32
        self._lock = threading.Lock()
        launchers = Launchers(gpu, program, products, choices.__getitem__)
        self._launchers = [(op, launchers.make(op)) for op in program.operations]
        self._callers = {each for op in program.operations for each in op.buffers if each.slot < FIRST_WORKING_SLOT}
        self._replays = Replays(gpu, program)

        recurrent_floats = max((choice.projection.floats_a_step for choice in choices.values()), default=0)
        floats_a_step = (
            (program.slots - FIRST_WORKING_SLOT + 2) * program.widest + program.signature.state_size + recurrent_floats
        )
        self.max_steps = max(1, min(PIECE_BYTES, gpu.memory_limit // 2) // (FLOAT * floats_a_step))
        self._added_steps = max(0, *(axis.time.offset - 1 for axis in program.axes))
        weights = sum(op.weight.size for op in program.operations if isinstance(op, Matmul))
        self.small_steps = SMALL_WORK // max(1024, weights + sum(each.projection.size for each in choices.values()))

    @property
    def failure(self) -> str | None:
        return self._failure or why_forked()

    def advance(self, batch: Batch, carry: Carry) -> Array:
        if reason := why_forked():  # before the lock, which a thread of the parent may have held
            raise UnavailableError(reason)
        with self._lock:
            if self._failure is not None:
                raise UnavailableError(self._failure)
            try:
                with self.gpu.current():
                    return self._advance(batch, carry)
            except (RuntimeError, MemoryError) as error:  # CuPy raises no other kinds for the device
                problem, out_of_memory = one_line(error), is_out_of_memory(error)
            except BaseException:
                self.gpu.why_poisoned()  # which waits, so that no copy is under way when the next batch starts
                raise
            # Out here the error has let go of the batch's device memory.
            raise self._recover(problem, out_of_memory, len(batch.steps))

    def queue(self, work: Work) -> None:
        """Queues every operation's kernels, and waits for none. The pool takes the place of slots."""
        at: dict[Buffer | None, Pointer] = {None: None} | {each: work.callers[each.slot] for each in self._callers}
        last = self._launchers[-1][0]
        if last.target.slot == OUTPUTS and _changes_nothing(last, work):
            at.setdefault(last.source, at[last.target])  # so that it is written in place
        for op, launch in self._launchers:
            count = work.rows[op.target.axis].total
            if not (_changes_nothing(op, work) and at.setdefault(op.target, at[op.source]) is at[op.source]):
                for target in op.targets:
                    if target not in at:
                        at[target] = work.allocate(count * target.width) if count else None
                if count:
                    launch(work, at)
            for buffer in op.frees:
                del at[buffer]

    def _advance(self, batch: Batch, carry: Carry) -> Array:
        outputs = np.empty((sum(batch.keep), self.program.signature.output_columns), np.float32)
        steps, piece_steps = (
            len(batch.steps) + self._added_steps * len(batch.lengths),
            self._piece_steps(batch, outputs),
        )
        if steps > piece_steps:
            self._run_pieces(batch, carry, outputs, piece_steps)
        elif steps > self.small_steps:
            self._finish(self._start(batch, carry, self.gpu.channel), batch, carry, outputs)
        elif replay := self._replays.find(batch):
            self._finish(replay.start(batch, carry), batch, carry, outputs)
            return outputs
        else:
            before = Carry.join([carry])
            work = self._finish(self._start(batch, carry, self.gpu.channel, small=True), batch, carry, outputs)
            self._replays.learn(work, self.queue, batch, before, (outputs, carry.states))
        self.gpu.trim()
        return outputs

    def _piece_steps(self, batch: Batch, outputs: Array) -> int:
        """Pieces that each fill the GPU cost it no time, and one is copied while another runs."""
        size = batch.steps.nbytes + outputs.nbytes + 2 * FLOAT * self.program.signature.state_size * len(batch.lengths)
        count = min(size // OVERLAP_BYTES, len(batch.lengths) // self.full_rows, _MAX_OVERLAPPED_PIECES)
        if count < 2 or not self.overlaps:
            return self.max_steps
        rows = ceil_div(len(batch.lengths), count)
        share = ceil_div(len(batch.steps) * rows, len(batch.lengths)) + self._added_steps * rows
        return min(self.max_steps, max(share, *batch.lengths))

    def _run_pieces(self, batch: Batch, carry: Carry, outputs: Array, piece_steps: int) -> None:
        running: deque[tuple[Work, Piece]] = deque()

        def rows_of(piece: Piece) -> Carry:
            return carry.rows(piece.first_row, piece.first_row + len(piece.batch.lengths))

        def finish() -> None:
            work, piece = running.popleft()
            rows = rows_of(piece)
            self._finish(work, piece.batch, rows, outputs[piece.first_output :][: sum(piece.batch.keep)])
            carry.positions[piece.first_row : piece.first_row + len(rows.positions)] = rows.positions

        whole_rows = self.program.signature.runs_whole
        channels = self.gpu.side_channels if self.overlaps else [self.gpu.channel]
        for number, piece in enumerate(pieces(batch, piece_steps, self._added_steps, whole_rows=whole_rows)):
            # It needs a free channel, and the state that an earlier part of its row leaves.
            while len(running) == len(channels) or (running and running[0][1].first_row == piece.first_row):
                finish()
            if batch.abandoned and batch.abandoned[0]:
                break
            running.append((self._start(piece.batch, rows_of(piece), channels[number % len(channels)]), piece))
        while running:
            finish()

    def _start(self, batch: Batch, carry: Carry, channel: Channel, small: bool = False, exact: bool = False) -> Work:
        # The pool keeps each stream's memory apart, so this copy cannot land on what an earlier piece's kernels use.
        with channel.stream:
            work = Work(self.program, batch, channel, self.gpu.allocate, small)
        work.exact = exact
        work.fill(batch, carry)
        work.send()
        self.gpu.channel.follow(channel)
        self.queue(work)
        channel.follow(self.gpu.channel)
        work.fetch()
        return work

    def _finish(self, work: Work, batch: Batch, carry: Carry, outputs: Array) -> Work:
        status = work.wait()
        if status.out_of_range and not status.timed_out:
            self.reruns += 1
            work = self._start(batch, carry, self.gpu.channel, exact=True)
            status = work.wait()
        if status.timed_out:
            raise UnavailableError(f"{self.device} gave up on a batch, since part of a kernel did not run; retry")
        work.collect(batch, carry, outputs)
        return work

    def _recover(self, problem: str, out_of_memory: bool, steps: int) -> Error:
        if self.gpu.why_poisoned():
            self._failure = f"{self.device} has failed, and the process must restart: {problem}"
            logger.critical("%s", self._failure)
            return UnavailableError(self._failure)
        if not out_of_memory:
            return Error(f"{self.device} could not run a batch: {problem}")
        with self.gpu.current():
            self.gpu.trim(0)
        return UnavailableError(
            f"{self.device} ran out of memory for a batch of {steps} steps; retry, or send fewer steps at a time",
            code="overloaded",
        )


def _changes_nothing(op: Operation, work: Work) -> bool:
    """Whether it copies a whole buffer to one that is laid out alike."""
    source, target = op.source, op.target
    if not isinstance(op, Copy) or op.repeat or STATES in (source.slot, target.slot):
        return False
    return op.width == source.width == target.width and work.rows[source.axis].total == work.rows[target.axis].total
