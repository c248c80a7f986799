"""The arrays behind a layout, and how they are built, stored and drawn.

All of it is NumPy. Tracers capture torch's factory calls (PopTorch sends them to the IPU) but never
NumPy's, so this code is safe in the middle of a trace.
"""
