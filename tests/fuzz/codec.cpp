// libFuzzer's entry to the JSON codec. The C library is the judge of numbers; compare.py judges whole documents.
#include <cassert>

#include "../../kernels/json/format_number.h"
#include "../../kernels/json/parse_number.h"
#include "../../kernels/json/reader.h"

using namespace rnnserve::json;

static bool same_bits(float a, float b) { return std::memcmp(&a, &b, sizeof a) == 0; }

static void check_numbers(std::string_view text) {
  const char* const end = text.data() + text.size();
  for (const char* at = text.data(); at < end;) {
    double value;
    const char* const after = parse_number(at, end, value);
    if (after) {
      const double expected = std::strtod(std::string(at, after).c_str(), nullptr);
      assert(std::fabs(expected) > 3.4e38 ? std::fabs(value) > 3.39e38 : same_bits(float(value), float(expected)));
    }
    at = after ? after : at + 1;
  }
}

static void check_writing(std::string_view bytes) {
  for (size_t at = 0; at + sizeof(float) <= std::min<size_t>(bytes.size(), 32); at += sizeof(float)) {
    float value;
    std::memcpy(&value, bytes.data() + at, sizeof value);
    char text[kMaxNumberBytes + kNumberOverrun + 3];
    const char* const end = write_floats(text, &value, 1);
    assert(bool(end) == std::isfinite(value));
    if (!end) continue;
    assert(size_t(end - text) <= kMaxNumberBytes + 2);
    assert(same_bits(std::strtof(text + 1, nullptr), value) && same_bits(float(std::strtod(text + 1, nullptr)), value));
  }
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::vector<ArraySpec> specs = {
      {{"sequences"}, 3, 2, Holds::floats, false},
      {{"tokens"}, 2, 0, Holds::doubles, false},
      {{"timespans"}, 2, 0, Holds::floats, true},
      {{"initial_states", "*", "hidden"}, 2, 0, Holds::floats, false},
      {{"initial_states", "*", "position"}, 0, 0, Holds::counter, false},
      {{"extra_inputs"}, 0, 0, Holds::nothing, false},
      {{"inputs", "*", "data"}, 0, 0, Holds::floats, false},
  };
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  check_numbers(text);
  check_writing(text);
  try {
    for (const Array& array : read(text, specs, 200).arrays) {
      for (const float value : array.floats) assert(std::isfinite(value));
    }
  } catch (const Fault& fault) {
    assert(fault.offset <= size);
  }
  return 0;
}
