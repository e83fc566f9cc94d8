// rnnserve._native. Its Python signatures are in service/rnnserve/_native.pyi.
#include <algorithm>
#include <cstdint>

#include "known_head.h"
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

// As _native.pyi describes it.
nb::object counted_bytes(const nb::bytes& message, const nb::bytes& before, const nb::bytes& after) {
  const auto text = [](const nb::bytes& bytes) { return std::string_view(bytes.c_str(), bytes.size()); };
  const std::optional<std::string_view> body = counted_body(text(message), text(before), text(after));
  return body ? nb::object(nb::bytes(body->data(), body->size())) : nb::none();
}

}  // namespace
}  // namespace rnnserve

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // models often live until the interpreter exits
  module.def("first_non_finite", rnnserve::first_non_finite);
  module.def("counted_body", rnnserve::counted_bytes);
  rnnserve::bind_cpu(module);
  rnnserve::bind_json(module);
}
