// Registers the ops of op_table.cpp with PopART when the library is loaded.
#include <algorithm>
#include <cctype>
#include <cstring>
#include <map>
#include <memory>
#include <stdexcept>

#include <popart/ir.hpp>
#include <popart/op.hpp>
#include <popart/opmanager.hpp>
#include <popart/opserialiser.hpp>
#include <popart/popx/devicex.hpp>
#include <popart/popx/irlowering.hpp>
#include <popart/popx/opx.hpp>
#include <popart/popx/opxmanager.hpp>
#include <popart/shapeinference.hpp>

#include "op_table.hpp"

namespace popsparse_py::detail {
namespace {

using Attributes = popart::Attributes;

// Other domains have no default opset in PopART.
popart::OperatorIdentifier identifier(const char *name) { return {"ai.graphcore", name, 1}; }

Config readConfig(const ForwardRule &rule, const Attributes &attributes) {
  std::optional<Layout> layout;
  if (!rule.isCast) {
    const auto words = attributes.getAttribute<Attributes::Ints>("layout");
    layout.emplace(std::vector<std::int32_t>(words.begin(), words.end()));
  }
  const auto number = [&](const char *key) {
    return attributes.getAttribute<Attributes::Int>(key, 0);
  };
  const auto real = [&](const char *key, float fallback) {
    return attributes.getAttribute<Attributes::Float>(key, fallback);
  };
  return {layout,
          layout ? attributes.getAttribute<Attributes::String>("digest") : "none",
          std::size_t(number("max_temporary_bytes")),
          {number("transpose") != 0, number("dense_first") != 0},
          std::uint32_t(number("fill_bits")),
          real("scale", 1),
          real("softcap", 0),
          real("dropout", 0),
          std::size_t(number("selection_width")),
          real(popart::sAvailMemAttribute, 0),
          attributes.getAttribute<Attributes::String>(popart::sPartialsTypeAttribute, "")};
}

// PopART would print a float with six decimals.
std::int64_t bitsOf(float number) {
  std::uint32_t bits;
  std::memcpy(&bits, &number, sizeof bits);
  return bits;
}

// `node` is an Op or a ShapeInferenceContext.
template <class Node> void setOutputs(const ForwardRule &rule, const Config &config, Node &node) {
  const popart::DataType type = node.inInfo(0).dataType();
  std::vector<Shape> shapes;
  for (int n = 0; n < rule.floats; ++n) {
    if (node.inInfo(n).dataType() != type ||
        (type != popart::DataType::FLOAT16 && type != popart::DataType::FLOAT))
      throw std::invalid_argument(std::string(rule.name) +
                                  " needs inputs that are all FLOAT16 or all FLOAT");
    shapes.push_back(node.inInfo(n).shape_szt());
  }
  int index = 0;
  for (const Shape &shape : rule.shapes(config, shapes)) {
    node.outInfo(index) = popart::TensorInfo(index || rule.isCast ? popart::DataType::FLOAT : type,
                                             popart::Shape(shape.begin(), shape.end()));
    ++index;
  }
}

// Without this, PopART's builder knows no shape downstream, and PopTorch's `unfold` reads those.
void inferShape(const ForwardRule &rule, popart::ShapeInferenceContext &context) {
  try {
    setOutputs(rule, readConfig(rule, context.getAttributes()), context);
  } catch (const std::invalid_argument &) {
    // The builder may not know the inputs. `setup` does, and reports a real fault.
  }
}

class SparseOp : public popart::Op {
public:
  SparseOp(const char *name, const Settings &settings, Config config, Grow grow)
      : Op(identifier(name), settings), config(std::move(config)), grow(grow) {}

  float getSubgraphValue() const final { return getHighSubgraphValue(); }

  // Ops that agree in these may share one compiled body, and models that do, one cached executable.
  void appendOutlineAttributes(popart::OpSerialiserBase &os) const final {
    Op::appendOutlineAttributes(os);
    os.appendAttribute("source_hash", std::string(kSourceHash));
    os.appendAttribute("digest", config.digest);
    os.appendAttribute("max_temporary_bytes", std::int64_t(config.maxTemporaryBytes));
    os.appendAttribute("transpose", std::int64_t(config.product.transpose));
    os.appendAttribute("dense_first", std::int64_t(config.product.denseFirst));
    os.appendAttribute("fill_bits", std::int64_t(config.fillBits));
    os.appendAttribute("scale_bits", bitsOf(config.scale));
    os.appendAttribute("softcap_bits", bitsOf(config.softcap));
    os.appendAttribute("dropout_bits", bitsOf(config.dropout));
    os.appendAttribute("selection_width", std::int64_t(config.selectionWidth));
    os.appendAttribute("available_memory_bits", bitsOf(config.availableMemory));
    os.appendAttribute("partials_type", config.partialsType);
  }

  const Config config;
  const Grow grow;
};

class GradientOp final : public SparseOp {
public:
  GradientOp(const GradientRule &rule, const SparseOp &forward)
      : SparseOp(rule.name, forward.getSettings(), forward.config, rule.grow), rule_(rule) {
    for (const popart::GradInOutMapper &input : rule.inputs)
      if (input.type != popart::GradOpInType::In || forward.hasInput(input.iNonGrad))
        inputs_.push_back(input);
    for (const int served : rule.served) {
      outputs_[infos_.size()] = served;
      infos_.push_back(forward.inInfo(served));
    }
  }

  std::unique_ptr<Op> clone() const override { return std::make_unique<GradientOp>(*this); }
  void setup() override {
    for (std::size_t n = 0; n < infos_.size(); ++n)
      outInfo(n) = infos_[n];
  }
  const std::vector<popart::GradInOutMapper> &gradInputInfo() const override { return inputs_; }
  const std::map<int, int> &gradOutToNonGradIn() const override { return outputs_; }
  // PopART makes no gradient for an output that the loss does not use.
  std::set<int> optionalInputs() const override { return rule_.optionalInputs; }

private:
  const GradientRule &rule_;
  std::vector<popart::GradInOutMapper> inputs_;
  std::vector<popart::TensorInfo> infos_;
  std::map<int, int> outputs_;
};

class ForwardOp final : public SparseOp {
public:
  ForwardOp(const ForwardRule &rule, const popart::OpCreatorInfo &info)
      : SparseOp(rule.name, info.settings, readConfig(rule, info.attributes), rule.grow),
        rule_(rule) {}

  std::unique_ptr<Op> clone() const override { return std::make_unique<ForwardOp>(*this); }
  void setup() override { setOutputs(rule_, config, *this); }

  std::vector<std::unique_ptr<Op>> getGradOps() override {
    std::vector<std::unique_ptr<Op>> ops;
    for (const GradientRule &gradient : rule_.gradients)
      ops.push_back(std::make_unique<GradientOp>(gradient, *this));
    return ops;
  }

private:
  const ForwardRule &rule_;
};

class SparseOpx final : public popart::popx::Opx {
public:
  SparseOpx(popart::Op *op, popart::popx::Devicex *device) : Opx(op, device) {
    verifyOp<SparseOp>(op);
  }

  void grow(poplar::program::Sequence &prog) const override {
    const auto &op = getOp<SparseOp>();
    std::vector<poplar::Tensor> inputs;
    // PopART lets a lowered tensor differ from its declared shape by leading ones.
    for (int n = 0; op.hasInput(n) || op.optionalInputs().count(n); ++n)
      inputs.push_back(op.hasInput(n) ? getInTensor(n).reshape(op.inInfo(n).shape_szt())
                                      : poplar::Tensor());
    const poplar::DebugContext debug = debugContext();
    const Options options{op.config.maxTemporaryBytes, matMulOptions(op.config),
                          &dv_p->matmulCache};
    int index = 0;
    for (const poplar::Tensor &output : op.grow({graph(), op.config, options, inputs, prog, debug}))
      setOutTensor(index++, output);
  }

private:
  // Those that PopART's own product would get.
  poplar::OptionFlags matMulOptions(const Config &config) const {
    poplar::OptionFlags options = dv_p->lowering().matmulOptions;
    if (config.availableMemory)
      options.set("availableMemoryProportion", std::to_string(config.availableMemory));
    std::string partials = config.partialsType;
    if (partials.empty())
      partials = dv_p->ir().getSessionOptions().partialsTypeMatMuls;
    std::transform(partials.begin(), partials.end(), partials.begin(),
                   [](unsigned char c) { return std::tolower(c); });
    options.set("partialsType", partials.empty() ? "float" : partials);
    return options;
  }
};

bool registerOps() {
  for (const ForwardRule &rule : forwardRules()) {
    const popart::OpDefinitions definitions{{identifier(rule.name), popart::OpDefinition()}};
    const popart::OpManager::OpFactoryFunc create = [&rule](const popart::OpCreatorInfo &info) {
      return std::unique_ptr<popart::Op>(new ForwardOp(rule, info));
    };
    popart::OpCreator<ForwardOp>{definitions, create};
    popart::popx::OpxCreator<SparseOpx>{identifier(rule.name)};
    // A second registration would throw while the library loads, and so abort the process.
    if (!popart::ShapeInferenceFunctions::hasFunction(identifier(rule.name)))
      popart::ShapeInferenceFunctions::registerFunction(
          identifier(rule.name),
          [&rule](popart::ShapeInferenceContext &context) { inferShape(rule, context); });
    for (const GradientRule &gradient : rule.gradients)
      popart::popx::OpxCreator<SparseOpx>{identifier(gradient.name)};
  }
  return true;
}

[[maybe_unused]] const bool registered = registerOps();

} // namespace
} // namespace popsparse_py::detail
