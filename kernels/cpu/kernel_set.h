// The boundary between the engine, which is compiled once, and the SIMD kernels, compiled once for each instruction
// set. Only plain data crosses it: were both sides to instantiate one std template, the linker could give the
// AVX-512 copy to every CPU.
#pragma once

#include <math.h>

#include <cstddef>

#define RNNSERVE_INLINE inline __attribute__((always_inline))
#define RNNSERVE_OUTLINE __attribute__((noinline))
#include "../cells.h"
#include "../operations.h"

namespace rnnserve::cpu {

constexpr int kMaxLanes = 16;
constexpr int kStripVectors = 2;
constexpr int kBlockStrips = 6;  // 12 vectors: whole units for 1, 2, 3 or 4 gates

// Every row is followed by padding, so kernels load and store whole vectors. Padding holds garbage.
struct Rows {
  float* data;
  size_t stride;
  RNNSERVE_INLINE float* operator[](size_t row) const { return data + row * stride; }
};

// What a stage's weight multiplies: one or two runs of columns, side by side.
struct Operands {
  Rows rows[2];
  int sizes[2];  // the second is 0 if unused
};

struct FixedPointKernels;

// A [G, units, depth] weight and its bias. Output vector v holds gate v % G of units v / G * lanes onwards, so that a
// unit's gates are computed together. Vectors are stored in pairs: [strips][depth][2][lanes].
struct Packed {
  const float *data, *bias;
  size_t strip_stride;
  int strips, depth;
  int grain;  // this many strips hold whole units

  // Null for float32. Otherwise `data` and `depth` are in pairs of int16, as fixed_point.cpp describes.
  const FixedPointKernels* fixed_point;
  const float* scales;  // an output is its sum * its scale * the row's largest value + its bias
  float top;

  RNNSERVE_INLINE const float* start() const { return fixed_point ? nullptr : bias; }  // of each sum
};

// A run of a weight's columns, times as many columns of `values`.
struct Term {
  Rows values;
  int first, columns;
  const float* start;       // one row, laid out as the outputs are; null is zeros
  bool adds;                // to the output, or else replaces it
  bool is_partial = false;  // a later product starts from it or adds to it, so in fixed point it stays an integer
};

struct Terms {
  Term each[2];  // one, in fixed point
  int count;
};

struct FixedPointKernels {
  // Each row of `out` is [the weight's `depth` pairs | their scale]. That is their largest magnitude, or with
  // `prefers_one`, 1 if that is a little more.
  void (*quantize)(const Packed& weight, const Operands& in, int rows, bool prefers_one, Rows out);
  // Some values of such a row, from number `first` on. It may overwrite a vector's worth after them.
  void (*round_values)(const float* values, int count, float factor, float* pairs, int first);
  void (*multiply)(int tile_rows, const Packed& weight, int strip, int strips, const Terms& terms, int row, Rows out);
};

// One stage of one step, for the first `rows` rows of each buffer.
struct StageCall {
  StageKind kind;
  const Custom* options;  // null for Standard
  Packed weight;
  int units, rows;
  Operands sources;
  Rows projected;  // the input's sums, laid out as `weight`'s outputs are
  Rows hidden, memory, target;
  Rows second_target;             // a second copy of the target, if not null
  Rows constants;        // one row for each constant
  Rows elapsed;          // one column; null is ones
  bool backwards;        // walk the weights from their end: true at odd steps
  int band;              // its size in strips, or 0 for no bands; see bands.h
  Rows carried;          // null unless the step looks ahead; [lower, upper][even, odd step] sums
  float* next_source;    // for looking ahead: the target, or in fixed point a row for its pairs
  bool look_ahead_valid;  // the step before this one looked ahead
};

// As in compiler/routine.py.
enum : int { kRegisters, kConstants, kPreviousStates, kNextStates, kScratchValues, kFirstBuffer };

constexpr int kBlockFloats = 512;  // that an instruction runs over at a time
constexpr int kRegisterFloats = kBlockFloats + kMaxLanes;

struct Place {
  int space, offset, stride;
};

// `runs` runs of `length` elements, each starting `jump` after the one before.
struct Piece {
  Place from;
  int length, runs, jump;
};

struct Instruction {
  int opcode;  // an Operator, or -1 for `function`
  Function function;
  Place target, operands[3];
  const Piece* pieces;      // if not null, it only fetches these, end to end
  const int* first_pieces;  // of each block, and one past the last
};

// Over the middle axis of [outer, count, inner].
struct Reduction {
  Operator kind;
  int outer, count, inner;
  bool squares;  // for a sum
};

struct KernelSet {
  const char* name;
  int lanes;
  // These two make the outputs of the weight's strips from `first` to `end`, in whole grains.
  void (*linear)(const Packed& weight, Rows in, int rows, Rows out, int first, int end);
  void (*stage)(const StageCall& call, int first, int end);
  void (*map)(const Instruction* instructions, int count, int size, const Rows* spaces, int rows);
  void (*reduce)(Reduction shape, Rows in, Rows out, int rows);
};

extern const KernelSet avx512_kernels, avx2_kernels, simd128_kernels;
extern const FixedPointKernels avx512_vnni_kernels, avx512_int16_kernels, avx2_vnni_kernels, avx2_int16_kernels,
    simd128_int16_kernels;

}  // namespace rnnserve::cpu
