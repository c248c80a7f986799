// What the Python module and the onnxruntime library hand to the kernels. Plain data only: this
// header is shared by code compiled for different instruction sets.
#pragma once

#include "../core/layout_view.hpp"

#include <cstdint>

namespace popsparse_py::cpu {

using Index = std::int64_t;

/// The kernels compute in double for Float64 and in float for the other floats.
enum class DType { Float32, Float16, BFloat16, Float64, Bool, Int64, Int32, Int8 };

/// Strides count elements. A dimension of size 1 has stride 0, so it broadcasts.
struct Tensor {
  void *data = nullptr;
  DType dtype = DType::Float32;
  Index size[4] = {1, 1, 1, 1};
  Index stride[4] = {0, 0, 0, 0};
};

/// A layout, with the derived tables that only some kernels need.
struct Layout : LayoutView {
  /// In attention, the batch size if each batch element has groups of its own, and else 1.
  Index samples = 1;
  /// Whether neighbouring queries share so few keys that attention is quicker query by query.
  bool scattered = false;
  // The blocks in column order: CSC offsets, block rows, and where each block is stored.
  const std::int32_t *colOffsets = nullptr, *blockRows = nullptr, *storageOrder = nullptr;
  const std::uint8_t *transposedTiles = nullptr;
};

/// out = S @ dense, or with `byColumns` the transpose of S @ dense.
struct Spmm {
  Tensor values, dense, out;
  bool byColumns = false;
};

/// The most stored inputs of one output, whose products then fit in an int32.
constexpr Index kMostQuantizedInputs = 1 << 17;

constexpr Index kLargestRotation = 64;

/// `weight` is contiguous int8, and whole blocks count. `scale` is float32, and `bias` is optional.
struct Int8Layer {
  const Layout *layout;
  Tensor weight, scale, bias;
  Index rotation = 1; ///< How many neighbouring inputs are rotated together; see int8/rotation.hpp.
};

/// out = input @ (scale * weight).T + bias, with each row of the input rotated and quantized.
struct QuantizedLinear : Int8Layer {
  Tensor input, out;
};

/// Applies a function to each element of a matrix. It can work in place.
using Activation = void (*)(const float *from, Index fromStride, float *to, Index toStride,
                            Index rows, Index cols);

/// out = activation(input @ weight.T + bias), for a float32 or int8 weight that never changes.
struct PreparedLinear {
  const Layout *layout;
  const void *weights; ///< From `PreparedKernels::prepare`.
  Tensor scale, bias;  ///< Both are optional.
  Index rotation;
  Activation activation; ///< Optional.
  Tensor input, out;
};

/// out = down(activation(gate(input)) * up(input)). The activation is
/// x * sigmoid(linearTerm * x + cubicTerm * x^3), which covers SiLU and the tanh form of GELU.
struct GatedMlp {
  Int8Layer gate, up, down;
  Tensor input, out;
  float linearTerm, cubicTerm;
};

/// Projects the B * L rows of `input` to queries, keys and values, each [B, heads, L, D], and
/// applies RoPE to the first two: x * cos + (-second half of x, first half of x) * sin.
struct RotaryProjection {
  Int8Layer layers[3];
  Tensor outs[3], input;
  Tensor cos, sin; ///< [1, B or 1, L, D]
};

/// out = input / sqrt(mean(input^2) + epsilon) * (weight + weightOffset), along each row.
struct RmsNorm {
  Tensor input, weight, out;
  float epsilon, weightOffset;
};

/// out = a @ b at the kept elements.
struct Sddmm {
  Tensor a, b, out;
};

/// out = softmax(values). Given `grad`, values holds that result, and out is the input's gradient.
struct Softmax {
  Tensor values, grad, out;
};

/// How far the tables of a `ScoreInstruction` reach past the positions that count.
constexpr Index kScorePadding = 64;

/// One step of a `score_mod`. Every value is a float, and a truth value is 0 or 1.
struct ScoreInstruction {
  enum class Op : int {
    Score,
    Constant,   ///< `number`.
    ByKey,      ///< table[key], or its only entry.
    ByQuery,    ///< table[query].
    ByDistance, ///< table[its middle + query - key].
    LookUp,     ///< table[a].
    Position,   ///< a as an index below `number`, counted from the end if negative; or else NaN.
    Add,
    Subtract,
    Multiply,
    Divide,
    Maximum,
    Minimum,
    Less,
    LessOrEqual,
    Unequal,
    Where,
    Floor, ///< Below 2^22 in magnitude.
    Exp,
    Tanh,
  } op;
  int a, b, c; ///< The earlier instructions whose results are the operands.
  float number;
  Tensor table; ///< Contiguous float32 [B or 1, H or 1, 1, n].
};

/// B is the batch, H the query heads, Lq the queries and Lk the keys. An optional tensor that is
/// absent has no data. "Acc" means the accumulation dtype.
struct Attention {
  Tensor q, k, v, out; ///< `k` and `v` may have a batch of 1.
  Tensor softmaxStats; ///< Acc [B, H, Lq, 2]: each row's largest score, and 1 / its sum of weights.
  Tensor lse;          ///< Optional, acc [B, H, Lq, 1].

  Tensor keyMask, qSegments, kSegments; ///< Optional, [1, 1, B, length].
  Tensor bias;                          ///< Optional; it broadcasts to [B, H, Lq, Lk].
  Tensor relativeBias;                  ///< Optional, acc [1, 1, H or 1, an odd number].
  Tensor sinks;                         ///< Optional, acc [1, 1, 1, H].
  /// How far the first key's position is past the first query's: this number, plus each batch
  /// element's own in the optional int64 [1, 1, 1, B].
  Index distance = 0;
  Tensor distances;
  /// Optional, int64 or int32 [B or 1, G, rows, K]: the blocks of `kvBlockSize` keys that each row
  /// of `qBlockSize` queries may see. G is 1, H or the heads of `k`. Any numbers are safe.
  Tensor indices;
  Index qBlockSize = 1, kvBlockSize = 1;
  double scale = 1, softcap = 0, dropout = 0;
  std::uint64_t seed = 0;
  /// A `score_mod`, for a forward pass in float. No second pass follows it.
  const ScoreInstruction *instructions = nullptr;
  Index instructionCount = 0;
  // `InstructionSet` sets these; see kernels/attention/second_pass.hpp.
  bool *needsSecondPass = nullptr, isSecondPass = false;

  // For the backward pass.
  Tensor gradOut, gradQ, gradK, gradV;
  Tensor gradLse;              ///< Optional, like `lse`.
  Tensor gradScale, gradSinks; ///< Optional, like `lse`: each query's part, for the caller to sum.
  Tensor gradRelativeBias;     ///< Optional, float64 in the shape of `relativeBias`.
  Tensor gradBias;             ///< Optional, float64 in the shape of `bias`.
};

/// The pooled keys of each whole block of `width` keys, for block selection. Masked keys are left
/// out.
struct Summaries {
  /// Acc [B or 1, Hkv, blocks, n]: the mean, or with `bounds` the maxima and then the minima.
  Tensor values;
  Tensor counts; ///< int64 [1, 1, B or 1, blocks]: how many keys went into each.
  Index width = 1;
  bool bounds = false;
};

/// Chooses blocks for `attention`, of which `indices`, int64, is here the result.
struct Choice {
  Attention attention;
  Summaries summaries; ///< Blocks that it lacks, or whose count is stale, are summarised anew.
  Index first = 0, local = 1;
  /// Whether a block that the layout masks in part is scored by its kept keys alone.
  bool byKeptKeys = false;
};

/// Fills `summaries` from the `k` and `keyMask` of `attention`.
struct Summarise {
  Attention attention;
  Summaries summaries;
};

struct PreparedKernels {
  /// The size of the prepared weights, or 0 if these kernels do not suit the layout.
  Index (*bytes)(const Layout &);
  /// `weight` is contiguous, and `to` is aligned to a cache line.
  void (*prepare)(const Layout &, const Tensor &weight, void *to);
  void (*linear)(const PreparedLinear &, int threads);
};

struct Activations {
  Activation relu, gelu, geluTanh, silu, tanh;
};

struct Kernels {
  void (*spmm)(const Layout &, const Spmm &, int threads);
  void (*sddmm)(const Layout &, const Sddmm &, int threads);
  void (*softmax)(const Layout &, const Softmax &, int threads);
  void (*attentionForward)(const Layout &, const Attention &, int threads);
  void (*attentionBackward)(const Layout &, const Attention &, int threads);
  void (*choose)(const Layout &, const Choice &, int threads);
  void (*summarise)(const Summarise &, int threads);
  void (*rmsNorm)(const RmsNorm &, int threads);
  /// Runs nothing but multiply-adds, and returns how many float operations that was.
  double (*peakLoop)(Index steps, int threads);
  PreparedKernels prepared;
  Activations activations;
};

struct Int8Kernels {
  void (*linear)(const QuantizedLinear &, int threads);
  void (*gatedMlp)(const GatedMlp &, int threads);
  void (*rotaryProjection)(const RotaryProjection &, int threads);
  PreparedKernels prepared;
};

/// Each returns false if it leaves the problem to `Kernels`.
struct BFloat16Kernels {
  bool (*spmm)(const Layout &, const Spmm &, int threads);
  bool (*sddmm)(const Layout &, const Sddmm &, int threads);
  bool (*attentionForward)(const Layout &, const Attention &, int threads);
  bool (*attentionBackward)(const Layout &, const Attention &, int threads);
};

// kernels.cpp, int8.cpp and bfloat16.cpp, once for each instruction set. One that was not built has
// a null address. `wide` has the tile shapes of avx512bf16 and emulates its dot products with the
// instructions of baseline, so that those kernels can be tested on any machine.
[[gnu::weak]] extern const Kernels baseline, wide, avx2, avx512, neon;
namespace int8 {
[[gnu::weak]] extern const Int8Kernels baseline, wide, avx2, avxvnni, avx512, avx512vnni, neon,
    neondot;
}
namespace bfloat16 {
[[gnu::weak]] extern const BFloat16Kernels wide, avx512bf16, neonbf16;
}

} // namespace popsparse_py::cpu
