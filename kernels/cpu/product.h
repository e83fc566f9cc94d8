// The matrix product, in tiles that fill the registers.
//
// Whatever the tile's shape, an output is its bias plus one multiply-add for each column in order, so a row's sums
// do not depend on the rows beside it.
#pragma once

#include "simd.h"

#define RNNSERVE_UNROLL _Pragma("GCC unroll 16")

namespace rnnserve::cpu {
namespace {

constexpr int kTileRows = 6;
constexpr int kBlockStrips = 6;  // 12 vectors: whole units for 1, 2, 3 or 4 gates
constexpr int kBlockVectors = kBlockStrips * kStripVectors;
constexpr int kStripFloats = kStripVectors * kLanes;
constexpr int kAccumulators = kLanes == 16 ? 24 : 12;  // of 32 or 16 registers

constexpr int smaller(int a, int b) { return a < b ? a : b; }

// Two middling tiles beat a full one and a thin one, which would wait on its loads.
constexpr int next_tile_rows(int remaining) {
  return remaining <= kTileRows ? remaining : remaining < 2 * kTileRows ? (remaining + 1) / 2 : kTileRows;
}

template <int TileRows, int Strips>
RNNSERVE_INLINE void multiply_tile(const float* weight, size_t strip_stride, const Operands& in, int row, Rows out) {
  constexpr int vectors = Strips * kStripVectors;
  const auto weight_vector = [&](int v) __attribute__((always_inline)) {
    return load(weight + v / kStripVectors * strip_stride + v % kStripVectors * kLanes);
  };
  Vector sums[TileRows][vectors];
  RNNSERVE_UNROLL for (int r = 0; r < TileRows; ++r) {
    RNNSERVE_UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] = weight_vector(v);
  }
  for (int part = 0; part < 2 && in.sizes[part]; ++part) {
    const size_t stride = in.rows[part].stride;
    const float* const end = in.rows[part][row] + in.sizes[part];
    _Pragma("GCC unroll 2") for (const float* column = in.rows[part][row]; column != end; ++column) {
      weight += kStripFloats;
      RNNSERVE_UNROLL for (int r = 0; r < TileRows; ++r) {
        const Vector value(column[r * stride]);
        RNNSERVE_UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] = multiply_add(value, weight_vector(v), sums[r][v]);
      }
    }
  }
  RNNSERVE_UNROLL for (int r = 0; r < TileRows; ++r) {
    RNNSERVE_UNROLL for (int v = 0; v < vectors; ++v) store(out[r] + v * kLanes, sums[r][v]);
  }
}

// Covers `strips` with the widest tiles that the registers hold, then with narrower ones.
template <int TileRows, int Strips = smaller(kBlockStrips, kAccumulators / kStripVectors / TileRows)>
RNNSERVE_OUTLINE void multiply_strips(const Packed& weight, int strip, int strips, const Operands& in, int row, Rows out) {
  for (; strips >= Strips; strips -= Strips, strip += Strips, out.data += Strips * kStripFloats) {
    multiply_tile<TileRows, Strips>(weight.data + strip * weight.strip_stride, weight.strip_stride, in, row, out);
  }
  if constexpr (Strips > 1) {
    if (strips) multiply_strips<TileRows, Strips - 1>(weight, strip, strips, in, row, out);
  }
}

constexpr int block_count(const Packed& weight) { return (weight.strips + kBlockStrips - 1) / kBlockStrips; }

// The sums of one block of outputs, for rows `row` to `row + tile_rows`, into the top left of `out`.
RNNSERVE_INLINE void multiply_block(const Packed& weight, int block, const Operands& in, int row, int tile_rows, Rows out) {
  const int strip = block * kBlockStrips, strips = smaller(kBlockStrips, weight.strips - strip);
  switch (tile_rows) {
    case 1: return multiply_strips<1>(weight, strip, strips, in, row, out);
    case 2: return multiply_strips<2>(weight, strip, strips, in, row, out);
    case 3: return multiply_strips<3>(weight, strip, strips, in, row, out);
    case 4: return multiply_strips<4>(weight, strip, strips, in, row, out);
    case 5: return multiply_strips<5>(weight, strip, strips, in, row, out);
    default: return multiply_strips<kTileRows>(weight, strip, strips, in, row, out);
  }
}

void linear(const Packed& weight, const Operands& in, int rows, Rows out) {
  for (int block = 0; block < block_count(weight); ++block) {
    for (int row = 0, tile_rows; row < rows; row += tile_rows) {
      tile_rows = next_tile_rows(rows - row);
      multiply_block(weight, block, in, row, tile_rows, {out[row] + block * kBlockVectors * kLanes, out.stride});
    }
  }
}

}  // namespace
}  // namespace rnnserve::cpu
