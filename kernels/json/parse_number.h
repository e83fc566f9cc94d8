// JSON number -> double, for callers that want a float32 or an integer.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>
#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "powers.h"

namespace rnnserve::json {

inline bool is_digit(char letter) { return unsigned(letter - '0') < 10; }

inline const char* skip_digits(const char* at, const char* end) {
  while (at < end && is_digit(*at)) ++at;
  return at;
}

// Correctly rounded. The text goes to strtod without its point, which a locale could spell otherwise.
__attribute__((noinline)) inline const char* parse_exactly(const char* at, const char* end, double& value) {
  const char* const start = at;
  at += at < end && *at == '-';
  const char* const whole = at;
  at = at < end && *at == '0' ? at + 1 : skip_digits(at, end);
  if (at == whole) return nullptr;
  std::string text(start, at);
  int64_t exponent = 0;
  if (at < end && *at == '.') {
    const char* const fraction = at + 1;
    if ((at = skip_digits(fraction, end)) == fraction) return nullptr;
    text.append(fraction, at);
    exponent = fraction - at;
  }
  if (at < end && (*at | 0x20) == 'e') {
    const bool negative = ++at < end && *at == '-';
    at += at < end && (*at == '-' || *at == '+');
    const char* const digits = at;
    int64_t written = 0;
    for (; at < end && is_digit(*at); ++at) written = written < (int64_t(1) << 40) ? written * 10 + (*at - '0') : written;
    if (at == digits) return nullptr;
    exponent += negative ? -written : written;
  }
  value = std::strtod((text + 'e' + std::to_string(exponent)).c_str(), nullptr);
  return at;
}

// The digits at the start of eight bytes, as an eight-digit number with zeros after them.
inline uint64_t leading_digits(const char* at, int& count) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  uint64_t word;
  std::memcpy(&word, at, 8);
  word ^= 0x3030303030303030;
  const uint64_t others = (word | (word + 0x7676767676767676)) & 0x8080808080808080;
  count = others ? __builtin_ctzll(others) / 8 : 8;
  word &= ((others & -others) >> 7) - 1;
  word = (word * 10 + (word >> 8)) & 0x00ff00ff00ff00ff;
  word = (word * 100 + (word >> 16)) & 0x0000ffff0000ffff;
  return (word * 10000 + (word >> 32)) & 0xffffffff;
}

// The digits at the start of 16 bytes, as a 16-digit number with zeros after them.
inline int64_t leading_decimals(const char* at, int& count) {
#if defined(__SSE2__)
  const __m128i values = _mm_sub_epi8(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at)), _mm_set1_epi8('0'));
  count = __builtin_ctz(~_mm_movemask_epi8(_mm_cmpeq_epi8(_mm_min_epu8(values, _mm_set1_epi8(9)), values)));
  static constexpr char masks[32] = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1};
  const __m128i digits = _mm_and_si128(values, _mm_loadu_si128(reinterpret_cast<const __m128i*>(masks + 16 - count)));
  const __m128i twos = _mm_srli_epi16(_mm_mullo_epi16(digits, _mm_set1_epi16(10 << 8 | 1)), 8);
  const __m128i fours = _mm_madd_epi16(twos, _mm_set1_epi32(1 << 16 | 100));
  uint64_t eights;
  _mm_storel_epi64(reinterpret_cast<__m128i*>(&eights), _mm_madd_epi16(_mm_packs_epi32(fours, fours), _mm_set1_epi32(1 << 16 | 10000)));
  return int64_t((eights & 0xffffffff) * 100000000 + (eights >> 32));
#else
  int second_count;
  const uint64_t first = leading_digits(at, count), second = leading_digits(at + 8, second_count);
  const uint64_t both = -uint64_t(count >> 3);
  count += second_count & both;
  return int64_t(first * 100000000 + (second & both));
#endif
}

// Returns the end of the number, or null if there is none. `value` rounds to the same float32 as the correctly
// rounded double does, and a whole number below 2^53 is exact.
__attribute__((always_inline)) inline const char* parse_number(const char* const start, const char* end, double& value) {
  constexpr int kLookAhead = 40;  // covers every read below but skip_digits'
  char padded[2 * kLookAhead];
  const char* at = start;
  if (end - start < kLookAhead) {
    std::memset(padded, 0, sizeof padded);
    at = static_cast<const char*>(std::memcpy(padded, start, end - start));
  }
  const char* const origin = at;
  const uint64_t negative = *at == '-';
  at += negative;
  if (!is_digit(*at)) return nullptr;
  int64_t whole = *at++ - '0';
  for (int digits = 1; is_digit(*at); ++digits) {
    if (whole == 0) return parse_exactly(start, end, value);  // tested last, since real data make it unpredictable
    if (digits == 9) return parse_exactly(start, end, value);
    whole = whole * 10 + (*at++ - '0');
  }
  double size = double(whole);
  if (*at == '.') {
    // The first 16 decimals, with no branch on how many there are: that is where a parser's time goes.
    int count;
    size += double(leading_decimals(at + 1, count)) * 1e-16;
    if (count == 0) return nullptr;
    at += 1 + count;
    if (count == 16) {
      int more;
      leading_digits(at, more);
      if (more == 8 || size < 1e-4) return parse_exactly(start, end, value);  // what was dropped could matter
      at += more;
    }
  }
  if ((*at | 0x20) == 'e') {
    if (at[1] != '-' || !is_digit(at[2]) || (is_digit(at[3]) && is_digit(at[4]))) return parse_exactly(start, end, value);
    int exponent = at[2] - '0';
    at += 3;
    if (is_digit(*at)) exponent = exponent * 10 + (*at++ - '0');
    if (exponent > 20 || size >= 10) return parse_exactly(start, end, value);
    size *= power_of_ten(-exponent);
  }
  uint64_t bits;
  std::memcpy(&bits, &size, 8);
  // The error is under 1e-12 of the value, or 2^14 of the 29 bits that float32 drops: too near a tie, and it counts.
  if (((bits + (1 << 15) - (1 << 28)) & ((1 << 29) - 1)) < (1 << 16)) return parse_exactly(start, end, value);
  bits |= negative << 63;
  std::memcpy(&value, &bits, 8);
  return start + (at - origin);
}

}  // namespace rnnserve::json
