// A tiled matrix product, for when cuBLAS is missing or fails its check.
#include "primitives.h"

using namespace rnnserve;

// As in products.py. Each of a block's side * side threads sums a patch * patch part of the block's tile.
constexpr int side = 16, patch = 4, tile = side * patch, depth = 16, pitch = tile + 1;

// Copies [tile, depth] values of a matrix, transposed, with zeros past its edges.
RNNSERVE_INLINE void load_tile(float* into, const float* matrix, int stride, int rows, int columns) {
  for (int at = threadIdx.x; at < tile * depth; at += side * side) {
    const int row = at / depth, column = at % depth;
    into[column * pitch + row] = row < rows && column < columns ? matrix[(long long)row * stride + column] : 0.0f;
  }
}

// y [rows, outputs] = x [rows, inputs] * transposed weight [outputs, inputs], plus y itself if `accumulate`.
extern "C" __global__ void __launch_bounds__(side * side)
    product(const float* x, int x_stride, const float* weight, float* y, int rows, int outputs, int inputs,
            int accumulate) {
  float* x_tile = shared_floats();
  float* weight_tile = x_tile + depth * pitch;
  const int first_row = blockIdx.x * tile, first_output = blockIdx.y * tile;
  const int down = threadIdx.x / side, across = threadIdx.x % side;
  x += (long long)first_row * x_stride, weight += (long long)first_output * inputs;

  float sums[patch][patch] = {};
  for (int done = 0; done < inputs; done += depth) {
    load_tile(x_tile, x + done, x_stride, rows - first_row, inputs - done);
    load_tile(weight_tile, weight + done, inputs, outputs - first_output, inputs - done);
    __syncthreads();  // the tiles are loaded
#pragma unroll
    for (int k = 0; k < depth; ++k) {
#pragma unroll
      for (int i = 0; i < patch; ++i) {
        const float value = x_tile[k * pitch + i * side + down];
#pragma unroll
        for (int j = 0; j < patch; ++j) {
          sums[i][j] = multiply_add(value, weight_tile[k * pitch + j * side + across], sums[i][j]);
        }
      }
    }
    __syncthreads();  // the tiles are free
  }
#pragma unroll
  for (int i = 0; i < patch; ++i) {
#pragma unroll
    for (int j = 0; j < patch; ++j) {
      const int row = first_row + i * side + down, output = first_output + j * side + across;
      const long long at = (long long)row * outputs + output;
      if (row < rows && output < outputs) y[at] = accumulate ? y[at] + sums[i][j] : sums[i][j];
    }
  }
}
