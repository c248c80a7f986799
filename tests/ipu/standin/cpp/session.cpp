// Creates, differentiates, outlines and runs registered ops, for session.py.
//
// Each exported function answers with a Python literal, or with "!" and an error message.
#include <algorithm>
#include <sstream>

#include "popart.hpp"
#include "poplibs.hpp"

using namespace popart;
using standin::Cell;
using standin::require;

namespace {

// What outlining lets several ops share.
struct Body {
  popx::Devicex device;
  poplar::program::Sequence program;
};

struct Session {
  std::vector<std::unique_ptr<Op>> ops;
  std::map<std::string, std::unique_ptr<Body>> bodies;
  std::map<int, Attributes> forwardAttributes; ///< By handle.
  // Gathered for the next call of `create` or `run`.
  Attributes attributes;
  std::map<int, const float *> inputs;
  std::vector<float> output;
} session;

const char *reply(const std::function<void(std::ostream &)> &write) {
  static std::string text;
  try {
    std::ostringstream stream;
    write(stream);
    text = stream.str();
  } catch (const std::exception &error) {
    text = std::string("!") + error.what();
  }
  return text.c_str();
}

std::string describe(const TensorInfo &info) {
  std::string text = info.dataType() == DataType::FLOAT16 ? "('float16', [" : "('float32', [";
  for (const std::size_t size : info.shape_szt())
    text += std::to_string(size) + ",";
  return text + "])";
}

poplar::Type typeOf(const TensorInfo &info) {
  return info.dataType() == DataType::FLOAT16 ? poplar::HALF : poplar::FLOAT;
}

// PopART's transforms replace ops by their clones, so only a clone is ever run.
std::size_t keepClone(const Op &op) {
  session.ops.push_back(op.clone());
  return session.ops.size() - 1;
}

std::string outlineKey(const Op &op) {
  OpSerialiserBase key;
  key.text = op.opid.key();
  for (const auto &input : op.inputInfos)
    key.text += " " + describe(input.second);
  op.appendOutlineAttributes(key);
  return key.text;
}

// PopART's builder asks before the op exists, and may not know the inputs.
void checkShapeInference(Op &op, const Attributes &attributes) {
  const auto &infer = ShapeInferenceFunctions::functions().at(op.opid);
  ShapeInferenceContext known{op.inputInfos, {}, attributes};
  for (const auto &input : op.inputInfos)
    for (const DataType type : {input.second.dataType(), DataType::UNDEFINED}) {
      ShapeInferenceContext unknown = known;
      unknown.inputInfos[input.first] = {type, {}};
      infer(unknown);
      require(unknown.outputInfos.empty(), "a shape was inferred from an unknown one");
    }
  infer(known);
  require(describe(known.outputInfos.at(0)) == describe(op.outInfo(0)),
          "shape inference disagrees with setup");
  ++standin::counters()["inferred shapes"];
}

std::unique_ptr<Body> grow(Op &op) {
  auto body = std::make_unique<Body>();
  popx::Devicex &device = body->device;
  for (const auto &[index, info] : op.inputInfos) {
    device.inputs[index] = device.graph.addVariable(typeOf(info), info.shape_szt());
    for (Cell *cell : device.inputs[index].cells())
      *cell = {0, standin::Role::Input, true};
  }
  const auto factory = popx::OpxManager::factories().find(op.opid);
  require(factory != popx::OpxManager::factories().end(), "no Opx for " + op.opid.key());
  factory->second(&op, &device)->grow(body->program);

  device.graph.requireMapped();
  require(op.outputInfos.size() == 1 && device.outputs.size() == 1, "an op must have one output");
  const poplar::Tensor &out = device.outputs.at(0);
  require(out.shape() == op.outInfo(0).shape_szt(), "the output's shape disagrees with setup");
  require(out.elementType() == typeOf(op.outInfo(0)), "the output's type disagrees with setup");
  require(std::none_of(out.cells().begin(), out.cells().end(),
                       [](const Cell *cell) { return cell->role == standin::Role::Input; }),
          "the output aliases an input");
  require(out.isParallelWriteable(), "the output holds a constant or a repeated element");
  return body;
}

} // namespace

std::map<OperatorIdentifier, OpManager::OpFactoryFunc> &OpManager::factories() {
  static std::map<OperatorIdentifier, OpFactoryFunc> all;
  return all;
}

std::map<OperatorIdentifier, popx::OpxManager::OpxFactoryFunc> &popx::OpxManager::factories() {
  static std::map<OperatorIdentifier, OpxFactoryFunc> all;
  return all;
}

std::map<OperatorIdentifier, ShapeInferenceFunctions::Function> &
ShapeInferenceFunctions::functions() {
  static std::map<OperatorIdentifier, Function> all;
  return all;
}

namespace popart::core {
const char *versionString() { return "stand-in"; }
const char *packageHash() { return STANDIN_HASH; }
} // namespace popart::core

extern "C" {

const char *standin_reset() {
  session = {};
  standin::counters().clear();
  return "None";
}

const char *standin_attribute(const char *key, std::int64_t number, const std::int64_t *numbers,
                              int count, float real, const char *text) {
  session.attributes.stored[key] = {number, {numbers, numbers + count}, real, text};
  return "None";
}

const char *standin_create(const char *domain, const char *type, int version) {
  return reply([&](std::ostream &out) {
    const Attributes attributes = std::move(session.attributes);
    session.attributes = {};
    const OperatorIdentifier opid(domain, type, version);
    const auto factory = OpManager::factories().find(opid);
    require(factory != OpManager::factories().end(), "no op is registered as " + opid.key());
    const int handle = keepClone(*factory->second({opid, {}, attributes}));
    session.forwardAttributes[handle] = attributes;
    out << handle;
  });
}

const char *standin_connect(int op, int index, int half, const std::int64_t *shape, int rank,
                            const float *data) {
  session.ops[op]->inputInfos[index] = {half ? DataType::FLOAT16 : DataType::FLOAT,
                                        Shape(shape, shape + rank)};
  session.inputs[index] = data;
  return "None";
}

// The output's type and shape, and the address of its values.
const char *standin_run(int handle) {
  return reply([&](std::ostream &out) {
    Op &op = *session.ops[handle];
    op.setup();
    if (ShapeInferenceFunctions::hasFunction(op.opid))
      checkShapeInference(op, session.forwardAttributes.at(handle));
    std::unique_ptr<Body> &body = session.bodies[outlineKey(op)];
    if (!body)
      body = grow(op);
    for (const auto &[index, tensor] : body->device.inputs) {
      const float *data = session.inputs.at(index);
      for (Cell *cell : tensor.cells())
        cell->value = *data++;
    }
    body->program.run();
    session.output.clear();
    for (const Cell *cell : body->device.outputs.at(0).cells())
      session.output.push_back(cell->value);
    out << describe(op.outInfo(0)) << "," << reinterpret_cast<std::size_t>(session.output.data());
  });
}

// For each gradient op: its handle, the forward input that it serves, and its own inputs' sources.
const char *standin_gradients(int handle) {
  return reply([&](std::ostream &out) {
    out << "[";
    for (const auto &grad : session.ops[handle]->getGradOps()) {
      out << "(" << keepClone(*grad) << "," << grad->gradOutToNonGradIn().at(0) << ",{";
      for (const GradInOutMapper &input : grad->gradInputInfo())
        out << input.iGrad << ":(" << int(input.type) << "," << input.iNonGrad << "),";
      out << "}),";
    }
    out << "]";
  });
}

// The counters, and the outline key of each body.
const char *standin_report() {
  return reply([&](std::ostream &out) {
    out << "{";
    for (const auto &[name, count] : standin::counters())
      out << "'" << name << "':" << count << ",";
    out << "},[";
    for (const auto &body : session.bodies)
      out << '"' << body.first << "\",";
    out << "]";
  });
}

} // extern "C"
