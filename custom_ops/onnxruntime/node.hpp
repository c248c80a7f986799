// One node of a model: reads its attributes and inputs, and runs its layer (docs/onnx.md).
#pragma once

#include "layer.hpp"
#include "session_pool.hpp"

#include <cstdlib>
#include <optional>

namespace popsparse_py::ort {

/// The inputs are `input`, `layout`, `weight`, for int8 `scale`, and an optional `bias`.
struct Signature {
  const char *name;
  bool isInt8;

  std::size_t inputCount() const { return 4 + isInt8; }
  ElementType inputType(std::size_t n) const {
    return n == 1 ? kInt32 : n == 2 && isInt8 ? kInt8 : kFloat;
  }
};

/// The fastest that this processor runs, unless POPSPARSE_ISA names another.
inline cpu::InstructionSet chosenInstructionSet() {
  const char *const wanted = std::getenv("POPSPARSE_ISA");
  std::string names;
  for (const cpu::InstructionSet &set : cpu::availableInstructionSets()) {
    if (!wanted || !*wanted || set.name == wanted)
      return set;
    names += (names.empty() ? "" : ", ") + set.name;
  }
  throw std::invalid_argument("POPSPARSE_ISA must be one that this machine runs (" + names + ")");
}

class Node {
public:
  /// A later one may change what the node computes. Every earlier one must keep running.
  static constexpr std::int64_t kVersion = 1;

  Node(Api api, const Signature &signature, const OrtKernelInfo *info)
      : api(api), signature_(signature), kernels_(chosenInstructionSet()) {
    requireVersion(info);
    activation_ = readActivation(info);
    std::size_t count = 0;
    check(api, api.KernelInfo_GetInputCount(info, &count));
    const std::size_t last = signature.inputCount() - 1;
    hasBias_ = count > last && !readText(api, [&](char *to, std::size_t *size) {
                                  return api.KernelInfo_GetInputName(info, last, to, size);
                                }).empty();
    bool areConstant = true;
    const Parameters parameters = readParameters([&](std::size_t n) {
      int isConstant = 0;
      const OrtValue *value = nullptr;
      check(api, api.KernelInfoGetConstantInput_tensor(info, n, &isConstant, &value));
      areConstant = areConstant && isConstant;
      return Value(api, isConstant ? value : nullptr);
    });
    if (areConstant)
      layer_.emplace(kernels_, signature.isInt8, parameters, activation_);
  }

  void compute(OrtKernelContext *context) const {
    const auto read = [&](std::size_t n) {
      const OrtValue *value = nullptr;
      check(api, api.KernelContext_GetInput(context, n, &value));
      return Value(api, value);
    };
    if (layer_)
      run(*layer_, read(0), context);
    else // a caller can override these weights, so they are prepared anew
      run(Layer(kernels_, signature_.isInt8, readParameters(read), activation_), read(0), context);
  }

  const Api api;

private:
  void requireVersion(const OrtKernelInfo *info) const {
    std::int64_t version = 0;
    check(api, api.KernelInfoGetAttribute_int64(info, "version", &version));
    if (version < 1 || version > kVersion)
      throw std::invalid_argument("it has version " + std::to_string(version) +
                                  ", but this library runs only 1 to " + std::to_string(kVersion) +
                                  ": upgrade popsparse_py");
  }

  cpu::Activation readActivation(const OrtKernelInfo *info) const {
    const std::string name = readText(api, [&](char *to, std::size_t *size) {
      return api.KernelInfoGetAttribute_string(info, "activation", to, size);
    });
    const cpu::Activations &all = kernels_.general->activations;
    const std::pair<const char *, cpu::Activation> known[] = {
        {"none", nullptr},           {"relu", all.relu}, {"gelu", all.gelu},
        {"gelu_tanh", all.geluTanh}, {"silu", all.silu}, {"tanh", all.tanh}};
    for (const auto &[own, function] : known)
      if (name == own)
        return function;
    throw std::invalid_argument("the activation '" + printable(name) + "' is unknown");
  }

  template <class Read> Parameters readParameters(const Read &read) const {
    return {read(1), read(2), signature_.isInt8 ? read(3) : Value(),
            hasBias_ ? read(signature_.inputCount() - 1) : Value()};
  }

  void run(const Layer &layer, const Value &input, OrtKernelContext *context) const {
    input.requireType("input", kFloat);
    if (input.shape.empty() || input.shape.back() != layer.inputs())
      throw std::invalid_argument("input must be [..., " + std::to_string(layer.inputs()) +
                                  "] for this layout, got " + describe(input.shape));
    Shape shape = input.shape;
    shape.back() = layer.outputs();
    OrtValue *result = nullptr;
    check(api, api.KernelContext_GetOutput(context, 0, shape.data(), shape.size(), &result));
    if (!result || std::count(shape.begin(), shape.end(), 0) > 0)
      return;
    void *out = nullptr;
    check(api, api.GetTensorMutableData(result, &out));
    // The result has been allocated, so this cannot overflow.
    const Index rows =
        std::accumulate(shape.begin(), shape.end() - 1, Index(1), std::multiplies<>());
    const SessionPool pool(api, context);
    layer.run(input.data, out, rows, pool.threads());
  }

  const Signature signature_;
  const cpu::InstructionSet kernels_;
  cpu::Activation activation_;
  bool hasBias_;
  std::optional<Layer> layer_;
};

} // namespace popsparse_py::ort
