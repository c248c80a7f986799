// A checked and prepared linear layer. It never changes, so any number of threads can run it.
#pragma once

#include "../cpu/instruction_sets.hpp"
#include "../cpu/runtime.hpp"
#include "stored_layout.hpp"
#include "values.hpp"

#include <cmath>
#include <memory>
#include <new>

namespace popsparse_py::ort {

struct Parameters {
  Value layout, weight, scale, bias;
};

class Layer {
public:
  /// Only the memory of `given.weight` must outlive the layer.
  Layer(const cpu::InstructionSet &kernels, bool isInt8, const Parameters &given,
        cpu::Activation activation)
      : kernels_(kernels), isInt8_(isInt8), activation_(activation),
        prepared_(isInt8 ? kernels.int8->prepared : kernels.general->prepared),
        layout_(given.layout.data, wordCount(given.layout), isInt8) {
    const Index blocks = layout_.numBlocks(), height = layout_.blockHeight,
                width = layout_.blockWidth;
    given.weight.require("weight", isInt8 ? kInt8 : kFloat, {blocks, height, width});
    weight_ = {given.weight.data,
               isInt8 ? cpu::DType::Int8 : cpu::DType::Float32,
               {1, blocks, height, width},
               {0, height * width, width, 1}};
    if (given.bias.isGiven)
      bias_ = perOutput("bias", given.bias);
    if (isInt8) {
      scale_ = perOutput("scale", given.scale);
      checkIntegers();
    }
    // Empty rows cost memory once prepared, so a small file could ask for a great deal of it.
    const Index bytes = prepared_.bytes(layout_);
    if (bytes > 0 && bytes <= kMostBytesPerWeight * blocks * height * width) {
      packed_.reset(::operator new(bytes, kAlignment));
      prepared_.prepare(layout_, weight_, packed_.get());
    }
  }

  Index inputs() const { return layout_.cols; }
  Index outputs() const { return layout_.rows; }

  /// From [rows, inputs] to [rows, outputs], of which the latter is not empty.
  void run(const void *input, void *out, Index rows, int threads) const {
    const cpu::Tensor x = matrix(input, rows, inputs()), y = matrix(out, rows, outputs());
    const cpu::Tensor scale = row(scale_), bias = row(bias_);
    if (packed_)
      return prepared_.linear(
          {&layout_, packed_.get(), scale, bias, layout_.rotation, activation_, x, y}, threads);
    if (isInt8_)
      kernels_.quantizedLinear({{&layout_, weight_, scale, bias, layout_.rotation}, x, y}, threads);
    else if (layout_.numBlocks() > 0)
      kernels_.spmm(layout_, {weight_, transposed(x), transposed(y)}, threads);
    else
      std::fill_n(static_cast<float *>(out), rows * outputs(), 0.f);
    finish(static_cast<float *>(out), rows, threads);
  }

private:
  static constexpr Index kMostBytesPerWeight = 16;
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(void *memory) const { ::operator delete(memory, kAlignment); }
  };

  static Index wordCount(const Value &layout) {
    layout.requireType("layout", kInt32);
    if (layout.shape.size() != 1)
      throw std::invalid_argument("layout must have one dimension, got " + describe(layout.shape));
    return layout.shape[0];
  }

  static cpu::Tensor matrix(const void *data, Index rows, Index cols) {
    return {const_cast<void *>(data), cpu::DType::Float32, {1, 1, rows, cols}, {0, 0, cols, 1}};
  }
  static cpu::Tensor row(const std::vector<float> &values) {
    return matrix(values.empty() ? nullptr : values.data(), 1, values.size());
  }
  static cpu::Tensor transposed(const cpu::Tensor &x) {
    return {x.data, x.dtype, {1, 1, x.size[3], x.size[2]}, {0, 0, x.stride[3], x.stride[2]}};
  }

  std::vector<float> perOutput(const char *name, const Value &value) const {
    value.require(name, kFloat, {outputs()});
    std::vector<float> copy(outputs());
    if (!copy.empty())
      std::memcpy(copy.data(), value.data, copy.size() * sizeof(float));
    return copy;
  }

  void checkIntegers() const {
    const auto require = [](bool condition, const char *fault) {
      if (!condition)
        throw std::invalid_argument(fault);
    };
    require(std::all_of(scale_.begin(), scale_.end(), [](float x) { return std::isfinite(x); }),
            "scale must be finite");
    const Index width = layout_.blockWidth, size = layout_.blockElements();
    for (Index line = 0, lines = layout_.gridRows(); line < lines; ++line)
      require((layout_.rowOffsets[line + 1] - layout_.rowOffsets[line]) * width <=
                  cpu::kMostQuantizedInputs,
              "an output has too many inputs for an int32 sum");
    const std::int8_t *const weights = static_cast<const std::int8_t *>(weight_.data);
    require(std::count(weights, weights + layout_.numBlocks() * size, -128) == 0,
            "weight must lie between -127 and 127");
    for (Index block = 0, blocks = layout_.numBlocks(); block < blocks; ++block)
      for (Index n = 0; n < size && layout_.tileOf(block); ++n)
        require(weights[block * size + n] == 0 || layout_.keeps(block, n / width, n % width),
                "weight must be zero outside the mask");
  }

  /// What the kernels for unprepared weights leave undone: a float bias, and the activation.
  void finish(float *out, Index rows, int threads) const {
    const Index biases = isInt8_ ? 0 : bias_.size(), step = 1 + (1 << 14) / outputs();
    const auto task = [&](Index n) {
      for (Index r = n * step; r < std::min(rows, (n + 1) * step); ++r) {
        float *const own = out + r * outputs();
        for (Index c = 0; c < biases; ++c)
          own[c] += bias_[c];
        if (activation_)
          activation_(own, 0, own, 0, 1, outputs());
      }
    };
    if (biases > 0 || activation_)
      cpu::runTasks(
          (rows + step - 1) / step, threads,
          [](const void *context, Index n) { (*static_cast<decltype(&task)>(context))(n); }, &task);
  }

  const cpu::InstructionSet &kernels_;
  const bool isInt8_;
  const cpu::Activation activation_;
  const cpu::PreparedKernels &prepared_;
  const StoredLayout layout_;
  cpu::Tensor weight_;
  std::vector<float> scale_, bias_;
  std::unique_ptr<void, Free> packed_;
};

} // namespace popsparse_py::ort
