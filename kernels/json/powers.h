// Powers of ten over float32's range and a little more, good to a few ulps of a double.
#pragma once

#include <array>

namespace rnnserve::json {

inline double power_of_ten(int exponent) {
  constexpr int kLimit = 60;
  static constexpr auto table = [] {
    std::array<double, 2 * kLimit + 1> powers{};
    double power = 1;
    for (int k = 0; k <= kLimit; ++k, power *= 10) {
      powers[kLimit + k] = power;
      powers[kLimit - k] = 1 / power;
    }
    return powers;
  }();
  return table[kLimit + exponent];
}

}  // namespace rnnserve::json
