// For the kernels that keep vectors [B, vectors_size] in device memory. One block a row.
// `hidden` and `cell` point into the first row of the states, [B, state_size].
#include "vectors.h"

using namespace rnnserve;

extern "C" __global__ void load_states(float* vectors, const float* hidden, const float* cell, int state_size) {
  const long long rank = blockIdx.x;
  load_state(vectors + rank * vectors_size, hidden + rank * state_size, cell + rank * state_size);
}

extern "C" __global__ void store_states(const float* vectors, const Row* rows, float* hidden, float* cell,
                                        int state_size) {
  const long long rank = blockIdx.x;
  store_state(vectors + rank * vectors_size, rows[rank].length, hidden + rank * state_size, cell + rank * state_size);
}
