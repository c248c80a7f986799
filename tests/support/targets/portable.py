from . import Target


class Portable(Target):
    backend = "portable"


TARGET = Portable()
