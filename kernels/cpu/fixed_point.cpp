// The matrix product in 16-bit fixed point. Compiled once for each instruction set, as variant.cpp is.
//
// Two neighbouring columns share 32 bits, in the weights and in the values, so the tiles see one column where there are
// two. A row of values is scaled so that its largest magnitude becomes `top`, and backends/fixed_point.py scales each
// output's weights so that no such row can overflow an int32. The sums are then exact, in any order.
#include <string.h>

#include "tiles.h"

#if RNNSERVE_LANES == 16 && defined(__AVX512VNNI__)
#define RNNSERVE_VNNI(...) _mm512_dpwssd_epi32(__VA_ARGS__)
#elif RNNSERVE_LANES == 8 && defined(__AVXVNNI__)
#define RNNSERVE_VNNI(...) _mm256_dpwssd_avx_epi32(__VA_ARGS__)
#elif RNNSERVE_LANES == 16 && defined(__AVX512BW__)
#define RNNSERVE_PAIRS(...) _mm512_madd_epi16(__VA_ARGS__)
#elif RNNSERVE_LANES == 8 && defined(__AVX2__)
#define RNNSERVE_PAIRS(...) _mm256_madd_epi16(__VA_ARGS__)
#elif RNNSERVE_LANES == 4 && defined(__x86_64__)
#define RNNSERVE_PAIRS(...) _mm_madd_epi16(__VA_ARGS__)
#endif

#ifdef __AVX__
#define RNNSERVE_ADD "vpaddd %1, %0, %0"
#else
#define RNNSERVE_ADD "paddd %1, %0"
#endif

namespace rnnserve::cpu {
namespace {

typedef int32_t Integers __attribute__((vector_size(kLanes * 4)));
typedef long long Register __attribute__((vector_size(kLanes * 4)));  // as x86's intrinsics take it
typedef uint16_t Shorts __attribute__((vector_size(kLanes * 2)));

// Sums are unsigned, so that they may wrap: a step that looks ahead in vain multiplies values that are out of range.
struct FixedPoint {
  using Lanes = Bits;
  static constexpr int temporaries = 1;  // for a product before it is added
  static RNNSERVE_INLINE Bits from(Vector stored) { return Bits(stored.lanes); }
  static RNNSERVE_INLINE Vector stored(Bits sums) { return Floats(sums); }

  static RNNSERVE_INLINE Bits add_product(Bits sums, const float* value, Bits weights) {
    uint32_t pair;
    memcpy(&pair, value, sizeof pair);
    const Bits pairs = pair + Bits{};
#if defined(RNNSERVE_VNNI)
    return Bits(RNNSERVE_VNNI(Register(sums), Register(pairs), Register(weights)));
#elif defined(RNNSERVE_PAIRS)
    // Left to itself, the compiler reorders the additions and spills, or moves each sum from register to register.
    asm(RNNSERVE_ADD : "+v"(sums) : "v"(RNNSERVE_PAIRS(Register(pairs), Register(weights))));
    return sums;
#elif RNNSERVE_LANES == 4 && defined(__aarch64__)
    const int16x4_t values = vget_low_s16(int16x8_t(pairs));
    const int32x4_t evens = vmlal_lane_s16(int32x4_t(sums), vmovn_s32(int32x4_t(weights)), values, 0);
    return Bits(vmlal_lane_s16(evens, vshrn_n_s32(int32x4_t(weights), 16), values, 1));
#else
    const auto high = [](Bits both) { return Bits(Integers(both) >> 16); };
    return sums + high(pairs << 16) * high(weights << 16) + high(pairs) * high(weights);
#endif
  }
};

void multiply(int tile_rows, const Packed& weight, int strip, int strips, const Terms& terms, int row, Rows out) {
  multiply_tiles<FixedPoint>(tile_rows, weight, strip, strips, terms, row, out);
  const Term& term = terms.each[0];
  if (term.is_partial) return;
  const float *const scales = weight.scales + strip * kStripFloats, *const bias = weight.bias + strip * kStripFloats;
  for (int r = 0; r < tile_rows; ++r) {
    const Vector largest(term.values[row + r][weight.depth - term.first]);
    float* const sums = out[r];
    _Pragma("GCC unroll 2") for (int at = 0; at < strips * kStripFloats; at += kLanes) {
      const Vector exact = __builtin_convertvector(Integers(load(sums + at).lanes), Floats);
      store(sums + at, multiply_add(exact * load(scales + at), largest, load(bias + at)));
    }
  }
}

// Magnitudes are compared by their bits, which rank a NaN above everything.
RNNSERVE_INLINE Integers add_magnitudes(Integers most, const float* values, int count) {
  const auto add = [&](Integers bits) { most = bits > most ? bits : most; };
  int at = 0;
  for (; at + kLanes <= count; at += kLanes) add(Integers(magnitude(load(values + at)).lanes));
  if (at < count) {
    Integers places;
    for (int lane = 0; lane < kLanes; ++lane) places[lane] = lane;
    add(Integers(magnitude(load(values + at)).lanes) & (places < count - at));
  }
  return most;
}

void round_values(const float* values, int count, float factor, float* pairs, int first) {
  const Vector rounder(12582912.0f);  // 1.5 * 2^23: the sum's low bits are the rounded integer
  for (int at = 0; at < count; at += kLanes) {
    const Bits rounded = Bits(multiply_add(load(values + at), Vector(factor), rounder).lanes);
    const Shorts shorts = __builtin_convertvector(rounded, Shorts);
    memcpy(reinterpret_cast<char*>(pairs) + 2 * (first + at), &shorts, sizeof shorts);
  }
}

constexpr float kLeastScale = 1e-30f;  // so that zeros divide nothing by zero
constexpr float kNearOne = 0.125f;     // a row this large loses at most three bits to a scale of 1

void quantize(const Packed& weight, const Operands& in, int rows, bool prefers_one, Rows out) {
  for (int row = 0; row < rows; ++row) {
    Integers most = Integers(Vector(kLeastScale).lanes);
    for (int part = 0; part < 2 && in.sizes[part]; ++part) most = add_magnitudes(most, in.rows[part][row], in.sizes[part]);
    int32_t bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) bits = most[lane] > bits ? most[lane] : bits;
    float largest;
    memcpy(&largest, &bits, sizeof largest);
    if (prefers_one && largest >= kNearOne && largest < 1) largest = 1;
    for (int part = 0; part < 2 && in.sizes[part]; ++part) {
      round_values(in.rows[part][row], in.sizes[part], weight.top / largest, out[row], part * in.sizes[0]);
    }
    out[row][weight.depth] = largest <= FLT_MAX ? largest : NAN;  // an infinity leaves no sign that could be trusted
  }
}

}  // namespace

#define RNNSERVE_DEFINE(name) const FixedPointKernels name##_kernels = {quantize, round_values, multiply}
#define RNNSERVE_EXPAND(name) RNNSERVE_DEFINE(name)
RNNSERVE_EXPAND(RNNSERVE_VARIANT);

}  // namespace rnnserve::cpu
