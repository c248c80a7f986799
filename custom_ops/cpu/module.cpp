// The Python module. It checks every operand against the layout, and makes the results itself.
#include "../core/sub_block_mask.hpp"
#include "binding/attention.hpp"
#include "binding/int8.hpp"
#include "binding/score_program.hpp"
#include "instruction_sets.hpp"
#include "openmp.hpp"

#include <utility>

#include <dlfcn.h>

using namespace popsparse_py;
using namespace popsparse_py::cpu;

namespace {

template <class T> Array<T> toArray(const std::vector<T> &values) {
  return Array<T>(values.size(), values.data());
}

py::tuple maskTiles(const Array<std::uint8_t> &sparsity, Index height, Index width, int mask,
                    Index groups) {
  if (sparsity.ndim() != 2 || std::max(height, width) > INT32_MAX)
    throw py::value_error("the block mask or its block is impossible");
  const MaskTiles result = createMaskTiles(height, width, sparsity.shape(0), sparsity.shape(1),
                                           sparsity.data(), SubBlockMask(mask), groups);
  return py::make_tuple(toArray(result.diagBlocks), toArray(result.tiles),
                        toArray(result.tileIndex), toArray(result.emptyRows));
}

Tensor transposed(Tensor tensor) {
  std::swap(tensor.size[2], tensor.size[3]);
  std::swap(tensor.stride[2], tensor.stride[3]);
  return tensor;
}

Sizes sizesOf(const Tensor &tensor) {
  return {tensor.size[0], tensor.size[1], tensor.size[2], tensor.size[3]};
}

Sizes valueSizes(const Layout &layout, Index batch) {
  return {batch, layout.numBlocks(), layout.blockHeight, layout.blockWidth};
}

/// The one that torch calls, or null if torch was built without OpenMP.
ParallelRegion parallelRegionOfTorch() {
  const py::bytes file =
      py::module_::import("os").attr("fsencode")(py::module_::import("torch._C").attr("__file__"));
  void *found = nullptr;
#ifndef __APPLE__ // there a preloaded runtime does not replace torch's
  found = dlsym(RTLD_DEFAULT, "GOMP_parallel");
#endif
  if (!found)
    found = dlsym(dlopen(std::string(file).c_str(), RTLD_LAZY | RTLD_NOLOAD), "GOMP_parallel");
  return reinterpret_cast<ParallelRegion>(found);
}

InstructionSet named(const std::string &name) {
  for (const InstructionSet &set : availableInstructionSets())
    if (set.name == name)
      return set;
  throw py::value_error("this machine cannot run " + name);
}

/// The products also take plain matrices, with values that have no batch.
class Runner {
public:
  explicit Runner(const std::string &instructionSet) : kernels_(named(instructionSet)) {}

  py::object spmm(const OwnedLayout &layout, py::handle sparse, py::handle other, bool byColumns,
                  bool denseFirst) const {
    OwnedLayout::require(!byColumns || layout.colOffsets, "it lacks its columns");
    const Operand values = read_("values", sparse), dense = read_("the dense operand", other);
    const DType dtype = values.floatType();
    const int summed = denseFirst ? 3 : 2;
    Sizes sizes = {values.size[0], layout.groups, dense.size[2], dense.size[3]};
    values.require(dtype, valueSizes(layout, dense.size[0]));
    sizes[summed] = byColumns ? layout.rows : layout.cols;
    dense.require(dtype, sizes);
    sizes[summed] = byColumns ? layout.cols : layout.rows;
    const Operand out = read_.result(dense, dtype, sizes, std::max(dense.rank, 2));
    if (!isEmpty(out))
      run(&InstructionSet::spmm, layout,
          denseFirst ? Spmm{values, transposed(dense), transposed(out), byColumns}
                     : Spmm{values, dense, out, byColumns});
    return out.source;
  }

  py::object quantizedLinear(const py::tuple &layer, py::handle rows) const {
    const Int8LayerInputs in(read_, layer);
    const Operand input = floatRows(rows, in.layout->cols), out = rowsLike(input, in.layout->rows);
    if (!isEmpty(out))
      release([&](int threads) { kernels_.quantizedLinear({in, input, out}, threads); });
    return out.source;
  }

  py::object gatedMlp(const py::tuple &gateLayer, const py::tuple &upLayer,
                      const py::tuple &downLayer, py::handle rows, float linearTerm,
                      float cubicTerm) const {
    const Int8LayerInputs gate(read_, gateLayer), up(read_, upLayer), down(read_, downLayer);
    if (up.layout->rows != gate.layout->rows || up.layout->cols != gate.layout->cols ||
        down.layout->cols != gate.layout->rows || gate.layout->rows == 0)
      throw py::value_error("the layers of a gated MLP have sizes that do not fit");
    const Operand input = floatRows(rows, gate.layout->cols),
                  out = rowsLike(input, down.layout->rows);
    if (!isEmpty(out))
      release([&](int threads) {
        kernels_.int8->gatedMlp({gate, up, down, input, out, linearTerm, cubicTerm}, threads);
      });
    return out.source;
  }

  py::tuple rotaryProjection(const py::tuple &qLayer, const py::tuple &kLayer,
                             const py::tuple &vLayer, py::handle tokens, py::handle cosines,
                             py::handle sines) const {
    const Int8LayerInputs q(read_, qLayer), k(read_, kLayer), v(read_, vLayer);
    const Operand input = read_("the input", tokens), cos = read_("cos", cosines),
                  sin = read_("sin", sines);
    const Index batch = input.size[1], length = input.size[2], dim = cos.size[3];
    input.require(std::min(input.dtype, DType::BFloat16), {1, batch, length, q.layout->cols})
        .requireContiguous();
    cos.require(input.dtype, {1, cos.size[1] == 1 ? 1 : batch, length, dim});
    sin.require(input.dtype, sizesOf(cos));
    const Index width = input.size[3];
    const Tensor rows = {input.data, input.dtype, {1, 1, batch * length, width}, {0, 0, width, 1}};
    RotaryProjection problem = {{q, k, v}, {}, rows, cos, sin};
    py::tuple results(3);
    for (int n = 0; n < 3; ++n) {
      const Layout &layout = *problem.layers[n].layout;
      if (dim == 0 || dim % 2 || layout.rows % dim || layout.rows == 0 || layout.cols != width)
        throw py::value_error("the projections and RoPE have sizes that do not fit");
      const Operand out = read_.result(input, input.dtype, {batch, layout.rows / dim, length, dim});
      problem.outs[n] = out, results[n] = out.source;
    }
    if (batch * length > 0)
      release([&](int threads) { kernels_.int8->rotaryProjection(problem, threads); });
    return results;
  }

  py::object rmsNorm(py::handle rows, py::handle weights, float epsilon, float offset) const {
    const Operand weight = read_("weight", weights);
    weight.require(std::min(weight.dtype, DType::BFloat16), {1, 1, 1, kAnySize});
    const Operand input = floatRows(rows, weight.size[3]), out = rowsLike(input, weight.size[3]);
    if (!isEmpty(out))
      release([&](int threads) {
        kernels_.general->rmsNorm({input, weight, out, epsilon, offset}, threads);
      });
    return out.source;
  }

  py::object sddmm(const OwnedLayout &layout, py::handle left, py::handle right) const {
    const Operand a = read_("a", left), b = read_("b", right);
    const DType dtype = a.floatType();
    a.require(dtype, {kAnySize, layout.groups, layout.rows, kAnySize});
    b.require(dtype, {a.size[0], layout.groups, a.size[3], layout.cols});
    const Operand out = read_.result(a, dtype, valueSizes(layout, a.size[0]), a.rank == 4 ? 4 : 3);
    if (!isEmpty(out))
      run(&InstructionSet::sddmm, layout, Sddmm{a, b, out});
    return out.source;
  }

  py::object softmax(const OwnedLayout &layout, py::handle sparse, py::handle gradOutput) const {
    const Operand values = read_("values", sparse),
                  grad = read_.optional("the gradient", gradOutput);
    const Sizes sizes = valueSizes(layout, values.size[0]);
    values.require(values.floatType(), sizes);
    grad.require(values.dtype, sizes);
    const Operand out = read_.result(values, values.dtype, sizes);
    if (!isEmpty(out))
      run(&InstructionSet::softmax, layout, Softmax{values, grad, out});
    return out.source;
  }

  /// `out`, `softmaxStats` and `lse`, as `Attention` describes them.
  py::tuple attention(const OwnedLayout &layout, py::handle q, py::handle k, py::handle v,
                      py::handle options, const py::list &instructions) const {
    AttentionInputs in(read_, names_, layout, q, k, v, options);
    const ScoreProgramInputs program(read_, in, instructions);
    in.problem.instructions = program.instructions.data();
    in.problem.instructionCount = program.instructions.size();
    const Operand out = options.attr(names_.outByToken).cast<bool>()
                            ? read_.resultByToken(in.q, in.perQuery(in.v.size[3]))
                            : read_.result(in.q, in.dtype, in.perQuery(in.v.size[3]));
    const Operand softmaxStats = read_.result(in.q, in.wide, in.perQuery(2));
    const Operand lse = options.attr(names_.returnsLse).cast<bool>()
                            ? read_.result(in.q, in.wide, in.perQuery(1))
                            : Operand{};
    in.problem.out = out, in.problem.softmaxStats = softmaxStats, in.problem.lse = lse;
    if (!isEmpty(softmaxStats))
      run(&InstructionSet::attentionForward, layout, in.problem);
    return py::make_tuple(out.source, softmaxStats.source, lse.source ? lse.source : py::none());
  }

  /// The gradients by name, as `Attention` describes them: of q, k and v, and of `wanted` options.
  py::dict attentionBackward(const OwnedLayout &layout, py::handle q, py::handle k, py::handle v,
                             py::handle options, py::handle results, py::handle gradOutput,
                             py::handle gradOfLse, const py::object &wanted) const {
    AttentionInputs in(read_, names_, layout, q, k, v, options);
    const Operand out = read_("out", results.attr("out")), grad = read_("the gradient", gradOutput);
    const Operand softmaxStats = read_("softmax_stats", results.attr("softmax_stats"));
    const Operand gradLse = read_.optional("the gradient of lse", gradOfLse);
    Attention &problem = in.problem;
    problem.gradLse = gradLse.require(in.wide, in.perQuery(1));
    problem.out = out.require(in.dtype, in.perQuery(in.v.size[3]));
    problem.gradOut = grad.require(in.dtype, sizesOf(out));
    problem.softmaxStats = softmaxStats.require(in.wide, in.perQuery(2));
    py::dict grads;
    const auto gradient = [&](const char *name, DType dtype, const Sizes &sizes) -> Tensor {
      const Operand result = read_.result(in.q, dtype, sizes);
      grads[name] = result.source;
      return result;
    };
    problem.gradQ = gradient("q", in.dtype, sizesOf(in.q));
    problem.gradK = gradient("k", in.dtype, sizesOf(in.k));
    problem.gradV = gradient("v", in.dtype, sizesOf(in.v));
    if (wanted.contains("scale_tensor"))
      problem.gradScale = gradient("scale_tensor", in.wide, in.perQuery(1));
    if (wanted.contains("sinks"))
      problem.gradSinks = gradient("sinks", in.wide, in.perQuery(1));
    if (wanted.contains("relative_bias") && in.relativeBias.source)
      problem.gradRelativeBias =
          gradient("relative_bias", DType::Float64, sizesOf(in.relativeBias));
    if (wanted.contains("bias") && in.bias.source)
      problem.gradBias = gradient("bias", DType::Float64, sizesOf(in.bias));
    run(&InstructionSet::attentionBackward, layout, problem);
    return grads;
  }

  /// The values and the counts of `Summaries`, for the whole blocks of `k`.
  py::tuple summarise(py::handle keys, py::handle mask, Index width, bool bounds) const {
    const Operand k = read_("k", keys), keyMask = read_.optional("key_mask", mask);
    if (width < 1 || k.size[1] == 0)
      throw py::value_error("a block needs a width, and k a head");
    const Index batch = k.size[0] == 1 ? keyMask.size[2] : k.size[0], blocks = k.size[2] / width;
    const Operand values = read_.result(k, accumulatorOf(k.floatType()),
                                        {batch, k.size[1], blocks, k.size[3] * (bounds ? 2 : 1)});
    const Operand counts = read_.result(k, DType::Int64, {1, 1, batch, blocks}, 2);
    Summarise problem = {{}, {values, counts, width, bounds}};
    problem.attention.q = problem.attention.k = k;
    problem.attention.keyMask = keyMask.require(DType::Bool, {1, 1, batch, k.size[2]});
    if (!isEmpty(counts))
      release([&](int threads) { kernels_.general->summarise(problem, threads); });
    return py::make_tuple(values.source, counts.source);
  }

  /// int64 [B, H or Hkv, rows, blocks]. `rule` is Python's `TopKConfig`.
  py::object choose(const OwnedLayout &layout, py::handle q, py::handle k, py::handle options,
                    py::handle summaries, py::handle summaryCounts, py::handle rule) const {
    AttentionInputs in(read_, names_, layout, q, k, k, options);
    const auto number = [&](const char *name) { return rule.attr(name).cast<Index>(); };
    const Index width = number("width"), rows = in.setBlock(number("height"), width);
    const bool bounds = number("bounds");
    const Operand values = read_("summaries", summaries),
                  counts = read_("summaries", summaryCounts);
    const Index batch = values.size[0] == 1 ? 1 : in.batch,
                blocks = std::min(values.size[2], layout.cols / width);
    values.require(in.wide, {batch, in.k.size[1], blocks, in.k.size[3] * (bounds ? 2 : 1)});
    counts.require(DType::Int64, {1, 1, batch, blocks});
    const Index length = std::clamp<Index>(number("blocks"), 0, (layout.cols + width - 1) / width);
    const Operand indices = read_.result(
        in.q, DType::Int64, {in.batch, number("shared") ? in.k.size[1] : in.heads, rows, length});
    in.problem.indices = indices;
    if (!isEmpty(indices))
      run(&InstructionSet::choose, layout,
          Choice{in.problem,
                 {values, counts, width, bounds},
                 number("first"),
                 std::max<Index>(number("local"), 1),
                 bool(number("by_kept_keys"))});
    return indices.source;
  }

  double peakLoop(Index steps) const { return kernels_.general->peakLoop(steps, threads()); }

private:
  int threads() const { return torch_.threads().cast<int>(); }

  /// Calls `f(threads)` without the GIL.
  template <class F> void release(const F &f) const {
    const int count = threads();
    const py::gil_scoped_release released;
    f(count);
  }

  template <class Problem>
  void run(void (InstructionSet::*kernel)(const Layout &, const Problem &, int) const,
           const Layout &layout, const Problem &problem) const {
    release([&](int threads) { (kernels_.*kernel)(layout, problem, threads); });
  }

  /// [rows, width] in float32 or a half type. Leading dimensions of size 1 are allowed.
  Operand floatRows(py::handle given, Index width) const {
    Operand rows = read_("the input", given);
    rows.require(std::min(rows.dtype, DType::BFloat16), {1, 1, kAnySize, width});
    return rows;
  }

  /// A result with the rank, rows and dtype of `input`.
  Operand rowsLike(const Operand &input, Index width) const {
    return read_.result(input, input.dtype, {1, 1, input.size[2], width}, std::max(input.rank, 1));
  }

  const InstructionSet kernels_;
  const Torch torch_;
  const TensorReader read_{torch_};
  const OptionNames names_;
};

} // namespace

PYBIND11_MODULE(_native, module) {
  parallelRegion = parallelRegionOfTorch();
  module.def("create_mask_tiles", maskTiles);
  module.def("instruction_sets", [] {
    py::list names;
    for (const InstructionSet &set : availableInstructionSets())
      names.append(set.name);
    return names;
  });
  py::class_<OwnedLayout>(module, "Layout", py::module_local())
      .def(py::init<Index, Index, Index, Index, Index, Index, Array<std::int32_t>,
                    Array<std::int32_t>, Array<std::int32_t>, Array<std::uint8_t>>())
      .def("with_columns", &OwnedLayout::withColumns)
      .def("for_attention", &OwnedLayout::forAttention);
  py::class_<Runner>(module, "Kernels", py::module_local())
      .def(py::init<std::string>())
      .def("matmul", &Runner::spmm)
      .def("quantized_linear", &Runner::quantizedLinear)
      .def("gated_mlp", &Runner::gatedMlp)
      .def("rotary_projection", &Runner::rotaryProjection)
      .def("rms_norm", &Runner::rmsNorm)
      .def("sampled", &Runner::sddmm)
      .def("softmax", &Runner::softmax)
      .def("attention", &Runner::attention, py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
           py::arg("instructions") = py::list())
      .def("attention_backward", &Runner::attentionBackward)
      .def("summarise", &Runner::summarise)
      .def("choose", &Runner::choose)
      .def("peak_loop", &Runner::peakLoop);
}
