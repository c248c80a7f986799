"""What `torch.compile` sees in place of the back ends. Eager calls use none of it.

`traced` stands in for `_dispatch`, and calls the `torch.library` operators of `ops`. Layouts and
users' functions reach those as `handles`, and patterns as `specs` writes them.
"""
