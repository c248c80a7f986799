#include "op_table.hpp"

#include <cstring>

#include "blocks.hpp"

namespace popsparse_py::detail {
namespace {

using poplar::Tensor;
using Shapes = std::vector<Shape>;

Tensor sample(const Lowering &op, const Tensor &a, const Tensor &b) {
  return sampledMatMul(op.graph, op.config.layout, a, b, op.prog, op.config.options, op.debug);
}

Tensor multiply(const Lowering &op, const Tensor &values, const Tensor &dense, Product product) {
  return sparseMatMul(op.graph, op.config.layout, values, dense, product, op.prog,
                      op.config.options, op.debug);
}

Tensor mask(const Lowering &op, std::uint32_t fillBits) {
  float fill;
  std::memcpy(&fill, &fillBits, sizeof fill);
  return applyMask(op.graph, op.config.layout, op.in[0], fill, op.prog, op.config.options,
                   op.debug);
}

// Input 0 of every gradient op is the gradient of the forward output. Input 1 is a forward tensor.
popart::GradInOutMapper upstream() { return {0, 0, popart::GradOpInType::GradOut}; }
popart::GradInOutMapper forwardInput(int index) { return {1, index, popart::GradOpInType::In}; }
popart::GradInOutMapper forwardOutput() { return {1, 0, popart::GradOpInType::Out}; }

Shape likeValues(const Config &config, const Shapes &in) {
  return valuesShape(config.layout, in[0]);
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
          [](const Config &c, const Shapes &in) { return sampledShape(c.layout, in[0], in[1]); },
          [](const Lowering &op) { return sample(op, op.in[0], op.in[1]); },
          {{"PopsparsePySampledGradA", {upstream(), forwardInput(1)}, gradA},
           {"PopsparsePySampledGradB", {upstream(), forwardInput(0)}, gradB}}};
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
          [](const Config &c, const Shapes &in) {
            return productShape(c.layout, in[0], in[1], c.product);
          },
          [](const Lowering &op) { return multiply(op, op.in[0], op.in[1], op.config.product); },
          {{"PopsparsePyMatMulGradValues", {upstream(), forwardInput(1)}, gradValues},
           {"PopsparsePyMatMulGradDense", {upstream(), forwardInput(0)}, gradDense}}};
}

ForwardRule softmaxRule() {
  const Grow forward = [](const Lowering &op) {
    return softmax(op.graph, op.config.layout, op.in[0], op.prog, op.config.options, op.debug);
  };
  const Grow grad = [](const Lowering &op) {
    return softmaxGrad(op.graph, op.config.layout, op.in[1], op.in[0], op.prog, op.config.options,
                       op.debug);
  };
  return {"PopsparsePySoftmax",
          likeValues,
          forward,
          {{"PopsparsePySoftmaxGrad", {upstream(), forwardOutput()}, grad}}};
}

ForwardRule maskRule() {
  return {"PopsparsePyMask",
          likeValues,
          [](const Lowering &op) { return mask(op, op.config.fillBits); },
          {{"PopsparsePyMaskGrad", {upstream()}, [](const Lowering &op) { return mask(op, 0); }}}};
}

} // namespace

const std::vector<ForwardRule> &forwardRules() {
  static const std::vector<ForwardRule> rules{sampledRule(), matMulRule(), softmaxRule(),
                                              maskRule()};
  return rules;
}

} // namespace popsparse_py::detail
