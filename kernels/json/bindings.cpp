// The codec's Python side, for api/codec/.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <memory>

#include "../python.h"
#include "plans.h"
#include "reader.h"

namespace rnnserve::json {
namespace {

constexpr size_t kBytesWorthTheGil = 1 << 18;  // for less, taking the GIL back could cost more
constexpr size_t kKeptScratchBytes = 4 << 20;

using SpecFields = std::tuple<std::vector<std::string>, int, size_t, int, bool>;

struct JsonReader {
  explicit JsonReader(const std::vector<SpecFields>& fields) {
    for (const auto& [path, rank, width, holds, null_rows] : fields) specs.push_back({path, rank, width, Holds(holds), null_rows});
  }
  std::vector<ArraySpec> specs;
};

nb::object lossy_text(const std::string& bytes) { return nb::steal(PyUnicode_DecodeUTF8(bytes.data(), bytes.size(), "replace")); }

// To be filled before anything else sees it.
nb::bytes new_bytes(size_t size) {
  PyObject* const bytes = PyBytes_FromStringAndSize(nullptr, size);
  if (!bytes) throw nb::python_error();
  return nb::steal<nb::bytes>(bytes);
}

char* start_of(const nb::bytes& bytes) { return PyBytes_AS_STRING(bytes.ptr()); }

template <class T>
std::string_view bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::string_view bytes_of(const Array& array) { return array.doubles.empty() ? bytes_of(array.floats) : bytes_of(array.doubles); }

// As _native.pyi describes it.
nb::tuple packed(Document& document) {
  std::vector<int64_t> layout;
  layout.reserve(16);
  layout.push_back(document.counters.size());
  size_t size = bytes_of(document.counters).size();
  for (const Array& array : document.arrays) {
    layout.insert(layout.end(), {int64_t(size), int64_t(bytes_of(array).size()), int64_t(array.lengths.size())});
    layout.insert(layout.end(), array.lengths.begin(), array.lengths.end());
    size += (bytes_of(array).size() + 7) / 8 * 8;
  }
  const nb::bytes data = new_bytes(size);
  char* at = start_of(data);
  const auto append = [&](std::string_view bytes) {
    at = std::fill_n(std::copy(bytes.begin(), bytes.end(), at), -bytes.size() % 8, '\0');
  };
  append(bytes_of(document.counters));
  for (const Array& array : document.arrays) append(bytes_of(array));
  std::string& form = document.form;
  const std::string_view places = bytes_of(layout);
  if (form.empty() || form.size() + places.size() > kMaxFormBytes) form.clear();
  else (form += '\0') += places;  // no JSON has a zero byte
  const std::string& envelope = document.envelope;
  return nb::make_tuple(nb::bytes(form.data(), form.size()), data, nb::bytes(envelope.data(), envelope.size()),
                        nb::bytes(places.data(), places.size()));
}

nb::tuple read_document(const JsonReader& reader, nb::handle body, size_t max_items) {
  const ArrayView text(body, 'B');
  Document document;
  try {
    const ReleaseGilIf release(text.size() > kBytesWorthTheGil);
    document = read({text.data<char>(), text.size()}, reader.specs, max_items);
  } catch (const Fault& fault) {
    nb::list path;
    for (const auto& place : fault.path) {
      path.append(place.index() ? nb::cast(std::get<size_t>(place)) : lossy_text(std::get<std::string>(place)));
    }
    const nb::tuple details = nb::make_tuple(fault.problem, fault.offset, path, lossy_text(fault.found), fault.length, fault.expected_length);
    PyErr_SetObject(PyExc_ValueError, details.ptr());
    throw nb::python_error();
  }
  return packed(document);
}

// `write(start)` gives the end of at most `bound` bytes.
template <class Write>
nb::bytes written(size_t bound, Write write) {
  // Fresh memory costs a page fault every 4 kB, which is more than formatting it does.
  thread_local const std::unique_ptr<char[]> kept(new char[kKeptScratchBytes]);
  const std::unique_ptr<char[]> own(bound > kKeptScratchBytes ? new char[bound] : nullptr);
  char *const start = own ? own.get() : kept.get(), *end;
  {
    const ReleaseGilIf release(bound > kBytesWorthTheGil);
    end = write(start);
  }
  return nb::bytes(start, end - start);
}

// Writes everything but the arrays first, so that they can then be written without the GIL.
class Writer {
 public:
  nb::bytes write(nb::handle value) {
    add(value, 0);
    return written(skeleton_.size() + array_bytes_ + kNumberOverrun, [&](char* at) {
      size_t copied = 0;
      for (const Gap& gap : gaps_) {
        at = std::copy(skeleton_.begin() + copied, skeleton_.begin() + gap.offset, at);
        at = write_array(at, gap.array.data<float>(), gap.array.shape(), gap.array.rank());
        copied = gap.offset;
      }
      return std::copy(skeleton_.begin() + copied, skeleton_.end(), at);
    });
  }

 private:
  struct Gap {
    Gap(size_t offset, nb::handle array) : offset(offset), array(array, 'f') {}
    size_t offset;
    ArrayView array;
  };

  void add_string(nb::handle value) {
    skeleton_ += '"';
    for (const char letter : nb::cast<std::string_view>(value)) {
      if (letter == '"' || letter == '\\' || static_cast<unsigned char>(letter) < ' ') {
        char escape[8];
        skeleton_.append(escape, std::snprintf(escape, sizeof escape, "\\u%04x", letter));
      } else {
        skeleton_ += letter;
      }
    }
    skeleton_ += '"';
  }

  void add_array(nb::handle value) {
    const ArrayView& array = gaps_.emplace_back(skeleton_.size(), value).array;
    require(array.rank() > 0, "an array needs an axis");
    array_bytes_ += array_bound(array.shape(), array.rank());
  }

  void add(nb::handle value, int depth) {
    require(depth < 32, "nested too deeply");
    PyObject* const object = value.ptr();
    const auto close = [&](char closer) {
      if (skeleton_.back() == ',') skeleton_.pop_back();
      skeleton_ += closer;
    };
    if (PyUnicode_Check(object)) {
      add_string(value);
    } else if (PyDict_Check(object)) {
      skeleton_ += '{';
      for (const auto [key, item] : nb::borrow<nb::dict>(value)) {
        add_string(key);
        skeleton_ += ':';
        add(item, depth + 1);
        skeleton_ += ',';
      }
      close('}');
    } else if (PyList_Check(object) || PyTuple_Check(object)) {
      skeleton_ += '[';
      for (Py_ssize_t index = 0; index < PySequence_Fast_GET_SIZE(object); ++index) {
        add(PySequence_Fast_GET_ITEM(object, index), depth + 1);
        skeleton_ += ',';
      }
      close(']');
    } else if (value.is_none() || PyBool_Check(object)) {
      skeleton_ += value.is_none() ? "null" : object == Py_True ? "true" : "false";
    } else if (PyBytes_Check(object)) {
      skeleton_.append(PyBytes_AS_STRING(object), PyBytes_GET_SIZE(object));
    } else if (PyLong_Check(object)) {
      skeleton_ += std::to_string(nb::cast<int64_t>(value));
    } else {
      add_array(value);
    }
  }

  std::string skeleton_;
  std::deque<Gap> gaps_;
  size_t array_bytes_ = 0;
};

using CopyFields = std::tuple<int, uint32_t, uint32_t, uint32_t, int, uint32_t, uint32_t, uint32_t, uint32_t, double, double>;

// A plan, and the states that a request starts from where it gives none.
struct BoundRequestPlan {
  static std::vector<Copy> copies_of(const std::vector<CopyFields>& fields) {
    std::vector<Copy> copies;
    for (const auto& [from_type, from, from_stride, target, to_type, to, to_stride, rows, width, low, high] : fields) {
      copies.push_back({Type(from_type), from, from_stride, target, Type(to_type), to, to_stride, rows, width, low, high});
    }
    return copies;
  }

  BoundRequestPlan(uint32_t data_size, RequestPlan::Sizes sizes, const std::vector<CopyFields>& copies, nb::handle initial)
      : plan(data_size, sizes, copies_of(copies)), initial(initial, 'f') {
    const size_t row = this->initial.size() * sizeof(float);
    require(row ? sizes[2] % row == 0 : sizes[2] == 0, "the states are not whole rows");
  }

  nb::object fill(const nb::bytes& data) const {
    if (data.size() != plan.data_size) return nb::none();
    const auto& sizes = plan.sizes;
    const nb::bytes steps = new_bytes(sizes[0]), timespans = new_bytes(sizes[1]), states = new_bytes(sizes[2]);
    std::vector<int64_t> positions((sizes[3] + 7) / 8);
    std::memset(start_of(steps), 0, sizes[0]), std::memset(start_of(timespans), 0, sizes[1]);
    for (size_t row = initial.size() * sizeof(float), at = 0; at < sizes[2]; at += row) {
      std::memcpy(start_of(states) + at, initial.data<char>(), row);
    }
    char* const last = reinterpret_cast<char*>(positions.data());
    if (!plan.fill(data.c_str(), {start_of(steps), start_of(timespans), start_of(states), last})) return nb::none();
    return nb::make_tuple(steps, sizes[1] ? nb::object(timespans) : nb::none(), states, positions);
  }

  RequestPlan plan;
  ArrayView initial;
};

using FieldFields = std::tuple<nb::bytes, int, uint32_t, std::vector<uint32_t>, bool>;

void make_reply_plan(ReplyPlan* plan, const std::vector<FieldFields>& given) {
  std::vector<Field> fields;
  for (const auto& [text, source, offset, shape, binary] : given) {
    require(source >= 0 && source <= Field::nothing, "a field has no such source");
    fields.push_back({{text.c_str(), text.size()}, Field::Source(source), offset, shape, binary});
  }
  new (plan) ReplyPlan(std::move(fields));
}

// The values of a matrix from a row on, of which there must be `needed`.
const float* from_row(const ArrayView& matrix, size_t row, size_t needed) {
  require(matrix.rank() == 2 && row <= size_t(matrix.shape()[0]), "an answer has no such row");
  require(row * matrix.shape()[1] + needed <= matrix.size(), "an answer has too few values");
  return matrix.data<float>() + row * matrix.shape()[1];
}

nb::bytes write_reply(const ReplyPlan& plan, nb::handle outputs, size_t first_output, nb::handle states, const nb::list& positions,
                      size_t first_row) {
  std::optional<ArrayView> output_view, state_view;  // each costs as much as writing some dozens of numbers
  Answer answer{};
  if (const size_t needed = plan.needs[Field::outputs]) answer.outputs = from_row(output_view.emplace(outputs, 'f'), first_output, needed);
  if (const size_t needed = plan.needs[Field::states]) answer.states = from_row(state_view.emplace(states, 'f'), first_row, needed);
  std::vector<int64_t> own(plan.needs[Field::positions]);
  require(first_row <= positions.size() && own.size() <= positions.size() - first_row, "an answer has too few positions");
  for (size_t row = 0; row < own.size(); ++row) own[row] = nb::cast<int64_t>(positions[first_row + row]);
  answer.positions = own.data();
  return written(plan.bound, [&](char* at) { return plan.write(at, answer); });
}

}  // namespace
}  // namespace rnnserve::json

void rnnserve::bind_json(nb::module_& module) {
  using namespace json;
  nb::class_<JsonReader>(module, "JsonReader").def(nb::init<const std::vector<SpecFields>&>()).def("read", read_document);
  nb::class_<BoundRequestPlan>(module, "RequestPlan")
      .def(nb::init<uint32_t, RequestPlan::Sizes, const std::vector<CopyFields>&, nb::handle>())
      .def("fill", &BoundRequestPlan::fill);
  nb::class_<ReplyPlan>(module, "ReplyPlan").def("__init__", make_reply_plan).def("write", write_reply);
  module.def("write_json", [](nb::handle value) { return Writer().write(value); }, nb::arg().none());
}
