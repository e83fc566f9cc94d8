// The matrix product in float32, and the ways to walk a weight of either arithmetic.
#pragma once

#include "tiles.h"

namespace rnnserve::cpu {
namespace {

constexpr int kBlockVectors = kBlockStrips * kStripVectors;
constexpr size_t kLevelOneFloats = (32 << 10) / sizeof(float);

struct FloatingPoint {
  using Lanes = Vector;
  static constexpr int temporaries = 0;
  static RNNSERVE_INLINE Vector from(Vector stored) { return stored; }
  static RNNSERVE_INLINE Vector stored(Vector sums) { return sums; }
  static RNNSERVE_INLINE Vector add_product(Vector sums, const float* value, Vector weights) {
    return multiply_add(Vector(*value), weights, sums);
  }
};

// Tiles of even size beat full ones and a thin one, which would wait on its loads.
constexpr int next_tile(int remaining, int most) {
  if (remaining <= most) return remaining;
  const int tiles = (remaining + most - 1) / most;
  return (remaining + tiles - 1) / tiles;
}

// As multiply_tiles.
RNNSERVE_INLINE void multiply_rows(int tile_rows, const Packed& weight, int strip, int strips, const Terms& terms, int row, Rows out) {
  if (weight.fixed_point) return weight.fixed_point->multiply(tile_rows, weight, strip, strips, terms, row, out);
  multiply_tiles<FloatingPoint>(tile_rows, weight, strip, strips, terms, row, out);
}

// The same for the first row alone. By going `backwards` at every other step, it starts with the tile that is still in L1.
RNNSERVE_INLINE void multiply_row(const Packed& weight, int strip, int strips, const Terms& terms, float* out, bool backwards) {
  const size_t block_floats = kBlockStrips * weight.strip_stride;
  const bool only_half_fits = block_floats > kLevelOneFloats && block_floats <= 2 * kLevelOneFloats;
  for (int done = 0, width; done < strips; done += width) {
    width = only_half_fits ? next_tile(strips - done, kBlockStrips / 2) : next_tile(strips - done, kBlockStrips);
    const int offset = backwards ? strips - done - width : done;
    multiply_rows(1, weight, strip + offset, width, terms, 0, {out + offset * kStripFloats, 0});
  }
}

void linear(const Packed& weight, Rows in, int rows, Rows out, int first, int end) {
  const Terms terms{{{in, 0, weight.depth, weight.start(), false}}, 1};
  for (int strip = first; strip < end; strip += kBlockStrips) {
    for (int row = 0, tile_rows; row < rows; row += tile_rows) {
      tile_rows = next_tile(rows - row, kTileRows);
      multiply_rows(tile_rows, weight, strip, smaller(kBlockStrips, end - strip), terms, row, {out[row] + strip * kStripFloats, out.stride});
    }
  }
}

}  // namespace
}  // namespace rnnserve::cpu
