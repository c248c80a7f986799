"""The adapter for transformers 4.29 and optimum-graphcore, which run on PopTorch's Python.

That transformers has no attention interface, so this is the only code that names models.
"""
