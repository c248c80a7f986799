import torch
from . import Target
class I(Target):
    backend="cuda"
    dtypes=(torch.float32, torch.float16)
    blocks=(16,32,64,(32,16),(48,128))
    largest=70
    examples=6
TARGET=I()
