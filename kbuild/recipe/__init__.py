"""Strict TOML to Recipe, and `kbuild.toml`."""
