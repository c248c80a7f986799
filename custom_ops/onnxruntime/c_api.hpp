// The part of onnxruntime's stable C API that this library uses. Its wheel has no header, so the
// entries are declared here; tests/native/check_onnxruntime_api.cpp compares them with the header.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtApi;
struct OrtApiBase;
struct OrtCustomOp;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace popsparse_py::ort {

/// The first with `KernelContext_ParallelFor`, from onnxruntime 1.17.
constexpr std::uint32_t kApiVersion = 17;

enum ErrorCode : int { kFail = 1, kInvalidArgument = 2 };
enum ElementType : int { kFloat = 1, kInt8 = 3, kInt32 = 6 };
enum Presence : int { kRequired = 0, kOptional = 1 };
enum MemoryType : int { kDefaultMemory = 0 };

// `OrtApi` is a table of functions, which later versions only append to.
// Each line has a function's place in it, its name and its type.
// clang-format off
#define POPSPARSE_ORT_ENTRIES(ENTRY) \
  ENTRY(0, CreateStatus, OrtStatus *(ErrorCode, const char *)) \
  ENTRY(2, GetErrorMessage, const char *(const OrtStatus *)) \
  ENTRY(26, CreateCustomOpDomain, OrtStatus *(const char *, OrtCustomOpDomain **)) \
  ENTRY(27, CustomOpDomain_Add, OrtStatus *(OrtCustomOpDomain *, const OrtCustomOp *)) \
  ENTRY(28, AddCustomOpDomain, OrtStatus *(OrtSessionOptions *, OrtCustomOpDomain *)) \
  ENTRY(51, GetTensorMutableData, OrtStatus *(OrtValue *, void **)) \
  ENTRY(60, GetTensorElementType, OrtStatus *(const OrtTensorTypeAndShapeInfo *, ElementType *)) \
  ENTRY(61, GetDimensionsCount, OrtStatus *(const OrtTensorTypeAndShapeInfo *, std::size_t *)) \
  ENTRY(62, GetDimensions, OrtStatus *(const OrtTensorTypeAndShapeInfo *, std::int64_t *, std::size_t)) \
  ENTRY(65, GetTensorTypeAndShape, OrtStatus *(const OrtValue *, OrtTensorTypeAndShapeInfo **)) \
  ENTRY(86, KernelInfoGetAttribute_int64, OrtStatus *(const OrtKernelInfo *, const char *, std::int64_t *)) \
  ENTRY(87, KernelInfoGetAttribute_string, OrtStatus *(const OrtKernelInfo *, const char *, char *, std::size_t *)) \
  ENTRY(90, KernelContext_GetInput, OrtStatus *(const OrtKernelContext *, std::size_t, const OrtValue **)) \
  ENTRY(91, KernelContext_GetOutput, OrtStatus *(OrtKernelContext *, std::size_t, const std::int64_t *, std::size_t, OrtValue **)) \
  ENTRY(93, ReleaseStatus, void(OrtStatus *)) \
  ENTRY(99, ReleaseTensorTypeAndShapeInfo, void(OrtTensorTypeAndShapeInfo *)) \
  ENTRY(230, KernelInfo_GetInputCount, OrtStatus *(const OrtKernelInfo *, std::size_t *)) \
  ENTRY(232, KernelInfo_GetInputName, OrtStatus *(const OrtKernelInfo *, std::size_t, char *, std::size_t *)) \
  ENTRY(244, KernelInfo_GetNodeName, OrtStatus *(const OrtKernelInfo *, char *, std::size_t *)) \
  ENTRY(249, KernelInfoGetConstantInput_tensor, OrtStatus *(const OrtKernelInfo *, std::size_t, int *, const OrtValue **)) \
  ENTRY(274, KernelContext_ParallelFor, OrtStatus *(const OrtKernelContext *, void (*)(void *, std::size_t), std::size_t, std::size_t, void *))
// clang-format on

struct Api {
  const OrtApi *table;

#define POPSPARSE_ORT_METHOD(place, name, ...)                                                     \
  template <class... Arguments> auto name(Arguments... arguments) const {                          \
    using Function = __VA_ARGS__;                                                                  \
    return reinterpret_cast<Function *const *>(table)[place](arguments...);                        \
  }
  POPSPARSE_ORT_ENTRIES(POPSPARSE_ORT_METHOD)
#undef POPSPARSE_ORT_METHOD
};

/// `OrtApiBase`.
struct ApiBase {
  const OrtApi *(*GetApi)(std::uint32_t version);
};

/// `OrtCustomOp`, as far as version 17 has it. What an operator does not need may stay null.
struct CustomOp {
  std::uint32_t version;
  void *(*CreateKernel)(const OrtCustomOp *, const OrtApi *, const OrtKernelInfo *);
  const char *(*GetName)(const OrtCustomOp *);
  const char *(*GetExecutionProviderType)(const OrtCustomOp *);
  ElementType (*GetInputType)(const OrtCustomOp *, std::size_t);
  std::size_t (*GetInputTypeCount)(const OrtCustomOp *);
  ElementType (*GetOutputType)(const OrtCustomOp *, std::size_t);
  std::size_t (*GetOutputTypeCount)(const OrtCustomOp *);
  void (*KernelCompute)(void *, OrtKernelContext *);
  void (*KernelDestroy)(void *);
  Presence (*GetInputCharacteristic)(const OrtCustomOp *, std::size_t);
  Presence (*GetOutputCharacteristic)(const OrtCustomOp *, std::size_t);
  MemoryType (*GetInputMemoryType)(const OrtCustomOp *, std::size_t);
  int (*GetVariadicInputMinArity)(const OrtCustomOp *);
  int (*GetVariadicInputHomogeneity)(const OrtCustomOp *);
  int (*GetVariadicOutputMinArity)(const OrtCustomOp *);
  int (*GetVariadicOutputHomogeneity)(const OrtCustomOp *);
  OrtStatus *(*CreateKernelV2)(const OrtCustomOp *, const OrtApi *, const OrtKernelInfo *, void **);
  OrtStatus *(*KernelComputeV2)(void *, OrtKernelContext *);
  OrtStatus *(*InferOutputShapeFn)(const OrtCustomOp *, OrtShapeInferContext *);
  int (*GetStartVersion)(const OrtCustomOp *);
  int (*GetEndVersion)(const OrtCustomOp *);
};

} // namespace popsparse_py::ort
