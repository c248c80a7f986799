"""The operations. Each has its checks, its one derivative and its operator for the compiler.

An operation's `autograd.Function` calls a kernel when it runs eagerly, and the operator, which
calls that kernel later, when the compiler traces it. `routing` has what they all share.
"""
