// rnnserve._native. Its Python signatures are in service/rnnserve/_native.pyi.
#include <algorithm>
#include <cstdint>

#include "python.h"

namespace rnnserve {
namespace {

// The flat index of the first NaN or infinity, or -1.
int64_t first_non_finite(nb::handle array) {
  const ArrayView view(array, 'f');
  const auto carry = [bytes = view.data<const char>()](size_t at) {
    uint32_t bits;
    std::memcpy(&bits, bytes + at * sizeof bits, sizeof bits);
    return (bits & 0x7f800000u) + 0x00800000u;  // an exponent of all ones carries into the top bit
  };
  const size_t size = view.size();
  const ReleaseGilIf release(size > 1 << 18);
  uint32_t any = 0;
#pragma GCC unroll 4
  for (size_t at = 0; at < size; ++at) any |= carry(at);  // no early exit, so that it vectorises
  for (size_t at = 0; any >> 31 && at < size; ++at) {
    if (carry(at) >> 31) return int64_t(at);
  }
  return -1;
}

}  // namespace
}  // namespace rnnserve

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // models often live until the interpreter exits
  module.def("first_non_finite", rnnserve::first_non_finite);
  rnnserve::bind_cpu(module);
  rnnserve::bind_json(module);
}
