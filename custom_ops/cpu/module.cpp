// The Python module. It reads tensors through their Python methods and does not link libtorch, so
// one build serves every torch version. Shapes have been checked by the public functions.
#include "../core/sub_block_mask.hpp"
#include "instruction_sets.hpp"
#include "runtime.hpp"

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <utility>

namespace py = pybind11;
using namespace popsparse_py;
using namespace popsparse_py::cpu;

namespace {

template <class T> using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

template <class T> Array<T> toArray(const std::vector<T> &values) {
  return Array<T>(values.size(), values.data());
}

py::tuple maskTiles(const Array<std::uint8_t> &sparsity, Index height, Index width, int mask,
                    Index groups) {
  const MaskTiles result = createMaskTiles(height, width, sparsity.shape(0), sparsity.shape(1),
                                           sparsity.data(), SubBlockMask(mask), groups);
  return py::make_tuple(toArray(result.diagBlocks), toArray(result.tiles),
                        toArray(result.tileIndex), toArray(result.emptyRows));
}

/// A layout that keeps its NumPy arrays alive.
class OwnedLayout : public Layout {
public:
  OwnedLayout(Index rowCount, Index colCount, Index height, Index width, Index groupCount,
              const Array<std::int32_t> &offsets, const Array<std::int32_t> &columns,
              const Array<std::int32_t> &ids, const Array<std::uint8_t> &pool) {
    static_cast<LayoutView &>(*this) = {rowCount,   colCount,      height,        width,
                                        groupCount, keep(offsets), keep(columns), keep(ids),
                                        keep(pool), pool.shape(0)};
  }

  OwnedLayout withColumns(const Array<std::int32_t> &offsets, const Array<std::int32_t> &rowIds,
                          const Array<std::int32_t> &order) const {
    OwnedLayout result = *this;
    result.colOffsets = result.keep(offsets);
    result.blockRows = result.keep(rowIds);
    result.storageOrder = result.keep(order);
    return result;
  }

  OwnedLayout withTransposedTiles(const Array<std::uint8_t> &pool) const {
    OwnedLayout result = *this;
    result.transposedTiles = result.keep(pool);
    return result;
  }

private:
  template <class T> const T *keep(const Array<T> &array) {
    arrays_.push_back(array);
    return array.data();
  }

  std::vector<py::object> arrays_;
};

class TensorReader {
public:
  TensorReader() {
    const py::module_ torch = py::module_::import("torch");
    for (const char *name : {"float32", "float16", "bfloat16", "float64", "bool", "int64"})
      dtypes_.push_back(torch.attr(name)); // in the order of DType
  }

  /// None gives no data. Missing leading dimensions have size 1.
  Tensor operator()(py::handle source) const {
    Tensor tensor;
    if (source.is_none())
      return tensor;
    if (!source.attr(isCpu_).cast<bool>())
      throw py::value_error("the cpu back end needs CPU tensors, got one on " +
                            py::str(source.attr("device")).cast<std::string>());
    const py::object dtype = source.attr(dtype_);
    const auto found =
        std::find_if(dtypes_.begin(), dtypes_.end(), [&](py::handle d) { return d.is(dtype); });
    const py::tuple shape = source.attr(shape_), strides = call(source, stride_);
    if (found == dtypes_.end() || shape.size() > 4)
      throw py::type_error("the cpu kernels got a tensor of an unexpected dtype or rank");
    if (call(source, isNeg_).cast<bool>())
      throw py::value_error(
          "the cpu back end cannot read a lazily negated view: call resolve_neg()");
    tensor.dtype = DType(found - dtypes_.begin());
    for (std::size_t n = 0, axis = 4 - shape.size(); axis < 4; ++n, ++axis) {
      tensor.size[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), n));
      tensor.stride[axis] =
          tensor.size[axis] == 1 ? 0 : PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), n));
    }
    if (PyErr_Occurred())
      throw py::error_already_set();
    tensor.data = reinterpret_cast<void *>(call(source, dataPtr_).cast<std::uintptr_t>());
    if (!tensor.data && !isEmpty(tensor))
      throw py::value_error("the cpu back end needs tensors with storage of their own, got " +
                            py::str(py::type::handle_of(source)).cast<std::string>());
    return tensor;
  }

  /// For a new contiguous tensor of floats, which a kernel is about to fill.
  Tensor result(py::handle source) const {
    const Tensor tensor = (*this)(source);
    const Index *size = tensor.size;
    const int bytes = tensor.dtype == DType::Float64 ? 8 : tensor.dtype == DType::Float32 ? 4 : 2;
    preferHugePages(tensor.data, size[0] * size[1] * size[2] * size[3] * bytes);
    return tensor;
  }

  static bool isEmpty(const Tensor &tensor) { return std::count(tensor.size, tensor.size + 4, 0); }

private:
  static py::object call(py::handle source, const py::object &method) {
    PyObject *result = PyObject_CallMethodObjArgs(source.ptr(), method.ptr(), nullptr);
    if (!result)
      throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  static py::object name(const char *text) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(text));
  }

  std::vector<py::object> dtypes_;
  const py::object isCpu_ = name("is_cpu"), dtype_ = name("dtype"), shape_ = name("shape"),
                   stride_ = name("stride"), isNeg_ = name("is_neg"), dataPtr_ = name("data_ptr");
};

Tensor transposed(Tensor tensor) {
  std::swap(tensor.size[2], tensor.size[3]);
  std::swap(tensor.stride[2], tensor.stride[3]);
  return tensor;
}

class Runner {
public:
  explicit Runner(const std::string &instructionSet)
      : threads_(py::module_::import("torch").attr("get_num_threads")) {
    for (const auto &entry : availableKernels())
      if (entry.first == instructionSet)
        kernels_ = entry.second;
    if (!kernels_)
      throw py::value_error("this machine cannot run " + instructionSet);
  }

  void matmul(const OwnedLayout &layout, py::handle values, py::handle dense, py::handle out,
              bool byColumns, bool denseFirst) const {
    Matmul problem = {read_(values), read_(dense), read_.result(out), byColumns};
    if (denseFirst)
      problem.dense = transposed(problem.dense), problem.out = transposed(problem.out);
    run(kernels_->matmul, layout, problem, problem.out);
  }

  void sampled(const OwnedLayout &layout, py::handle a, py::handle b, py::handle out) const {
    const Sampled problem = {read_(a), read_(b), read_.result(out)};
    run(kernels_->sampled, layout, problem, problem.out);
  }

  void softmax(const OwnedLayout &layout, py::handle values, py::handle grad,
               py::handle out) const {
    const Softmax problem = {read_(values), read_(grad), read_.result(out)};
    run(kernels_->softmax, layout, problem, problem.out);
  }

  /// `tensors` holds the tensors of Attention in order, with or without the last four.
  void attention(const OwnedLayout &layout, const py::tuple &tensors, double scale, double dropout,
                 std::uint64_t seed) const {
    Attention p;
    Tensor *const fields[] = {&p.q,       &p.k,         &p.v,         &p.out,  &p.statistics,
                              &p.keyMask, &p.qSegments, &p.kSegments, &p.bias, &p.gradOut,
                              &p.gradQ,   &p.gradK,     &p.gradV};
    const bool backward = tensors.size() == std::size(fields);
    for (std::size_t n = 0; n < std::size(fields) - (backward ? 0 : 4); ++n) {
      const bool written = backward ? fields[n] >= &p.gradQ : fields[n] == &p.out;
      *fields[n] = written ? read_.result(tensors[n]) : read_(tensors[n]);
    }
    p.scale = scale, p.dropout = dropout, p.seed = seed;
    if (backward && p.q.size[0] > 0)
      run(kernels_->attentionBackward, layout, p, Tensor{});
    else if (!backward)
      run(kernels_->attentionForward, layout, p, p.statistics);
  }

  double peakLoop(Index steps) const { return kernels_->peakLoop(steps, threads_().cast<int>()); }

private:
  template <class Problem>
  void run(void (*kernel)(const Layout &, const Problem &, int), const Layout &layout,
           const Problem &problem, const Tensor &result) const {
    if (TensorReader::isEmpty(result))
      return;
    const int threads = threads_().cast<int>();
    const py::gil_scoped_release released;
    kernel(layout, problem, threads);
  }

  const Kernels *kernels_ = nullptr;
  const TensorReader read_;
  const py::object threads_;
};

} // namespace

PYBIND11_MODULE(_native, module) {
  module.def("create_mask_tiles", maskTiles);
  module.def("instruction_sets", [] {
    py::list names;
    for (const auto &entry : availableKernels())
      names.append(entry.first);
    return names;
  });
  py::class_<OwnedLayout>(module, "Layout", py::module_local())
      .def(py::init<Index, Index, Index, Index, Index, Array<std::int32_t>, Array<std::int32_t>,
                    Array<std::int32_t>, Array<std::uint8_t>>())
      .def("with_columns", &OwnedLayout::withColumns)
      .def("with_transposed_tiles", &OwnedLayout::withTransposedTiles);
  py::class_<Runner>(module, "Kernels", py::module_local())
      .def(py::init<std::string>())
      .def("matmul", &Runner::matmul)
      .def("sampled", &Runner::sampled)
      .def("softmax", &Runner::softmax)
      .def("attention", &Runner::attention)
      .def("peak_loop", &Runner::peakLoop);
}
