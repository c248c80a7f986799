// Reads torch's tensors through their Python methods, so that one build serves every torch version.
// Every call is checked: a tensor, or its storage, can be resized after Python has checked it.
#pragma once

#include "../problems.hpp"
#include "../runtime.hpp"

#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>
#include <string>

namespace popsparse_py::cpu {

namespace py = pybind11;

using Sizes = std::array<Index, 4>;
constexpr Index kAnySize = -1;

constexpr Index bytesOf(DType dtype) {
  constexpr Index bytes[] = {4, 2, 2, 8, 1, 8, 4, 1};
  return bytes[int(dtype)];
}

/// The accumulation dtype for inputs of this dtype.
constexpr DType accumulatorOf(DType dtype) {
  return dtype == DType::Float64 ? dtype : DType::Float32;
}

inline bool isEmpty(const Tensor &tensor) { return std::count(tensor.size, tensor.size + 4, 0); }

inline py::object interned(const char *text) {
  return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(text));
}

/// What is looked up in torch once.
struct Torch {
  const py::module_ module = py::module_::import("torch");
  const py::object tensorType = module.attr("Tensor"), threads = module.attr("get_num_threads");
  const std::array<py::object, 8> dtypes = {// in the order of DType
                                            module.attr("float32"),  module.attr("float16"),
                                            module.attr("bfloat16"), module.attr("float64"),
                                            module.attr("bool"),     module.attr("int64"),
                                            module.attr("int32"),    module.attr("int8")};
  const py::object isCpu = interned("is_cpu"), dtype = interned("dtype"), shape = interned("shape"),
                   stride = interned("stride"), isNeg = interned("is_neg"),
                   dataPtr = interned("data_ptr"), storage = interned("untyped_storage"),
                   storageOffset = interned("storage_offset"), nbytes = interned("nbytes"),
                   newEmpty = interned("new_empty");
};

/// A checked tensor. It holds its storage, which another thread's `set_` would otherwise free.
struct Operand : Tensor {
  const char *name = "";
  py::object source, storage;
  int rank = 0;

  /// With `broadcasts`, any size may also be 1. An absent operand passes.
  const Operand &require(DType type, const Sizes &sizes, bool broadcasts = false) const {
    if (source && dtype != type)
      throw py::type_error(std::string(name) + " has the wrong dtype for this call: " +
                           py::str(source.attr("dtype")).cast<std::string>());
    for (int axis = 0; source && axis < 4; ++axis)
      if (size[axis] != sizes[axis] && sizes[axis] != kAnySize && !(broadcasts && size[axis] == 1))
        throw py::value_error(std::string(name) + " must have the shape " + describe(sizes.data()) +
                              " for this layout and these operands, got " + describe(size) +
                              "; pruning or loading resizes a weight in place");
    return *this;
  }

  /// Its own dtype, which must be one of the floats.
  DType floatType() const {
    return require(std::min(dtype, DType::Float64), {kAnySize, kAnySize, kAnySize, kAnySize}).dtype;
  }

  const Operand &requireContiguous() const {
    Index elements = 1;
    for (int axis = 3; axis >= 0 && !isEmpty(*this); elements *= size[axis--])
      if (size[axis] > 1 && stride[axis] != elements)
        throw py::value_error(std::string(name) + " must be contiguous");
    return *this;
  }

private:
  static std::string describe(const Index *sizes) {
    std::string text;
    for (int axis = 0; axis < 4; ++axis)
      text += (axis ? ", " : "[") + (sizes[axis] == kAnySize ? "*" : std::to_string(sizes[axis]));
    return text + "]";
  }
};

class TensorReader {
public:
  explicit TensorReader(const Torch &torch) : torch_(torch) {}

  /// Missing leading dimensions have size 1.
  Operand operator()(const char *name, py::handle given) const {
    if (!PyObject_TypeCheck(given.ptr(), reinterpret_cast<PyTypeObject *>(torch_.tensorType.ptr())))
      throw py::type_error(std::string(name) + " must be a tensor");
    if (!given.attr(torch_.isCpu).cast<bool>())
      throw py::value_error("the cpu back end needs CPU tensors, got one on " +
                            py::str(given.attr("device")).cast<std::string>());
    Operand operand;
    operand.name = name;
    operand.source = call(given, torch_.isNeg).cast<bool>()
                         ? given.attr("resolve_neg")()
                         : py::reinterpret_borrow<py::object>(given);
    readShape(operand);
    if (!isEmpty(operand))
      readStorage(operand);
    return operand;
  }

  /// None gives an absent operand, with no data.
  Operand optional(const char *name, py::handle given) const {
    return given.is_none() ? Operand{} : (*this)(name, given);
  }

  /// A new contiguous tensor beside `like`, for a kernel to fill. Leading sizes of 1 are left out,
  /// down to `rank`.
  Operand result(const Operand &like, DType dtype, const Sizes &sizes, int rank = 4) const {
    for (int axis = 3 - rank; axis >= 0; --axis)
      rank = sizes[axis] == 1 ? rank : 4 - axis;
    py::tuple shape(rank);
    for (int n = 0; n < rank; ++n)
      shape[n] = sizes[4 - rank + n];
    Operand result;
    py::object keywords;
    if (dtype != like.dtype)
      keywords = py::dict(py::arg("dtype") = torch_.dtypes[int(dtype)]);
    // The sizes are separate arguments, which torch reads much sooner than a tuple of them.
    const py::object allocate = like.source.attr(torch_.newEmpty);
    result.source = py::reinterpret_steal<py::object>(
        PyObject_Call(allocate.ptr(), shape.ptr(), keywords.ptr()));
    if (!result.source)
      throw py::error_already_set();
    if (!py::type::handle_of(result.source).is(torch_.tensorType)) { // a subclass may give anything
      (*this)("a result", result.source).require(dtype, sizes);
      if (!result.source.attr("is_contiguous")().cast<bool>())
        throw py::value_error("the cpu back end needs new_empty to give a contiguous tensor");
    }
    Index elements = 1;
    for (int axis = 3; axis >= 0; elements *= sizes[axis--])
      result.size[axis] = sizes[axis], result.stride[axis] = sizes[axis] == 1 ? 0 : elements;
    result.dtype = dtype;
    if (elements > 0) {
      result.data = address(result.source);
      preferHugePages(result.data, elements * bytesOf(dtype));
    }
    return result;
  }

  /// A result of [B, H, L, D] that lies in memory as [B, L, H, D].
  Operand resultByToken(const Operand &like, const Sizes &sizes) const {
    Operand out = result(like, like.dtype, {sizes[0], sizes[2], sizes[1], sizes[3]});
    out.source.attr("transpose_")(1, 2);
    std::swap(out.size[1], out.size[2]);
    std::swap(out.stride[1], out.stride[2]);
    return out;
  }

private:
  void readShape(Operand &operand) const {
    const py::object dtype = operand.source.attr(torch_.dtype);
    const auto found = std::find_if(torch_.dtypes.begin(), torch_.dtypes.end(),
                                    [&](py::handle known) { return known.is(dtype); });
    const py::tuple shape = operand.source.attr(torch_.shape),
                    strides = call(operand.source, torch_.stride);
    if (found == torch_.dtypes.end() || shape.size() > 4 || strides.size() != shape.size())
      throw py::type_error(std::string(operand.name) + " has an unexpected dtype or rank");
    operand.dtype = DType(found - torch_.dtypes.begin());
    operand.rank = int(shape.size());
    for (int n = 0, axis = 4 - operand.rank; axis < 4; ++n, ++axis) {
      operand.size[axis] = count(PyTuple_GET_ITEM(shape.ptr(), n));
      operand.stride[axis] =
          operand.size[axis] == 1 ? 0 : count(PyTuple_GET_ITEM(strides.ptr(), n));
    }
  }

  void readStorage(Operand &operand) const {
    operand.data = address(operand.source);
    operand.storage = call(operand.source, torch_.storage);
    __int128 last = count(call(operand.source, torch_.storageOffset));
    for (int axis = 0; axis < 4; ++axis)
      last += __int128(operand.size[axis] - 1) * operand.stride[axis];
    if (last >= count(call(operand.storage, torch_.nbytes)) / bytesOf(operand.dtype))
      throw py::value_error(std::string(operand.name) +
                            " reaches past the end of its storage, which must have been resized");
  }

  void *address(py::handle source) const {
    const auto data = call(source, torch_.dataPtr).cast<std::uintptr_t>();
    if (!data)
      throw py::value_error("the cpu back end needs tensors with storage of their own, got " +
                            py::str(py::type::handle_of(source)).cast<std::string>());
    return reinterpret_cast<void *>(data);
  }

  static Index count(py::handle number) {
    const Index value = PyLong_AsLongLong(number.ptr());
    if (value < 0 && PyErr_Occurred())
      throw py::error_already_set();
    if (value < 0)
      throw py::value_error("the cpu back end got a tensor with a negative size or stride");
    return value;
  }

  static py::object call(py::handle source, const py::object &method) {
    PyObject *result = PyObject_CallMethodObjArgs(source.ptr(), method.ptr(), nullptr);
    if (!result)
      throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  const Torch &torch_;
};

} // namespace popsparse_py::cpu
