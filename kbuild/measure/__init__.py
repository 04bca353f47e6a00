"""Verifying, benchmarking, tuning and colocating. Each returns typed results."""
