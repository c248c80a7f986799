// Reads and checks one int8 layer.
#pragma once

#include "layout.hpp"
#include "tensors.hpp"

namespace popsparse_py::cpu {

class Int8LayerInputs : public Int8Layer {
public:
  /// From (layout, weight, scale, bias or None, rotation).
  Int8LayerInputs(const TensorReader &read, const py::tuple &parts)
      : weight_(read("weight", parts[1])), scale_(read("scale", parts[2])),
        bias_(read.optional("bias", parts[3])) {
    const OwnedLayout &own = parts[0].cast<const OwnedLayout &>();
    OwnedLayout::require(own.groups == 1, "it has groups");
    const bool canOverflow = own.gridCols() * own.blockWidth > kMostQuantizedInputs;
    for (Index row = 0; canOverflow && row < own.gridRows(); ++row)
      OwnedLayout::require((own.rowOffsets[row + 1] - own.rowOffsets[row]) * own.blockWidth <=
                               kMostQuantizedInputs,
                           "an output has too many inputs for an int32 sum");
    layout = &own, rotation = parts[4].cast<Index>();
    if (rotation < 1 || kLargestRotation % rotation != 0 || own.blockWidth % rotation != 0)
      throw py::value_error("the rotation must divide both 64 and the block width");
    weight = weight_.require(DType::Int8, {1, own.numBlocks(), own.blockHeight, own.blockWidth})
                 .requireContiguous();
    scale = scale_.require(DType::Float32, {1, 1, 1, own.rows});
    bias = bias_.require(std::min(bias_.dtype, DType::BFloat16), {1, 1, 1, own.rows});
  }

private:
  const Operand weight_, scale_, bias_;
};

} // namespace popsparse_py::cpu
