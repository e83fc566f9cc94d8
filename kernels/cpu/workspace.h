// What an operation works on: a chunk of consecutive steps of a group of sequences.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "step_threads.h"
#include "memory.h"

namespace rnnserve::cpu {

struct Sequence {
  size_t length, keep, position;  // as in the batch
  size_t index, first_step, first_output;
  double* accumulator;
};

// As in compiler/operations.py and model/timeline.py.
struct AxisShape {
  RowKind kind;
  int64_t offset, stride;
  size_t length(size_t steps) const { return stride == 1 ? steps + offset : stride ? (steps + offset) / stride : offset; }
};

enum : int { kSteps, kTimespans, kStates, kOutputs, kFirstWorkingSlot };

struct BufferRef {
  int slot = -1, axis = 0, width = 0;  // no slot: there is none
};

// Of a sequence's `length` steps on an axis, those from `first` to `end` are in the chunk.
struct Span {
  int64_t first, end, length;
  size_t row;  // of `first`, unless the axis is step-major
};

// Where each sequence's steps are in a buffer. RowKind::steps is step-major, and sequences are sorted longest first,
// so those alive at a step are the first few. The other kinds are in the order of the caller's memory.
struct Axis {
  std::vector<Span> spans;
  std::vector<int> starts;  // [steps + 1]: where each step's rows begin; empty unless step-major
  int rows;

  int steps() const { return int(starts.size()) - 1; }
  int alive(int step) const { return starts[step + 1] - starts[step]; }
  size_t row(size_t index, int64_t step) const {
    const Span& span = spans[index];
    return starts.empty() ? span.row + (step - span.first) : starts[step - span.first] + index;
  }
};

// One thread's memory, kept between calls.
struct Workspace {
  const Sequence* sequences;
  size_t count;
  bool is_first_chunk;
  std::vector<Axis> axes;
  Rows callers[kFirstWorkingSlot];
  std::vector<Buffer> slots;
  Buffer projected, states, carried;
  mutable Buffer pairs;  // the values of one product in fixed point
  std::vector<StageCall> calls;
  std::vector<Rows> spaces;  // of a routine
  const uint8_t* abandoned_flag;  // may be null
  StepThreads* step_threads;

  void multiply(const KernelSet& kernels, const PackedMatrix& matrix, Rows in, int rows, Rows out) const {
    const Packed& weight = matrix.packed();
    if (weight.fixed_point) in = quantize(weight, {{in}, {matrix.inputs()}}, rows, false);
    step_threads->share(weight, 0, weight.strips, rows, false, [&](int first, int end) { kernels.linear(weight, in, rows, out, first, end); });
  }

  // The result has one more row, for looking ahead.
  Rows quantize(const Packed& weight, const Operands& in, int rows, bool prefers_one) const {
    const Rows out = pairs.rows(rows + 1, weight.depth + 1);
    weight.fixed_point->quantize(weight, in, rows, prefers_one, out);
    return out;
  }

  // Long loops ask this, and leave the rest undone.
  bool abandoned() const { return abandoned_flag && __atomic_load_n(abandoned_flag, __ATOMIC_RELAXED); }

  int rows(BufferRef buffer) const { return axes[buffer.axis].rows; }
  Rows operator[](BufferRef buffer) {
    if (buffer.slot < kFirstWorkingSlot) return buffer.slot < 0 ? Rows{} : callers[buffer.slot];
    return slots[buffer.slot].rows(rows(buffer), buffer.width);
  }
  float* state(size_t index) const { return callers[kStates][sequences[index].index]; }

  size_t bytes() const {
    size_t floats = projected.capacity() + states.capacity() + carried.capacity() + pairs.capacity();
    for (const Buffer& slot : slots) floats += slot.capacity();
    return sizeof(float) * floats;
  }
};

struct Operation {
  virtual ~Operation() = default;
  virtual void run(Workspace& work) const = 0;
  BufferRef source, target;
  bool at_end = false;
  size_t members = 1;  // the most threads that it can keep busy on one row
};

}  // namespace rnnserve::cpu
