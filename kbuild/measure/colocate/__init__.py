"""Kernels that run at the same time: what is predicted, what is measured, and their timeline."""
