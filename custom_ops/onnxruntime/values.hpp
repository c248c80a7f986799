// Reads onnxruntime's tensors and strings, and turns its statuses into exceptions.
#pragma once

#include "c_api.hpp"

#include <stdexcept>
#include <string>
#include <vector>

namespace popsparse_py::ort {

using Shape = std::vector<std::int64_t>;

inline void check(Api api, OrtStatus *status) {
  if (!status)
    return;
  const std::runtime_error error(api.GetErrorMessage(status));
  api.ReleaseStatus(status);
  throw error;
}

/// From a function `read(buffer, &size)`, which gives the size alone if the buffer is null.
template <class Read> std::string readText(Api api, const Read &read) {
  std::size_t size = 0;
  check(api, read(nullptr, &size));
  std::string text(size, '\0');
  check(api, read(text.data(), &size));
  text.pop_back(); // the terminator
  return text;
}

/// Safe to put in a message: Python raises on one that is not UTF-8, and loses the rest of it.
inline std::string printable(std::string text) {
  for (char &c : text)
    c = c >= ' ' && c <= '~' ? c : '?';
  return text;
}

inline std::string describe(const Shape &shape) {
  std::string text;
  for (const std::int64_t size : shape)
    text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

/// A borrowed, contiguous tensor.
struct Value {
  bool isGiven = false;
  void *data = nullptr;
  ElementType type = kFloat;
  Shape shape;

  Value() = default;

  /// Null stands for an optional input that is absent.
  Value(Api api, const OrtValue *value) : isGiven(value) {
    if (!value)
      return;
    struct Info {
      Api api;
      OrtTensorTypeAndShapeInfo *pointer = nullptr;
      ~Info() { api.ReleaseTensorTypeAndShapeInfo(pointer); }
    } info{api};
    std::size_t rank = 0;
    check(api, api.GetTensorTypeAndShape(value, &info.pointer));
    check(api, api.GetTensorElementType(info.pointer, &type));
    check(api, api.GetDimensionsCount(info.pointer, &rank));
    shape.resize(rank);
    check(api, api.GetDimensions(info.pointer, shape.data(), rank));
    check(api, api.GetTensorMutableData(const_cast<OrtValue *>(value), &data));
  }

  void requireType(const char *name, ElementType wanted) const {
    if (!isGiven || type != wanted)
      throw std::invalid_argument(std::string(name) + " is missing, or has the wrong type");
  }

  void require(const char *name, ElementType wantedType, const Shape &wantedShape) const {
    requireType(name, wantedType);
    if (shape != wantedShape)
      throw std::invalid_argument(std::string(name) + " must have the shape " +
                                  describe(wantedShape) + " for this layout, got " +
                                  describe(shape));
  }
};

} // namespace popsparse_py::ort
