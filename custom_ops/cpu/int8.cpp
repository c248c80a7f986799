// The int8 layer, compiled for each instruction set as kernels.cpp is. No multiply is fused with an
// add here, so that all sets round alike.
#include "kernels/int8/gated_mlp.hpp"
#include "kernels/int8/rotary_projection.hpp"

namespace popsparse_py::cpu {

const Int8Kernels int8::POPSPARSE_ISA = {quantizedLinear, gatedMlp, rotaryProjection,
                                         kPreparedKernels<Int8Strips>};

} // namespace popsparse_py::cpu
