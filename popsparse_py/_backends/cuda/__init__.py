from ..gradients import KernelBackend
from .kernels import TritonKernels
BACKEND = KernelBackend(TritonKernels())
