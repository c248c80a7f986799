// Attention's arguments, checked against each other and the layout.
#pragma once

#include "layout.hpp"
#include "tensors.hpp"

namespace popsparse_py::cpu {

/// The fields of Python's `AttentionOptions` that the kernels read.
struct OptionNames {
  const py::object scale = interned("scale"), keyMask = interned("key_mask"),
                   qSegments = interned("q_segments"), kSegments = interned("k_segments"),
                   bias = interned("bias"), dropout = interned("dropout_p"),
                   seed = interned("seed"), softcap = interned("softcap"),
                   relativeBias = interned("relative_bias"), distance = interned("distance"),
                   distances = interned("distances"), sinks = interned("sinks"),
                   returnsLse = interned("returns_lse"), indices = interned("block_indices"),
                   qBlockSize = interned("q_block_size"), kvBlockSize = interned("kv_block_size"),
                   outByToken = interned("out_by_token");
};

/// The inputs that the forward and backward passes share.
struct AttentionInputs {
  AttentionInputs(const TensorReader &read, const OptionNames &names, const OwnedLayout &layout,
                  py::handle queries, py::handle keys, py::handle values, py::handle options)
      : q(read("q", queries)), k(read("k", keys)), v(read("v", values)),
        keyMask(read.optional("key_mask", options.attr(names.keyMask))),
        qSegments(read.optional("segment_ids", options.attr(names.qSegments))),
        kSegments(read.optional("segment_ids", options.attr(names.kSegments))),
        bias(read.optional("bias", options.attr(names.bias))),
        relativeBias(read.optional("relative_bias", options.attr(names.relativeBias))),
        distances(read.optional("the offsets", options.attr(names.distances))),
        sinks(read.optional("sinks", options.attr(names.sinks))),
        indices(read.optional("the indices of select", options.attr(names.indices))),
        dtype(q.floatType()), wide(accumulatorOf(dtype)), batch(q.size[0]), heads(q.size[1]),
        rows(layout.rows) {
    const Index cols = layout.cols, keyHeads = k.size[1];
    const Index groupsPerSample = layout.groups / layout.samples;
    OwnedLayout::require(layout.transposedTiles, "it lacks its transposed tiles");
    OwnedLayout::require((groupsPerSample == 1 || groupsPerSample == heads) &&
                             (layout.samples == 1 || layout.samples == batch),
                         "its groups are not those of the heads and samples");
    if (heads == 0 || keyHeads == 0 || heads % keyHeads || !qSegments.source != !kSegments.source)
      throw py::value_error("the heads of q and k, or their segment_ids, do not go together");

    problem.q = q.require(dtype, {batch, heads, rows, kAnySize});
    problem.k = k.require(dtype, {k.size[0] == 1 ? 1 : batch, keyHeads, cols, q.size[3]});
    problem.v = v.require(dtype, {k.size[0], keyHeads, cols, kAnySize});
    problem.keyMask = keyMask.require(DType::Bool, {1, 1, batch, cols});
    problem.qSegments = qSegments.require(DType::Int64, {1, 1, batch, rows});
    problem.kSegments = kSegments.require(DType::Int64, {1, 1, batch, cols});
    const DType biasType = accumulatorOf(bias.floatType()) == wide ? bias.dtype : wide;
    problem.bias = bias.require(biasType, {batch, heads, rows, cols}, true);
    const Index tables = relativeBias.size[2] == 1 ? 1 : heads, slots = relativeBias.size[3] | 1;
    problem.relativeBias = relativeBias.require(wide, {1, 1, tables, slots});
    problem.distances = distances.require(DType::Int64, {1, 1, 1, batch});
    problem.distance = options.attr(names.distance).cast<Index>();
    problem.sinks = sinks.require(wide, {1, 1, 1, heads});
    if (indices.source)
      readLists(options.attr(names.qBlockSize).cast<Index>(),
                options.attr(names.kvBlockSize).cast<Index>());
    problem.softcap = options.attr(names.softcap).cast<double>();
    problem.scale = options.attr(names.scale).cast<double>();
    problem.dropout = options.attr(names.dropout).cast<double>();
    if (!(problem.dropout >= 0 && problem.dropout <= 1))
      throw py::value_error("dropout_p must lie in [0, 1]");
    if (problem.dropout > 0)
      problem.seed = py::int_(options.attr(names.seed)).cast<std::int64_t>();
  }

  /// [B, H, Lq, width]
  Sizes perQuery(Index width) const { return {batch, heads, rows, width}; }

  /// How many rows of queries have a list of blocks.
  Index setBlock(Index height, Index width) {
    if (std::min(height, width) < 1 || std::max(height, width) > INT32_MAX)
      throw py::value_error("the block of select is impossible");
    problem.qBlockSize = height, problem.kvBlockSize = width;
    return (rows + height - 1) / height;
  }

  const Operand q, k, v, keyMask, qSegments, kSegments, bias, relativeBias, distances, sinks,
      indices;
  const DType dtype, wide;
  const Index batch, heads, rows;
  Attention problem;

private:
  void readLists(Index height, Index width) {
    const Index groups =
        indices.size[1] == 1 || indices.size[1] == k.size[1] ? indices.size[1] : heads;
    problem.indices = indices.require(
        indices.dtype == DType::Int32 ? DType::Int32 : DType::Int64,
        {indices.size[0] == 1 ? 1 : batch, groups, setBlock(height, width), kAnySize});
    if (indices.size[3] == 0) // or it would look like no selection at all
      throw py::value_error("the indices of select must have at least one column");
  }
};

} // namespace popsparse_py::cpu
