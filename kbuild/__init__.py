"""Build, verify and benchmark CUDA kernel packages from TOML recipes."""

__version__ = "0.1.0"
