// The matrix product, in tiles that fill the registers, for either arithmetic: product.h has float32, and
// fixed_point.cpp has int16.
//
// Whatever the tile's shape, a term is its start plus one multiply-add for each column in order, so a row's sums do not
// depend on the rows beside it.
#pragma once

#include "simd.h"

namespace rnnserve::cpu {
namespace {

constexpr int kStripFloats = kStripVectors * kLanes;
constexpr int kVectorRegisters = kLanes == 16 ? 32 : 16, kAccumulators = kVectorRegisters * 3 / 4;
constexpr int kTileRows = kAccumulators / kStripVectors;  // the taller a tile, the less it reads of the weights
constexpr int kPrefetchFloats = 512;

template <class Arithmetic, int TileRows, int Strips>
RNNSERVE_INLINE void multiply_tile(const Packed& packed, int strip, const Term& term, int row, Rows out) {
  constexpr int vectors = Strips * kStripVectors;
  const size_t strip_stride = packed.strip_stride, stride = term.values.stride;
  const float* weight = packed.data + strip * strip_stride + term.first * kStripFloats;
  const auto weight_at = [&](int v) __attribute__((always_inline)) {
    return weight + v / kStripVectors * strip_stride + v % kStripVectors * kLanes;
  };
  typename Arithmetic::Lanes sums[TileRows][vectors];
  RNNSERVE_UNROLL for (int v = 0; v < vectors; ++v) {
    const auto start = Arithmetic::from(term.start ? load(term.start + strip * kStripFloats + v * kLanes) : Vector(0.0f));
    RNNSERVE_UNROLL for (int r = 0; r < TileRows; ++r) sums[r][v] = start;
  }
  const float* const end = term.values[row] + term.columns;
  _Pragma("GCC unroll 2") for (const float* column = term.values[row]; column != end; ++column, weight += kStripFloats) {
    if constexpr (TileRows > 2) {  // a lower tile waits on bandwidth, not on latency
      RNNSERVE_UNROLL for (int v = 0; v < vectors; v += kMaxLanes / kLanes) __builtin_prefetch(weight_at(v) + kPrefetchFloats);
    }
    // The tile's shorter side varies fastest, since that side is held in the few spare registers.
    RNNSERVE_UNROLL for (int k = 0; k < TileRows * vectors; ++k) {
      const int r = TileRows < vectors ? k % TileRows : k / vectors, v = TileRows < vectors ? k / TileRows : k % vectors;
      sums[r][v] = Arithmetic::add_product(sums[r][v], column + r * stride, Arithmetic::from(load(weight_at(v))));
    }
  }
  if (term.adds) {
    RNNSERVE_UNROLL for (int r = 0; r < TileRows; ++r) {
      RNNSERVE_UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] = sums[r][v] + Arithmetic::from(load(out[r] + v * kLanes));
    }
  }
  RNNSERVE_UNROLL for (int r = 0; r < TileRows; ++r) {
    RNNSERVE_UNROLL for (int v = 0; v < vectors; ++v) store(out[r] + v * kLanes, Arithmetic::stored(sums[r][v]));
  }
}

// In strips. Beside its sums, a tile holds its shorter side, one vector of the other, and what the arithmetic needs.
template <class Arithmetic>
constexpr int widest_tile(int rows) {
  int strips = smaller(kBlockStrips, kTileRows / rows);
  while (rows * strips * kStripVectors + smaller(rows, strips * kStripVectors) + 1 + Arithmetic::temporaries > kVectorRegisters) --strips;
  return strips;
}

// Covers `strips` with the widest tiles that the registers hold, then with narrower ones.
template <class Arithmetic, int TileRows, int Strips = widest_tile<Arithmetic>(TileRows)>
RNNSERVE_OUTLINE void multiply_strips(const Packed& weight, int strip, int strips, const Terms& terms, int row, Rows out) {
  for (; strips >= Strips; strips -= Strips, strip += Strips, out.data += Strips * kStripFloats) {
    _Pragma("GCC unroll 1") for (int term = 0; term < terms.count; ++term) {
      multiply_tile<Arithmetic, TileRows, Strips>(weight, strip, terms.each[term], row, out);
      asm volatile("" ::: "memory");  // or the compiler keeps one term's sums for the next, and spills them
    }
  }
  if constexpr (Strips > 1) {
    if (strips) multiply_strips<Arithmetic, TileRows, Strips - 1>(weight, strip, strips, terms, row, out);
  }
}

// The sums of `strips`, for rows `row` to `row + tile_rows`, into the top left of `out`.
template <class Arithmetic, int TileRows = 1>
RNNSERVE_INLINE void multiply_tiles(int tile_rows, const Packed& weight, int strip, int strips, const Terms& terms, int row, Rows out) {
  if constexpr (TileRows < kTileRows) {
    if (tile_rows != TileRows) return multiply_tiles<Arithmetic, TileRows + 1>(tile_rows, weight, strip, strips, terms, row, out);
  }
  multiply_strips<Arithmetic, TileRows>(weight, strip, strips, terms, row, out);
}

}  // namespace
}  // namespace rnnserve::cpu
