"""Reverse-mode differentiation of references that are written in plain NumPy.

The libraries for this need code that is written for them. HIPS autograd has no assignment into an
array, no `initial=` and no functions of NumPy's own module, and JAX lacks the first and the last.
Neither can disturb its intermediate results, which is how `verify` measures cancellation.
"""
