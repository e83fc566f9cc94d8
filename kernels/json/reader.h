// Splits a JSON document into its arrays of numbers, read straight to binary with their shapes checked, and the
// small envelope that is left, in which each array has become its index. Knows nothing of Python.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace rnnserve::json {

enum class Holds : int {
  floats,
  doubles,
  counter,  // it stays in the envelope, but is no part of the form if it is a whole number from 1 to 15 digits
  skipped,  // anything; it becomes null
};

struct ArraySpec {
  std::vector<std::string> path;  // keys from the root; "*" is any index of a list
  int rank;                       // lists within lists; 0 is any regular nesting
  size_t width;                   // of the innermost lists; 0 is any
  Holds holds;
  bool null_rows;                 // an item of the outermost list may be null
};

constexpr size_t kMaxFormBytes = 4096;

struct Array {
  std::vector<float> floats;
  std::vector<double> doubles;
  // The length of each item of the outermost list (-1 for null), unless `width` fixes it. For rank 0, the shape.
  std::vector<int64_t> lengths;
};

struct Document {
  std::string envelope;  // its strings are not yet checked
  std::vector<Array> arrays;
  std::vector<int64_t> counters;
  std::string form;  // the envelope, with # for each counter; empty if that is over kMaxFormBytes
};

using Path = std::vector<std::variant<std::string, size_t>>;

struct Fault {
  // syntax, trailing_comma, too_deep, too_many, too_long, not_list, not_number, out_of_range or wrong_length
  const char* problem;
  size_t offset;
  Path path;
  std::string found;  // the start of the text at fault
  size_t length = 0, expected_length = 0;
};

// `max_items` bounds the envelope's values and the entries of `lengths`, which later become objects. Throws Fault.
Document read(std::string_view text, const std::vector<ArraySpec>& specs, size_t max_items);

}  // namespace rnnserve::json
