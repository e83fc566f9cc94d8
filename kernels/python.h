// What the bindings share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstring>
#include <optional>
#include <stdexcept>

namespace nb = nanobind;

namespace rnnserve {

void bind_cpu(nb::module_& module);
void bind_json(nb::module_& module);

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

constexpr int kWritable = PyBUF_WRITABLE;

// A C-contiguous array of one type ('f', 'd', 'i' or 'B'), through the buffer protocol, which costs a fraction of
// nb::ndarray's DLPack exchange. None is an empty array.
class ArrayView {
 public:
  ArrayView(nb::handle array, char type, int flags = 0) {
    if (array.is_none()) return;
    if (PyObject_GetBuffer(array.ptr(), &view_, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | flags)) throw nb::python_error();
    const char* const format = view_.format + std::strspn(view_.format, "<=@");
    if (format[0] != type || format[1]) {
      PyBuffer_Release(&view_);
      throw std::invalid_argument("an array has the wrong type");
    }
  }
  ~ArrayView() { PyBuffer_Release(&view_); }
  ArrayView(const ArrayView&) = delete;

  template <class T>
  T* data() const { return static_cast<T*>(view_.buf); }
  size_t size() const { return view_.len ? view_.len / view_.itemsize : 0; }
  int rank() const { return view_.ndim; }
  const Py_ssize_t* shape() const { return view_.shape; }

 private:
  Py_buffer view_{};
};

class ReleaseGilIf {
 public:
  explicit ReleaseGilIf(bool worthwhile) {
    if (worthwhile) release_.emplace();
  }

 private:
  std::optional<nb::gil_scoped_release> release_;
};

}  // namespace rnnserve
