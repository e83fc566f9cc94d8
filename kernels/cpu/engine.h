// Runs a program on a batch: a group of sequences and a chunk of steps at a time, through every operation, so that
// values stay in cache and memory does not grow with the number of steps.
#pragma once

#include <vector>

#include "workspace.h"

namespace rnnserve::cpu {

struct Arrays {
  Rows rows[kFirstWorkingSlot];
  const uint8_t* abandoned;  // set by another thread; or null
};

// The instruction sets that this CPU has, fastest first.
std::vector<const KernelSet*> available_kernels();

// The fastest that this CPU has for vectors of that many lanes, which must be those of a set above.
const FixedPointKernels* fixed_point_kernels(int lanes);

struct Engine {
  Engine() = default;
  Engine(const Engine&) = delete;

  const KernelSet* kernels;
  int threads;
  size_t members = 1;  // the most threads that can share a step
  size_t whole_cores;  // within any CPU quota
  std::vector<std::unique_ptr<Operation>> operations;
  std::vector<AxisShape> axes;
  size_t slots, widest;

  // From the signature.
  size_t input_columns, output_columns, state_size, accumulator_size, work_per_step, overhead_steps;
  size_t shortest = 1, longest = SIZE_MAX, max_position = SIZE_MAX;
  bool runs_whole;
  std::vector<std::pair<size_t, uint32_t>> vocabularies;  // each column of tokens, and how many there are

  void advance(const Arrays& arrays, std::vector<Sequence>& sequences) const;

 private:
  void run_group(const Sequence* sequences, size_t count, Workspace& work) const;
};

}  // namespace rnnserve::cpu
