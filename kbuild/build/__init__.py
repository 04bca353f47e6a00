"""Render, look up, compile in parallel, and check what came out."""

from kbuild.build.builder import Build, Builder, Built, Pending

__all__ = ["Build", "Builder", "Built", "Pending"]
