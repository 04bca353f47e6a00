"""Programs whose results on a real GPU are kept, for the CPU device to be compared with."""
