// Compares our declarations of onnxruntime's C API with its own header. It only has to compile.
#include "../../custom_ops/onnxruntime/c_api.hpp"

#include <onnxruntime_c_api.h>

#include <type_traits>

#pragma GCC diagnostic ignored "-Wignored-attributes" // such as `warn_unused_result`

namespace popsparse_py::ort {
namespace {

/// One of their types, with our enumerations for theirs and without `noexcept`.
template <class T> struct Ours {
  using type = T;
};
template <class T> using OursFor = typename Ours<T>::type;
template <class T> struct Ours<T *> {
  using type = OursFor<T> *;
};
template <class Result, class... Arguments> struct Ours<Result(Arguments...)> {
  using type = OursFor<Result>(OursFor<Arguments>...);
};
template <class Result, class... Arguments>
struct Ours<Result(Arguments...) noexcept> : Ours<Result(Arguments...)> {};

#define CHECK_ENUM(ours, theirs)                                                                   \
  static_assert(sizeof(ours) == sizeof(theirs));                                                   \
  template <> struct Ours<theirs> {                                                                \
    using type = ours;                                                                             \
  };
CHECK_ENUM(ErrorCode, OrtErrorCode)
CHECK_ENUM(ElementType, ONNXTensorElementDataType)
CHECK_ENUM(Presence, OrtCustomOpInputOutputCharacteristic)
CHECK_ENUM(MemoryType, OrtMemType)

constexpr bool equal(int ours, int theirs) { return ours == theirs; }
static_assert(kApiVersion <= ORT_API_VERSION);
static_assert(equal(kFail, ORT_FAIL));
static_assert(equal(kInvalidArgument, ORT_INVALID_ARGUMENT));
static_assert(equal(kFloat, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT));
static_assert(equal(kInt8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8));
static_assert(equal(kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32));
static_assert(equal(kRequired, INPUT_OUTPUT_REQUIRED));
static_assert(equal(kOptional, INPUT_OUTPUT_OPTIONAL));
static_assert(equal(kDefaultMemory, OrtMemTypeDefault));

// Version 17 of the table ends before this function.
constexpr std::size_t kEndOfVersion =
    offsetof(OrtApi, SessionOptionsAppendExecutionProvider_VitisAI);

#define CHECK_ENTRY(place, name, ...)                                                              \
  static_assert(offsetof(OrtApi, name) == place * sizeof(void *), "the place of " #name);          \
  static_assert(offsetof(OrtApi, name) < kEndOfVersion, "the version of " #name);                  \
  static_assert(                                                                                   \
      std::is_same_v<std::remove_pointer_t<OursFor<decltype(OrtApi::name)>>, __VA_ARGS__>,         \
      "the type of " #name);
POPSPARSE_ORT_ENTRIES(CHECK_ENTRY)

#define CHECK_FIELD(ours, theirs, name)                                                            \
  static_assert(offsetof(ours, name) == offsetof(theirs, name), "the place of " #name);            \
  static_assert(std::is_same_v<decltype(ours::name), OursFor<decltype(theirs::name)>>,             \
                "the type of " #name)
CHECK_FIELD(ApiBase, OrtApiBase, GetApi);
CHECK_FIELD(CustomOp, OrtCustomOp, version);
CHECK_FIELD(CustomOp, OrtCustomOp, CreateKernel);
CHECK_FIELD(CustomOp, OrtCustomOp, GetName);
CHECK_FIELD(CustomOp, OrtCustomOp, GetExecutionProviderType);
CHECK_FIELD(CustomOp, OrtCustomOp, GetInputType);
CHECK_FIELD(CustomOp, OrtCustomOp, GetInputTypeCount);
CHECK_FIELD(CustomOp, OrtCustomOp, GetOutputType);
CHECK_FIELD(CustomOp, OrtCustomOp, GetOutputTypeCount);
CHECK_FIELD(CustomOp, OrtCustomOp, KernelCompute);
CHECK_FIELD(CustomOp, OrtCustomOp, KernelDestroy);
CHECK_FIELD(CustomOp, OrtCustomOp, GetInputCharacteristic);
CHECK_FIELD(CustomOp, OrtCustomOp, GetOutputCharacteristic);
CHECK_FIELD(CustomOp, OrtCustomOp, GetInputMemoryType);
CHECK_FIELD(CustomOp, OrtCustomOp, GetVariadicInputMinArity);
CHECK_FIELD(CustomOp, OrtCustomOp, GetVariadicInputHomogeneity);
CHECK_FIELD(CustomOp, OrtCustomOp, GetVariadicOutputMinArity);
CHECK_FIELD(CustomOp, OrtCustomOp, GetVariadicOutputHomogeneity);
CHECK_FIELD(CustomOp, OrtCustomOp, CreateKernelV2);
CHECK_FIELD(CustomOp, OrtCustomOp, KernelComputeV2);
CHECK_FIELD(CustomOp, OrtCustomOp, InferOutputShapeFn);
CHECK_FIELD(CustomOp, OrtCustomOp, GetStartVersion);
CHECK_FIELD(CustomOp, OrtCustomOp, GetEndVersion);
static_assert(sizeof(CustomOp) == offsetof(OrtCustomOp, GetMayInplace), "where version 18 begins");

} // namespace
} // namespace popsparse_py::ort
