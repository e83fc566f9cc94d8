// float32 -> the JSON number that reads back as it, through a double or directly, in nine digits or fewer.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>

#include "powers.h"

namespace rnnserve::json {

constexpr size_t kMaxNumberBytes = 16;  // -0.0000123456789
constexpr size_t kNumberOverrun = 16;   // bytes that writing may touch past that

// A finite float is digits * 10^(exponent - 8), where digits has nine places (or is 0).
struct Decimal {
  uint32_t digits;
  int exponent;
};

// No branches, so that a loop of these overlaps well.
inline Decimal to_decimal(float value) {
  const double size = std::fabs(double(value));
  uint64_t bits;
  std::memcpy(&bits, &size, 8);
  const int binary = bits ? int(bits >> 52) - 1023 : 0;
  int exponent = (binary * 1233) >> 12;  // log10(2) = 1233 / 4096
  exponent += size >= power_of_ten(exponent + 1);
  const double scale = power_of_ten(8 - exponent), scaled = size * scale;

  // Anything nearer than half the gap to the next float reads back the same. Below a power of two the gap is half.
  const uint64_t half_gap_bits = uint64_t(std::max(binary - (bits << 12 == 0), -126) - 24 + 1023) << 52;
  double half_gap;
  std::memcpy(&half_gap, &half_gap_bits, 8);
  const double reach = half_gap * scale * 0.99999;
  const auto nearest = [&](double inverse, int32_t unit) { return int32_t(scaled * inverse + 0.5) * unit; };
  const int32_t nine = nearest(1, 1), eight = nearest(0.1, 10), seven = nearest(0.01, 100);
  int32_t digits = nine + ((eight - nine) & -int32_t(std::fabs(eight - scaled) < reach));
  digits += (seven - digits) & -int32_t(std::fabs(seven - scaled) < reach);
  const bool carried = digits >= 1000000000;
  return {uint32_t(carried ? 100000000 : digits), exponent + carried};
}

// Eight digits, one in each byte, the first lowest.
inline uint64_t spread_digits(uint64_t number) {
  const uint64_t fours = number / 10000 | (number % 10000) << 32;
  const uint64_t hundreds = (fours * 10486 >> 20) & 0x0000007f0000007f;
  const uint64_t twos = hundreds | (fours - hundreds * 100) << 16;
  const uint64_t tens = (twos * 103 >> 10) & 0x000f000f000f000f;
  return tens | (twos - tens * 10) << 8;
}

// Always with a point or an exponent, so that it is read as a float.
inline char* write_decimal(char* at, bool negative, Decimal number) {
  const int exponent = number.exponent;
  const char first = char('0' + number.digits / 100000000);
  const uint64_t spread = spread_digits(number.digits % 100000000), rest = spread | 0x3030303030303030;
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
  const uint64_t decimals = rest >> 8 * point;
  *at = first;
  std::memcpy(at + 1, &rest, 8);
  at[1 + point] = '.';
  std::memcpy(at + 2 + point, &decimals, 8);
  at += 2 + std::max(more, point + 1);
  if (!scientific) return at;
  const int size = std::abs(exponent);
  const char suffix[] = {'e', exponent < 0 ? '-' : '+', char('0' + size / 10), char('0' + size % 10)};
  std::memcpy(at, suffix, 4);
  return at + 4;
}

// "[a,b,c]". Returns null if a value is not finite.
inline char* write_floats(char* at, const float* values, size_t count) {
  constexpr size_t kRun = 32;  // converted together: no conversion waits for the place of the one before
  Decimal decimals[kRun];
  *at++ = '[';
  for (size_t start = 0; start < count; start += kRun) {
    const size_t run = std::min(kRun, count - start);
    for (size_t k = 0; k < run; ++k) {
      if (!std::isfinite(values[start + k])) return nullptr;
      decimals[k] = to_decimal(values[start + k]);
    }
    for (size_t k = 0; k < run; ++k) {
      at = write_decimal(at, std::signbit(values[start + k]), decimals[k]);
      *at++ = ',';
    }
  }
  at -= count > 0;
  *at++ = ']';
  return at;
}

}  // namespace rnnserve::json
