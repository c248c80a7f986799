// A test double of the PopART classes that the ops use. session.cpp plays the part of the rest.
#pragma once

#include <cstdint>
#include <set>
#include <stdexcept>

#include "poplibs.hpp"

#if !defined(ONNX_NAMESPACE) || !defined(optional_CONFIG_SELECT_OPTIONAL) ||                       \
    !defined(any_CONFIG_SELECT_ANY)
#error "PopART's headers need the public definitions of its willow/CMakeLists.txt"
#endif

namespace popart {

constexpr const char *sPartialsTypeAttribute = "__partials_type";
constexpr const char *sAvailMemAttribute = "__available_memory";

enum class DataType { BOOL, FLOAT16, FLOAT, INT32, UNDEFINED };
using Shape = std::vector<std::int64_t>;

class TensorInfo {
public:
  TensorInfo() = default;
  TensorInfo(DataType type, const Shape &shape) : type_(type), shape_(shape.begin(), shape.end()) {}
  DataType dataType() const { return type_; }
  std::vector<std::size_t> shape_szt() const { return shape_; }

private:
  DataType type_{};
  std::vector<std::size_t> shape_;
};

struct OperatorIdentifier {
  OperatorIdentifier(const std::string &domain, const std::string &type, unsigned version)
      : domain(domain), type(type), version(version) {}
  bool operator<(const OperatorIdentifier &other) const { return key() < other.key(); }
  /// Not in PopART.
  std::string key() const { return domain + "." + type + ":" + std::to_string(version); }

  std::string domain, type;
  unsigned version;
};

/// As in PopART, asking for the wrong type gives zero or nothing, not an error.
class Attributes {
public:
  using Int = std::int64_t;
  using Ints = std::vector<std::int64_t>;
  using Float = float;
  using String = std::string;

  template <class T> T getAttribute(const std::string &key) const {
    const auto found = stored.find(key);
    standin::require(found != stored.end(), "no attribute key " + key);
    if constexpr (std::is_same_v<T, String>)
      standin::require(!std::get<T>(found->second).empty(), "no attribute key " + key);
    return std::get<T>(found->second);
  }
  template <class T> T getAttribute(const std::string &key, const T &fallback) const {
    return stored.count(key) ? getAttribute<T>(key) : fallback;
  }

  /// Not in PopART.
  std::map<std::string, std::tuple<Int, Ints, Float, String>> stored;
};

class OpSerialiserBase {
public:
  void appendAttribute(const std::string &key, const std::string &value) {
    text += " " + key + "=" + value;
  }
  void appendAttribute(const std::string &key, std::int64_t value) {
    appendAttribute(key, std::to_string(value));
  }
  /// Six decimals, as in PopART.
  void appendAttribute(const std::string &key, float value) {
    appendAttribute(key, std::to_string(value));
  }

  /// Not in PopART.
  std::string text;
};

enum class GradOpInType { In, Out, GradOut };

struct GradInOutMapper {
  GradInOutMapper(int iGrad, int iNonGrad, GradOpInType type)
      : iGrad(iGrad), iNonGrad(iNonGrad), type(type) {}
  int iGrad, iNonGrad;
  GradOpInType type;
};

class Op {
public:
  struct Settings {};

  Op(const OperatorIdentifier &opid, const Settings &) : opid(opid) {}
  /// As in PopART, a copy is not connected to any tensor.
  Op(const Op &other) : opid(other.opid) {}
  virtual ~Op() = default;

  virtual std::unique_ptr<Op> clone() const = 0;
  virtual float getSubgraphValue() const = 0;
  virtual void setup() { throw std::runtime_error("no setup"); }
  virtual std::vector<std::unique_ptr<Op>> getGradOps() { throw std::runtime_error("no gradient"); }
  virtual const std::vector<GradInOutMapper> &gradInputInfo() const {
    throw std::runtime_error("no gradInputInfo");
  }
  virtual const std::map<int, int> &gradOutToNonGradIn() const {
    throw std::runtime_error("no gradOutToNonGradIn");
  }
  virtual std::set<int> optionalInputs() const { return {}; }
  virtual void appendOutlineAttributes(OpSerialiserBase &os) const {
    os.appendAttribute("recompute", std::string("NO"));
  }

  float getHighSubgraphValue() const { return 1000; }
  Settings getSettings() const { return {}; }
  bool hasInput(int index) const { return inputInfos.count(index); }
  const TensorInfo &inInfo(int index) const { return inputInfos.at(index); }
  TensorInfo &outInfo(int index) { return outputInfos[index]; }

  OperatorIdentifier opid;
  /// Not in PopART.
  std::map<int, TensorInfo> inputInfos, outputInfos;
};

struct OpCreatorInfo {
  const OperatorIdentifier &opid;
  const Op::Settings &settings;
  const Attributes &attributes;
};

struct OpDefinition {};
using OpDefinitions = std::map<OperatorIdentifier, OpDefinition>;

struct OpManager {
  using OpFactoryFunc = std::function<std::unique_ptr<Op>(const OpCreatorInfo &)>;
  /// Not in PopART.
  static std::map<OperatorIdentifier, OpFactoryFunc> &factories();
};

template <class OP> struct OpCreator {
  OpCreator(const OpDefinitions &definitions, OpManager::OpFactoryFunc create) {
    for (const auto &definition : definitions)
      OpManager::factories().emplace(definition.first, create);
  }
};

struct ShapeInferenceContext {
  const TensorInfo &inInfo(int index) const { return inputInfos.at(index); }
  TensorInfo &outInfo(int index) { return outputInfos[index]; }
  const Attributes &getAttributes() const { return attributes; }

  /// Not public in PopART.
  std::map<int, TensorInfo> inputInfos, outputInfos;
  Attributes attributes;
};

struct ShapeInferenceFunctions {
  using Function = std::function<void(ShapeInferenceContext &)>;
  static bool hasFunction(const OperatorIdentifier &opid) { return functions().count(opid); }
  static void registerFunction(const OperatorIdentifier &opid, Function function) {
    standin::require(functions().emplace(opid, function).second, "registered twice");
  }
  /// Not in PopART.
  static std::map<OperatorIdentifier, Function> &functions();
};

struct SessionOptions {
  std::string partialsTypeMatMuls;
};

struct Ir {
  const SessionOptions &getSessionOptions() const { return userOptions; }
  /// Not public in PopART.
  SessionOptions userOptions;
};

namespace popx {

struct IrLowering {
  poplar::OptionFlags matmulOptions;
};

/// Here, one for each op.
struct Devicex {
  const Ir &ir() const { return ownIr; }
  IrLowering &lowering() { return ownLowering; }
  poplin::PlanningCache matmulCache{"PopART"};

  /// Not in PopART.
  Ir ownIr;
  IrLowering ownLowering;
  poplar::Graph graph;
  std::map<int, poplar::Tensor> inputs, outputs;
};

class Opx {
public:
  Opx(Op *op, Devicex *device) : op_p(op), dv_p(device) {}
  virtual ~Opx() = default;
  virtual void grow(poplar::program::Sequence &) const { throw std::runtime_error("no grow"); }

  poplar::Graph &graph() const { return dv_p->graph; }
  poplar::DebugContext debugContext() const { return poplar::DebugContext(); }
  const poplar::Tensor &getInTensor(int index) const { return dv_p->inputs.at(index); }
  void setOutTensor(int index, const poplar::Tensor &tensor) const {
    standin::require(dv_p->outputs.emplace(index, tensor).second, "an output is set twice");
  }
  template <class OP> OP &getOp() const { return dynamic_cast<OP &>(*op_p); }
  template <class OP> void verifyOp(Op *op) {
    standin::require(dynamic_cast<OP *>(op), "cannot create opx type from " + op->opid.type);
  }

  Op *op_p;

protected:
  Devicex *dv_p;
};

struct OpxManager {
  using OpxFactoryFunc = std::function<std::unique_ptr<Opx>(Op *, Devicex *)>;
  /// Not in PopART.
  static std::map<OperatorIdentifier, OpxFactoryFunc> &factories();
};

template <class OPX> struct OpxCreator {
  OpxCreator(const OperatorIdentifier &opid) {
    OpxManager::factories().emplace(
        opid, [](Op *op, Devicex *device) { return std::make_unique<OPX>(op, device); });
  }
};

} // namespace popx
} // namespace popart
