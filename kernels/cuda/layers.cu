// Every layer that is not recurrent. `x` is [N, width] and so is `y`, unless a kernel says otherwise.
#include "primitives.h"
#include "../functions.h"

using namespace rnnserve;

// One thread a value.

extern "C" __global__ void embed(const int* tokens, float* y, long long count, int width, const float* table) {
  const long long at = global_thread();
  if (at < count) y[at] = table[(long long)tokens[at / width] * width + at % width];
}

// `terms` is [3, period]: subtract, multiply, add. `x` may be `y`.
extern "C" __global__ void affine(const float* x, float* y, long long count, int period, const float* terms) {
  const long long at = global_thread();
  const int column = at % period;
  if (at < count) y[at] = multiply_add(x[at] - terms[column], terms[period + column], terms[2 * period + column]);
}

extern "C" __global__ void activate(const float* x, float* y, long long count, int kind, float alpha, float beta) {
  const long long at = global_thread();
  if (at < count) y[at] = apply(Function{FunctionKind(kind), alpha, beta}, x[at]);
}

// One warp a step.

// `terms` is [2, width]: gain, bias. Sums are doubles, since a float's square can overflow to a quiet 1 / infinity.
extern "C" __global__ void layer_norm(const float* x, float* y, int steps, int width, const float* terms,
                                      float eps_inside, float eps_outside) {
  const long long step = global_thread() / warp_size;
  const int lane = threadIdx.x % warp_size;
  if (step >= steps) return;
  x += step * width, y += step * width;
  double sum = 0, squares = 0;
  for (int column = lane; column < width; column += warp_size) sum += x[column];
  const double mean = sum_lanes<warp_size>(sum) / width;
  for (int column = lane; column < width; column += warp_size) squares += (x[column] - mean) * (x[column] - mean);
  const double scale = 1 / (sqrt(sum_lanes<warp_size>(squares) / width + eps_inside) + eps_outside);
  for (int column = lane; column < width; column += warp_size) {
    y[column] = multiply_add(float((x[column] - mean) * scale), terms[column], terms[width + column]);
  }
}

extern "C" __global__ void softmax(const float* x, float* y, int steps, int width, int logarithm) {
  const long long step = global_thread() / warp_size;
  const int lane = threadIdx.x % warp_size;
  if (step >= steps) return;
  x += step * width, y += step * width;
  float top = x[0], sum = 0;  // a NaN that `top` misses still reaches `sum`
  for (int column = lane; column < width; column += warp_size) top = at_least(top, x[column]);
  for (int distance = warp_size / 2; distance > 0; distance /= 2) {
    top = at_least(top, __shfl_xor_sync(whole_warp, top, distance));
  }
  for (int column = lane; column < width; column += warp_size) sum += exponential(x[column] - top);
  sum = sum_lanes<warp_size>(sum);
  for (int column = lane; column < width; column += warp_size) {
    y[column] = logarithm ? x[column] - top - logf(sum) : exponential(x[column] - top) / sum;
  }
}

// blockIdx.x is a row's rank, and the blocks along y share out that row's values.

RNNSERVE_INLINE int first_in_row() { return blockIdx.y * blockDim.x + threadIdx.x; }
RNNSERVE_INLINE int stride_in_row() { return gridDim.y * blockDim.x; }

extern "C" __global__ void add_positions(const float* x, float* y, const Row* rows, int width, const float* table) {
  const Row row = rows[blockIdx.x];
  const long long first = (long long)row.start * width;
  for (long long at = first_in_row(); at < (long long)row.length * width; at += stride_in_row()) {
    y[first + at] = x[first + at] + table[(long long)row.position * width + at];
  }
}

// In the rest, `y` is [kept steps, width].

extern "C" __global__ void keep_last(const float* x, float* y, const Row* rows, int width) {
  const Row row = rows[blockIdx.x];
  for (long long at = first_in_row(); at < (long long)row.keep * width; at += stride_in_row()) {
    y[(long long)row.kept_start * width + at] = x[(long long)(row.start + row.length - row.keep) * width + at];
  }
}

// `hidden` is [B, width], with rows `state_size` apart.
extern "C" __global__ void keep_hidden(const float* hidden, float* y, const Row* rows, int width, int state_size) {
  const Row row = rows[blockIdx.x];
  for (int column = first_in_row(); column < row.keep * width; column += stride_in_row()) {
    y[(long long)row.kept_start * width + column] = hidden[(long long)blockIdx.x * state_size + column];
  }
}

// `accumulators` is [B, width]: the sums or maxima of earlier slices, unset at position 0.
extern "C" __global__ void pool(const float* x, float* y, const Row* rows, int width, double* accumulators, int mean) {
  const Row row = rows[blockIdx.x];
  x += (long long)row.start * width, accumulators += (long long)blockIdx.x * width;
  for (int column = first_in_row(); column < width; column += stride_in_row()) {
    double total = row.position ? accumulators[column] : mean ? 0.0 : x[column];
    for (long long step = 0; step < row.length; ++step) {
      const double value = x[step * width + column];
      total = mean ? total + value : (value > total || value != value) ? value : total;
    }
    accumulators[column] = total;
    if (row.keep) y[(long long)row.kept_start * width + column] = mean ? total / (row.position + row.length) : total;
  }
}
