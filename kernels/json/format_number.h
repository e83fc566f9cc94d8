// float32 -> the JSON number that reads back as it, through a double or directly, in nine digits or fewer.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>

#include "powers.h"

#define RNNSERVE_JSON_INLINE inline __attribute__((always_inline))

namespace rnnserve::json {

constexpr size_t kMaxNumberBytes = 16;  // -0.0000123456789
constexpr size_t kNumberOverrun = 16;   // bytes that writing may touch past that

constexpr int kRun = 64;  // numbers converted together, in loops that vectorise

// A finite float is first.rest * 10^exponent. `high` and `low` are the rest: four digits each, one to a byte.
struct Decimals {
  int32_t first[kRun], exponent[kRun];
  uint32_t high[kRun], low[kRun];
};

RNNSERVE_JSON_INLINE uint32_t spread_digits(uint32_t four) {
  const uint32_t hundreds = four * 10486 >> 20, twos = hundreds | (four - hundreds * 100) << 16;
  const uint32_t tens = (twos * 103 >> 10) & 0x000f000f;
  return tens | (twos - tens * 10) << 8;
}

RNNSERVE_JSON_INLINE void to_decimals(const float* values, int count, Decimals& out) {
  double bounds[kRun], scales[kRun], reaches[kRun];
  for (int k = 0; k < count; ++k) {
    const double size = std::fabs(double(values[k]));
    uint64_t bits;
    std::memcpy(&bits, &size, 8);
    const int binary = int(bits >> 52) - 1023;
    out.exponent[k] = binary == -1023 ? 0 : (binary * 1233) >> 12;  // log10(2) = 1233 / 4096; this may be one short
    // Anything nearer than half the gap to the next float reads back the same. Below a power of two the gap is half.
    bits = (bits - 1) & 0x7ff0000000000000;
    double power;
    std::memcpy(&power, &bits, 8);
    reaches[k] = (size > 0x1p-126 ? power : 0x1p-126) * (0x1p-24 * 0.99999);
  }
  for (int k = 0; k < count; ++k) {
    bounds[k] = power_of_ten(out.exponent[k] + 1);
    scales[k] = power_of_ten(8 - out.exponent[k]);
  }
  double nearest[kRun];
  for (int k = 0; k < count; ++k) {
    const double size = std::fabs(double(values[k]));
    const double short_by = 0.5 + std::copysign(0.5, size - bounds[k]);  // a comparison would not vectorise
    const double scale = scales[k] * (1 - 0.9 * short_by), scaled = size * scale, reach = reaches[k] * scale;
    const auto whole = [](double x) __attribute__((always_inline)) { return x + 0x1p52 - 0x1p52; };
    const double eight = whole(scaled * 0.1) * 10, seven = whole(scaled * 0.01) * 100;
    const double longer = std::fabs(eight - scaled) < reach ? eight : whole(scaled);
    nearest[k] = std::fabs(seven - scaled) < reach ? seven : longer;
    out.exponent[k] += int32_t(short_by);
  }
  for (int k = 0; k < count; ++k) {
    const int32_t rounded = int32_t(nearest[k]);
    const uint32_t carried = rounded >= 1000000000, digits = rounded - carried * 900000000;
    const uint32_t five = digits / 10000, first = five / 10000;
    out.exponent[k] += carried;
    out.first[k] = first;
    out.high[k] = spread_digits(five - first * 10000);
    out.low[k] = spread_digits(digits - five * 10000);
  }
}

// Always with a point or an exponent, so that it is read as a float.
RNNSERVE_JSON_INLINE char* write_decimal(char* at, bool negative, const Decimals& decimals, int k) {
  const int exponent = decimals.exponent[k];
  const char first = char('0' + decimals.first[k]);
  const uint64_t spread = decimals.high[k] | uint64_t(decimals.low[k]) << 32, rest = spread | 0x3030303030303030;
  const int more = (70 - __builtin_clzll(spread << 1 | 1)) / 8;  // digits after the first, without trailing zeros
  *at = '-';
  at += negative;
  if (exponent < 0 && exponent >= -5) {
    std::memcpy(at, "0.000000", 8);
    at += 1 - exponent;
    *at = first;
    std::memcpy(at + 1, &rest, 8);
    return at + 1 + more;
  }
  const bool scientific = exponent < 0 || exponent > 7;
  const int point = scientific ? 0 : exponent;
  const uint64_t fraction = rest >> 8 * point;
  *at = first;
  std::memcpy(at + 1, &rest, 8);
  at[1 + point] = '.';
  std::memcpy(at + 2 + point, &fraction, 8);
  at += 2 + std::max(more, point + 1);
  if (!scientific) return at;
  const int size = std::abs(exponent);
  const char suffix[] = {'e', exponent < 0 ? '-' : '+', char('0' + size / 10), char('0' + size % 10)};
  std::memcpy(at, suffix, 4);
  return at + 4;
}

RNNSERVE_JSON_INLINE char* write_list(char* at, const float* values, size_t count) {
  Decimals decimals;
  *at++ = '[';
  for (const float* const end = values + count; values < end;) {
    const int run = int(std::min<size_t>(kRun, end - values));
    int finite = 1;
    for (int k = 0; k < run; ++k) finite &= std::fabs(values[k]) <= FLT_MAX;
    if (!finite) return nullptr;
    to_decimals(values, run, decimals);
    for (int k = 0; k < run; ++k) {
      at = write_decimal(at, std::signbit(*values++), decimals, k);
      *at++ = ',';
    }
  }
  at -= count > 0;
  *at++ = ']';
  return at;
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) inline char* write_list_avx2(char* at, const float* values, size_t count) {
  return write_list(at, values, count);
}
#endif

// "[a,b,c]". Returns null if a value is not finite.
inline char* write_floats(char* at, const float* values, size_t count) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return write_list_avx2(at, values, count);
#endif
  return write_list(at, values, count);
}

}  // namespace rnnserve::json
