// The custom operator library for onnxruntime. It needs no Python, torch or OpenMP.
#include "node.hpp"

namespace popsparse_py::ort {
namespace {

constexpr const char *kDomain = "popsparse_py";

/// Returns what `f` throws as a status, since no exception may cross the C API.
template <class F> OrtStatus *asStatus(Api api, const F &f) noexcept {
  try {
    f();
    return nullptr;
  } catch (const std::invalid_argument &error) {
    return api.CreateStatus(kInvalidArgument, error.what());
  } catch (const std::exception &error) {
    return api.CreateStatus(kFail, error.what());
  }
}

/// onnxruntime names the node when a run fails, but not when its kernel cannot be made.
Node *createNode(Api api, const Signature &signature, const OrtKernelInfo *info) {
  const std::string name = readText(
      api, [&](char *to, std::size_t *size) { return api.KernelInfo_GetNodeName(info, to, size); });
  try {
    return new Node(api, signature, info);
  } catch (const std::exception &error) {
    throw std::invalid_argument(
        printable(std::string(signature.name) + " node '" + name + "': " + error.what()));
  }
}

struct Operator : CustomOp {
  explicit Operator(Signature signature) : CustomOp{}, signature(signature) {
    version = kApiVersion;
    GetName = [](const OrtCustomOp *op) { return of(op).name; };
    GetExecutionProviderType = [](const OrtCustomOp *) { return "CPUExecutionProvider"; };
    GetInputTypeCount = [](const OrtCustomOp *op) { return of(op).inputCount(); };
    GetInputType = [](const OrtCustomOp *op, std::size_t n) { return of(op).inputType(n); };
    GetInputCharacteristic = [](const OrtCustomOp *op, std::size_t n) {
      return n + 1 == of(op).inputCount() ? kOptional : kRequired;
    };
    GetInputMemoryType = [](const OrtCustomOp *, std::size_t) { return kDefaultMemory; };
    GetOutputTypeCount = [](const OrtCustomOp *) { return std::size_t(1); };
    GetOutputType = [](const OrtCustomOp *, std::size_t) { return kFloat; };
    GetOutputCharacteristic = [](const OrtCustomOp *, std::size_t) { return kRequired; };
    CreateKernelV2 = [](const OrtCustomOp *op, const OrtApi *api, const OrtKernelInfo *info,
                        void **node) {
      return asStatus({api}, [&] { *node = createNode({api}, of(op), info); });
    };
    KernelComputeV2 = [](void *kernel, OrtKernelContext *context) {
      const Node &node = *static_cast<const Node *>(kernel);
      return asStatus(node.api, [&] { node.compute(context); });
    };
    KernelDestroy = [](void *node) { delete static_cast<Node *>(node); };
  }

  static const Signature &of(const OrtCustomOp *op) {
    return static_cast<const Operator *>(reinterpret_cast<const CustomOp *>(op))->signature;
  }

  const Signature signature;
};

OrtCustomOpDomain *createDomain(Api api) {
  static const Operator operators[] = {Operator({"BlockSparseLinear", false}),
                                       Operator({"QuantizedBlockSparseLinear", true})};
  OrtCustomOpDomain *domain = nullptr;
  check(api, api.CreateCustomOpDomain(kDomain, &domain));
  for (const CustomOp &op : operators)
    check(api, api.CustomOpDomain_Add(domain, reinterpret_cast<const OrtCustomOp *>(&op)));
  return domain;
}

} // namespace
} // namespace popsparse_py::ort

/// What onnxruntime calls when the library is registered.
extern "C" __attribute__((visibility("default"))) OrtStatus *
RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
  using namespace popsparse_py::ort;
  const auto getApi = reinterpret_cast<const ApiBase *>(base)->GetApi;
  const Api api = {getApi(kApiVersion)};
  if (!api.table)
    return Api{getApi(1)}.CreateStatus(kFail, "popsparse_py needs onnxruntime 1.17 or later");
  return asStatus(api, [&] {
    // All sessions share it. It is never released, since at exit onnxruntime may be gone first.
    static OrtCustomOpDomain *const domain = createDomain(api);
    check(api, api.AddCustomOpDomain(options, domain));
  });
}
