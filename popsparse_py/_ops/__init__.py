"""The operations: their input checks, their derivatives and their custom ops.

An operation's `autograd.Function` calls a kernel in eager mode, and under Dynamo a custom op, which
calls that kernel when the graph runs. `dispatch` holds what the operations share.
"""
