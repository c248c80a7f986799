"""What each supported torch offers, from 2.0 on."""

from __future__ import annotations

import torch

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

HAS_OPERATORS = TORCH_VERSION >= (2, 4)  # custom ops that Dynamo can trace through autograd
HAS_EXPORT = TORCH_VERSION >= (2, 7)  # with a flag that tells traced code of an export
HAS_ONNX_OPS = TORCH_VERSION >= (2, 9)  # `torch.onnx.ops`, and an exporter that sets its flag
HAS_GROUPED_SDPA = TORCH_VERSION >= (2, 5)
HAS_FLEX = TORCH_VERSION >= (2, 6)  # on the CPU, and with a BlockMask that knows its lengths
HAS_INDEXING_IN_MODES = TORCH_VERSION >= (2, 4)  # a torch function mode sees `x[index]`
HAS_TRACED_MODES = TORCH_VERSION >= (2, 13)  # Dynamo follows the recorder of a `score_mod`
HAS_FUSED_ADAM = TORCH_VERSION >= (2, 4)  # on every device
