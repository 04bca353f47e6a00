"""`[reduction]`: kernels, scratch and launches from an operation and its axes."""
