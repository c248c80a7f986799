import torch

from . import Target


class PortableCuda(Target):
    backend = "portable"
    device = "cuda"

    def missing(self):
        return None if torch.cuda.is_available() else "needs a GPU"


TARGET = PortableCuda()
