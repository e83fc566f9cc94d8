// Aligned buffers, and weights packed into them.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>

#include "kernel_set.h"

namespace rnnserve::cpu {

constexpr size_t round_up(size_t size, size_t multiple) { return (size + multiple - 1) / multiple * multiple; }

// Room for whole strips, and for one vector stored at any column. An odd number of cache lines, so that the rows of
// a tile fall in different cache sets.
constexpr size_t row_stride(size_t width) { return round_up(width, kStripVectors * kMaxLanes) + kMaxLanes; }

class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size) { std::fill_n(reserve(size), size, 0.0f); }

  float* data() const { return data_.get(); }
  size_t capacity() const { return capacity_; }

  // Growing discards the contents.
  float* reserve(size_t size) {
    if (size > capacity_) {
      data_.reset(static_cast<float*>(::operator new(size * sizeof(float), kAlignment)));
      capacity_ = size;
    }
    return data();
  }

  Rows rows(size_t count, size_t width) { return {reserve(count * row_stride(width)), row_stride(width)}; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(float* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<float, Free> data_;
  size_t capacity_ = 0;
};

// A copy of a [count, width] array, with padded rows.
class Table {
 public:
  Table() = default;
  Table(const float* values, size_t count, size_t width) : stride_(round_up(width, kMaxLanes)), buffer_(count * stride_) {
    for (size_t row = 0; row < count; ++row) std::copy_n(values + row * width, width, rows()[row]);
  }
  Rows rows() const { return {buffer_.data(), stride_}; }

 private:
  size_t stride_ = 0;
  Buffer buffer_;
};

// What a weight has beside its pairs of int16: see Packed.
struct FixedPointWeight {
  const FixedPointKernels* kernels;
  const float* scales;  // [gates, units]
  float top;
  int inputs;  // before they were paired
};

class PackedMatrix {
 public:
  PackedMatrix() = default;

  // weight [gates, units, depth], bias [gates, units]
  PackedMatrix(const float* weight, const float* bias, size_t gates, size_t units, size_t depth, size_t lanes,
               FixedPointWeight fixed = {}) {
    const size_t strip_floats = kStripVectors * lanes;
    inputs_ = fixed.kernels ? fixed.inputs : int(depth);
    width_ = round_up(gates * round_up(units, lanes), strip_floats);
    const size_t strips = width_ / strip_floats, strip_stride = (depth | 1) * strip_floats;  // odd, for the cache's sets
    buffer_ = Buffer(2 * width_ + strips * strip_stride);
    float *const biases = buffer_.data(), *const scales = biases + width_, *const data = scales + width_;
    packed_ = {data, biases, strip_stride, int(strips), int(depth), gates == 3 ? 3 : 2, fixed.kernels, scales, fixed.top};
    for (size_t gate = 0; gate < gates; ++gate) {
      for (size_t unit = 0; unit < units; ++unit) {
        const size_t output = (unit / lanes * gates + gate) * lanes + unit % lanes, row = gate * units + unit;
        float* const column = data + output / strip_floats * strip_stride + output % strip_floats;
        biases[output] = bias[row];
        if (fixed.kernels) scales[output] = fixed.scales[row];
        for (size_t k = 0; k < depth; ++k) std::memcpy(column + k * strip_floats, weight + row * depth + k, sizeof(float));
      }
    }
  }

  const Packed& packed() const { return packed_; }
  size_t width() const { return width_; }  // outputs, padding included
  int inputs() const { return inputs_; }

 private:
  Buffer buffer_;
  Packed packed_{nullptr, nullptr, 0, 0, 0, 1, nullptr, nullptr, 0};
  size_t width_ = 0;
  int inputs_ = 0;
};

}  // namespace rnnserve::cpu
