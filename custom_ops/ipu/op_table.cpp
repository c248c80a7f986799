#include "op_table.hpp"

#include <cstring>
#include <stdexcept>

#include "builder.hpp"

namespace popsparse_py::detail {
namespace {

using poplar::Tensor;
using Shapes = std::vector<Shape>;

Tensors sample(const Lowering &op, const Tensor &a, const Tensor &b) {
  return {sampledMatMul(op.graph, *op.config.layout, a, b, op.prog, op.options, op.debug)};
}

Tensors multiply(const Lowering &op, const Tensor &values, const Tensor &dense, Product product) {
  return {sparseMatMul(op.graph, *op.config.layout, values, dense, product, op.prog, op.options,
                       op.debug)};
}

Tensors mask(const Lowering &op, std::uint32_t fillBits) {
  float fill;
  std::memcpy(&fill, &fillBits, sizeof fill);
  return {applyMask(op.graph, *op.config.layout, op.in[0], fill, op.prog, op.options, op.debug)};
}

// Input 0 of every gradient op is the gradient of the forward output. Most have one other input.
popart::GradInOutMapper upstream() { return {0, 0, popart::GradOpInType::GradOut}; }
popart::GradInOutMapper forwardInput(int index) { return {1, index, popart::GradOpInType::In}; }
popart::GradInOutMapper forwardOutput() { return {1, 0, popart::GradOpInType::Out}; }

Shapes likeValues(const Config &config, const Shapes &in) {
  return Shapes{valuesShape(*config.layout, in[0])};
}

// S = A B, so dA = dS B' and dB = A' dS.
ForwardRule sampledRule() {
  const Grow gradA = [](const Lowering &op) {
    return multiply(op, op.in[0], transposed(op.in[1]), {false, false});
  };
  const Grow gradB = [](const Lowering &op) {
    return multiply(op, op.in[0], transposed(op.in[1]), {false, true});
  };
  return {"PopsparsePySampled",
          2,
          [](const Config &c, const Shapes &in) {
            return Shapes{sampledShape(*c.layout, in[0], in[1])};
          },
          [](const Lowering &op) { return sample(op, op.in[0], op.in[1]); },
          {{"PopsparsePySampledGradA", {0}, {upstream(), forwardInput(1)}, gradA},
           {"PopsparsePySampledGradB", {1}, {upstream(), forwardInput(0)}, gradB}}};
}

// Y = S D gives dS = dY D' and dD = S' dY. Y = D S gives dS = D' dY and dD = dY S'.
ForwardRule matMulRule() {
  const Grow gradValues = [](const Lowering &op) {
    const Product product = op.config.product;
    const Tensor a = product.denseFirst ? transposed(op.in[1]) : op.in[0];
    const Tensor b = product.denseFirst ? op.in[0] : transposed(op.in[1]);
    return product.transpose ? sample(op, transposed(b), transposed(a)) : sample(op, a, b);
  };
  const Grow gradDense = [](const Lowering &op) {
    const Product product = op.config.product;
    return multiply(op, op.in[1], op.in[0], {!product.transpose, product.denseFirst});
  };
  return {"PopsparsePyMatMul",
          2,
          [](const Config &c, const Shapes &in) {
            return Shapes{productShape(*c.layout, in[0], in[1], c.product)};
          },
          [](const Lowering &op) { return multiply(op, op.in[0], op.in[1], op.config.product); },
          {{"PopsparsePyMatMulGradValues", {0}, {upstream(), forwardInput(1)}, gradValues},
           {"PopsparsePyMatMulGradDense", {1}, {upstream(), forwardInput(0)}, gradDense}}};
}

ForwardRule softmaxRule() {
  const Grow forward = [](const Lowering &op) {
    return Tensors{softmax(op.graph, *op.config.layout, op.in[0], op.prog, op.options, op.debug)};
  };
  const Grow grad = [](const Lowering &op) {
    return Tensors{softmaxGrad(op.graph, *op.config.layout, op.in[1], op.in[0], op.prog, op.options,
                               op.debug)};
  };
  return {"PopsparsePySoftmax",
          1,
          likeValues,
          forward,
          {{"PopsparsePySoftmaxGrad", {0}, {upstream(), forwardOutput()}, grad}}};
}

ForwardRule maskRule() {
  return {
      "PopsparsePyMask",
      1,
      likeValues,
      [](const Lowering &op) { return mask(op, op.config.fillBits); },
      {{"PopsparsePyMaskGrad", {0}, {upstream()}, [](const Lowering &op) { return mask(op, 0); }}}};
}

ForwardRule widenRule() {
  const Grow forward = [](const Lowering &op) {
    if (op.in[0].elementType() != poplar::HALF)
      throw std::invalid_argument("PopsparsePyWiden needs an input that is FLOAT16");
    return Tensors{Builder(op.graph, op.prog, op.options, op.debug).widen(op.in[0])};
  };
  const Grow grad = [](const Lowering &op) {
    return Tensors{Builder(op.graph, op.prog, op.options, op.debug).cast(op.in[0], poplar::HALF)};
  };
  const auto shapes = [](const Config &, const Shapes &in) {
    if (in[0].size() != 1)
      throw std::invalid_argument("PopsparsePyWiden needs an input of one dimension");
    return in;
  };
  return {
      "PopsparsePyWiden", 1, shapes, forward, {{"PopsparsePyWidenGrad", {0}, {upstream()}, grad}},
      /*isCast=*/true};
}

// From `first` on: q, k and v, and then those of the key mask, the two of segments, the selection
// and the seed that there are. Attributes announce the last two.
Attention attentionInputs(const Lowering &op, std::size_t first) {
  Attention inputs{op.in[first], op.in[first + 1], op.in[first + 2], op.config.scale,
                   op.config.softcap};
  Tensors rest(op.in.begin() + first + 3, op.in.end());
  const auto takeLast = [&] {
    if (rest.empty())
      throw std::invalid_argument("PopsparsePyAttention lacks its selection or its seed");
    const Tensor last = rest.back();
    rest.pop_back();
    return last;
  };
  if (op.config.dropout)
    inputs.dropout = op.config.dropout, inputs.seed = takeLast();
  if (op.config.selectionWidth)
    inputs.selectionWidth = op.config.selectionWidth, inputs.selection = takeLast();
  const std::size_t masks = rest.size();
  if (masks > 3)
    throw std::invalid_argument("PopsparsePyAttention takes at most three masks");
  if (masks % 2)
    inputs.keyMask = rest[0];
  if (masks >= 2)
    inputs.querySegments = rest[masks - 2], inputs.keySegments = rest[masks - 1];
  return inputs;
}

ForwardRule attentionRule() {
  const auto shapes = [](const Config &c, const Shapes &in) {
    const Shape out = attentionShape(*c.layout, in[0], in[1], in[2]);
    return Shapes{out, {out[0], out[1], out[2], 2}};
  };
  const Grow forward = [](const Lowering &op) {
    const Attended results = attention(op.graph, *op.config.layout, attentionInputs(op, 0), op.prog,
                                       op.options, op.debug);
    return Tensors{results.out, results.lse};
  };
  const Grow grad = [](const Lowering &op) {
    // The peak counts as a constant, so the second part has all the gradient of the two's sum.
    const Tensor &parts = op.in[1];
    const Tensor gradLse =
        parts.valid() ? parts.slice(1, 2, 3).reshape({parts.dim(0), parts.dim(1), parts.dim(2)})
                      : parts;
    const AttentionGradients grads =
        attentionGrad(op.graph, *op.config.layout, attentionInputs(op, 3), op.in[2], op.in[0],
                      gradLse, op.prog, op.options, op.debug);
    return Tensors{grads.q, grads.k, grads.v};
  };
  std::vector<popart::GradInOutMapper> inputs{
      upstream(), {1, 1, popart::GradOpInType::GradOut}, {2, 1, popart::GradOpInType::Out}};
  for (int n = 0; n < 8; ++n)
    inputs.push_back({3 + n, n, popart::GradOpInType::In});
  return {"PopsparsePyAttention",
          3,
          shapes,
          forward,
          {{"PopsparsePyAttentionGrad", {0, 1, 2}, inputs, grad, {0, 1}}}};
}

} // namespace

const std::vector<ForwardRule> &forwardRules() {
  static const std::vector<ForwardRule> rules{sampledRule(), matMulRule(), softmaxRule(),
                                              maskRule(),    widenRule(),  attentionRule()};
  return rules;
}

} // namespace popsparse_py::detail
