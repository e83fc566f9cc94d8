// Moves the numbers of a request whose form Python has already accepted, and of its reply. Python makes the plans
// (api/codec/plans.py), so nothing here knows a rule of the API. Knows nothing of Python either.
#pragma once

#include <array>
#include <charconv>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "format_number.h"

namespace rnnserve::json {

enum class Type : int { float32, float64, int32, int64 };

constexpr size_t size_of(Type type) { return type == Type::float32 || type == Type::int32 ? 4 : 8; }

// Whether `rows` runs of `width` bytes, `stride` apart from `offset`, lie within `size` bytes.
inline bool fits(uint32_t offset, uint32_t rows, uint64_t width, uint32_t stride, uint32_t size) {
  return rows == 0 || (width <= size && offset + uint64_t(rows - 1) * stride <= size - width);
}

// A matrix of a request's data, and where it goes. Offsets and strides are in bytes.
struct Copy {
  Type from_type;
  uint32_t from, from_stride;
  uint32_t target;  // which of the plan's
  Type to_type;
  uint32_t to, to_stride;
  uint32_t rows, width;
  double low, high;  // of each value, which must also be whole if it becomes an integer
};

class RequestPlan {
 public:
  static constexpr size_t kTargets = 4;  // steps, timespans, states and positions
  using Sizes = std::array<uint32_t, kTargets>;

  RequestPlan(uint32_t data_size, Sizes sizes, std::vector<Copy> copies)
      : data_size(data_size), sizes(sizes), copies_(std::move(copies)) {
    for (const Copy& copy : copies_) {
      const double largest = copy.to_type == Type::float32 ? FLT_MAX : copy.to_type == Type::int32 ? INT32_MAX : 0x1p53;
      const bool sound =
          copy.target < kTargets && copy.to_type != Type::float64 && copy.low >= -largest && copy.high <= largest &&
          fits(copy.from, copy.rows, copy.width * size_of(copy.from_type), copy.from_stride, data_size) &&
          fits(copy.to, copy.rows, copy.width * size_of(copy.to_type), copy.to_stride, sizes[copy.target]);
      if (!sound) throw std::invalid_argument("a copy is out of bounds");
    }
  }

  // False if a value is out of its range. `data` has `data_size` bytes, and each target its size.
  bool fill(const char* data, const std::array<char*, kTargets>& targets) const {
    for (const Copy& copy : copies_) {
      for (size_t row = 0; row < copy.rows; ++row) {
        const char* const from = data + copy.from + row * copy.from_stride;
        if (!copy_row(copy, from, targets[copy.target] + copy.to + row * copy.to_stride)) return false;
      }
    }
    return true;
  }

  const uint32_t data_size;
  const Sizes sizes;

 private:
  template <class T>
  static T load(const char* values, size_t index) {
    T value;
    std::memcpy(&value, values + index * sizeof value, sizeof value);
    return value;
  }

  template <class T>
  static void store(char* values, size_t index, T value) {
    std::memcpy(values + index * sizeof value, &value, sizeof value);
  }

  static bool copy_row(const Copy& copy, const char* from, char* to) {
    if (copy.from_type == Type::float32 && copy.to_type == Type::float32) {
      const float low = float(copy.low), high = float(copy.high);
      int valid = 1;  // no early exit, so that it vectorises
      for (size_t at = 0; at < copy.width; ++at) valid &= (load<float>(from, at) >= low) & (load<float>(from, at) <= high);
      std::copy_n(from, copy.width * sizeof(float), to);
      return valid;
    }
    for (size_t at = 0; at < copy.width; ++at) {
      const double value = copy.from_type == Type::float32   ? load<float>(from, at)
                           : copy.from_type == Type::float64 ? load<double>(from, at)
                           : copy.from_type == Type::int32   ? double(load<int32_t>(from, at))
                                                             : double(load<int64_t>(from, at));
      // From 2^53 on, a double may stand for a larger integer.
      if (!(value >= copy.low && value <= copy.high && std::fabs(value) < 0x1p53)) return false;
      if (copy.to_type != Type::float32 && value != std::floor(value)) return false;
      if (copy.to_type == Type::float32) store(to, at, float(value));
      else if (copy.to_type == Type::int32) store(to, at, int32_t(value));
      else store(to, at, int64_t(value));
    }
    return true;
  }

  std::vector<Copy> copies_;
};

// The most bytes that `write_array` gives.
template <class Size>
size_t array_bound(const Size* shape, size_t rank) {
  size_t bytes = 0, count = 1;
  for (size_t axis = 0; axis < rank; count *= shape[axis++]) bytes += 3 * count;
  return bytes + count * (kMaxNumberBytes + 1);
}

// As nested lists.
template <class Size>
char* write_array(char* at, const float* values, const Size* shape, size_t rank) {
  if (rank == 1) {
    at = write_floats(at, values, shape[0]);
    if (!at) throw std::invalid_argument("JSON has no NaN or infinity");
    return at;
  }
  size_t stride = 1;
  for (size_t axis = 1; axis < rank; ++axis) stride *= shape[axis];
  *at++ = '[';
  for (Size index = 0; index < shape[0]; ++index) {
    if (index) *at++ = ',';
    at = write_array(at, values + index * stride, shape + 1, rank - 1);
  }
  *at++ = ']';
  return at;
}

// Some text, and then some of the answer's numbers.
struct Field {
  enum Source : int { outputs, states, positions, nothing };

  std::string text;
  Source source;
  uint32_t offset;              // in values, from the request's first
  std::vector<uint32_t> shape;  // no axes for a position
  bool binary;
};

// The values of each source from the request's first on.
struct Answer {
  const float *outputs, *states;
  const int64_t* positions;
};

class ReplyPlan {
 public:
  explicit ReplyPlan(std::vector<Field> fields) : fields_(std::move(fields)) {
    for (const Field& field : fields_) {
      const bool is_array = field.source < Field::positions;
      if (field.shape.size() > 3 || field.shape.empty() == is_array) throw std::invalid_argument("a field's shape is wrong");
      bound += field.text.size() + (is_array ? array_bound(field.shape.data(), field.shape.size()) : 20);
      if (field.source != Field::nothing) needs[field.source] = std::max(needs[field.source], field.offset + count(field));
    }
  }

  // Into `bound` bytes. Each of the answer's sources has the values that it `needs`.
  char* write(char* at, const Answer& answer) const {
    for (const Field& field : fields_) {
      at = std::copy(field.text.begin(), field.text.end(), at);
      if (field.source == Field::positions) {
        at = std::to_chars(at, at + 20, answer.positions[field.offset]).ptr;
      } else if (field.source != Field::nothing) {
        const float* const values = (field.source == Field::outputs ? answer.outputs : answer.states) + field.offset;
        at = field.binary ? std::copy_n(reinterpret_cast<const char*>(values), count(field) * sizeof(float), at)
                          : write_array(at, values, field.shape.data(), field.shape.size());
      }
    }
    return at;
  }

  size_t bound = kNumberOverrun;
  std::array<size_t, 3> needs{};

 private:
  static size_t count(const Field& field) {
    size_t values = 1;
    for (const size_t size : field.shape) values *= size;
    return values;
  }

  std::vector<Field> fields_;
};

}  // namespace rnnserve::json
