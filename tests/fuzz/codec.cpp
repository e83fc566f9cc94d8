// libFuzzer's entry to the JSON codec. The C library is the judge of numbers; compare.py judges whole documents.
#include <fuzzer/FuzzedDataProvider.h>

#include <cassert>

#include "../../kernels/known_head.h"
#include "../../kernels/json/parse_number.h"
#include "../../kernels/json/plans.h"
#include "../../kernels/json/reader.h"

using namespace rnnserve;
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

// Any plan that is accepted stays within its buffers, which the sanitizer guards, and lets no float out of its range.
static void check_request_plan(FuzzedDataProvider& given) {
  const auto small = [&](uint32_t most) { return given.ConsumeIntegralInRange<uint32_t>(0, most); };
  const auto any = [&] { return given.ConsumeBool() ? small(24) : given.ConsumeIntegral<uint32_t>(); };
  const RequestPlan::Sizes sizes = {4 * small(16), 4 * small(16), 4 * small(16), 8 * small(4)};
  const Copy copy = {Type(small(3)), any(), any(), small(4), Type(small(3)), any(), any(), any(), any(),
                     given.ConsumeBool() ? 0 : -FLT_MAX, given.ConsumeBool() ? small(9) : given.ConsumeFloatingPoint<double>()};
  const std::vector<char> data = given.ConsumeBytes<char>(small(64));
  std::vector<char> targets[RequestPlan::kTargets];
  for (size_t k = 0; k < RequestPlan::kTargets; ++k) targets[k].resize(sizes[k]);
  try {
    const RequestPlan plan(data.size(), sizes, {copy});
    if (copy.rows > 1000 && !copy.to_stride) return;  // sound, but it would write one place billions of times
    const bool filled = plan.fill(data.data(), {targets[0].data(), targets[1].data(), targets[2].data(), targets[3].data()});
    if (!filled || !copy.rows || !copy.width || copy.to_type != Type::float32) return;
    float last;
    std::memcpy(&last, &targets[copy.target][copy.to + size_t(copy.rows - 1) * copy.to_stride + 4 * (copy.width - 1)], 4);
    assert(last >= float(copy.low) && last <= float(copy.high));
  } catch (const std::invalid_argument&) {
  }
}

static void check_reply_plan(FuzzedDataProvider& given) {
  const auto small = [&](uint32_t most) { return given.ConsumeIntegralInRange<uint32_t>(0, most); };
  std::vector<Field> fields(small(3));
  for (Field& field : fields) {
    field = {given.ConsumeRandomLengthString(8), Field::Source(small(3)), small(5), std::vector<uint32_t>(small(4)), given.ConsumeBool()};
    for (uint32_t& size : field.shape) size = small(3);
  }
  try {
    const ReplyPlan plan(fields);
    std::vector<float> outputs(plan.needs[0]), states(plan.needs[1]);
    for (std::vector<float>* values : {&outputs, &states}) {
      for (float& value : *values) given.ConsumeData(&value, sizeof value);
    }
    const std::vector<int64_t> positions(plan.needs[2], given.ConsumeIntegral<int64_t>());
    std::vector<char> reply(plan.bound);
    plan.write(reply.data(), {outputs.data(), states.data(), positions.data()});
  } catch (const std::invalid_argument&) {
  }
}

static void check_head(std::string_view text) {
  if (const auto body = counted_body(text, "n:", ";")) {
    const std::string digits(text.substr(2, text.size() - 3 - body->size()));
    assert(digits.find_first_not_of("0123456789") == std::string::npos && std::stoul(digits) == body->size());
  }
}

// With its counters put back, a form is the envelope.
static void check_form(const Document& document) {
  std::string text;
  bool in_string = false, escaped = false;
  auto counter = document.counters.begin();
  for (const char letter : document.form) {
    text += letter == '#' && !in_string ? std::to_string(*counter++) : std::string(1, letter);
    in_string ^= letter == '"' && !escaped;
    escaped = letter == '\\' && !escaped;
  }
  assert(text == document.envelope && counter == document.counters.end());
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::vector<ArraySpec> specs = {
      {{"sequences"}, 3, 2, Holds::floats, false},
      {{"tokens"}, 2, 0, Holds::doubles, false},
      {{"timespans"}, 2, 0, Holds::floats, true},
      {{"initial_states", "*", "hidden"}, 2, 0, Holds::floats, false},
      {{"initial_states", "*", "position"}, 0, 0, Holds::counter, false},
      {{"extra_inputs"}, 0, 0, Holds::skipped, false},
      {{"inputs", "*", "data"}, 0, 0, Holds::floats, false},
  };
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  check_numbers(text);
  check_writing(text);
  check_head(text);
  FuzzedDataProvider for_request(data, size), for_reply(data, size);
  check_request_plan(for_request);
  check_reply_plan(for_reply);
  try {
    const Document document = read(text, specs, 200);
    check_form(document);
    for (const Array& array : document.arrays) {
      for (const float value : array.floats) assert(std::isfinite(value));
    }
  } catch (const Fault& fault) {
    assert(fault.offset <= size);
  }
  return 0;
}
