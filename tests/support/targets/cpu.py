from . import Target


class Cpu(Target):
    backend = "cpu"


TARGET = Cpu()
