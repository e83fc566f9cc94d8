// Moves one sequence's state into its vectors and back. All the threads of a block call these together.
#pragma once

#include "program.h"

namespace rnnserve {

RNNSERVE_INLINE void load_state(float* vectors, const float* hidden, const float* cell) {
  for (int at = threadIdx.x; at < vectors_size; at += blockDim.x) {
    const bool in_cell = at >= cell_at && at < cell_at + cell_size;
    vectors[at] = at < hidden_size ? hidden[at] : in_cell ? cell[at - cell_at] : 0.0f;
  }
}

RNNSERVE_INLINE void store_state(const float* vectors, int steps, float* hidden, float* cell) {
  for (int at = threadIdx.x; at < hidden_size; at += blockDim.x) {
    hidden[at] = vectors[steps % 2 * other_hidden_at + at];
    if (cell_size > 0) cell[at] = vectors[cell_at + at];
  }
}

}  // namespace rnnserve
