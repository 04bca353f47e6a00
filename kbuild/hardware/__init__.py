"""GPUs as data: cards and their limits, occupancy, and which kernels can share an SM."""
