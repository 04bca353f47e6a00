"""Render, look up, compile in parallel, and check what came out."""

from kbuild.build.builder import Builder, Pending
from kbuild.build.results import Build, Built

__all__ = ["Build", "Builder", "Built", "Pending"]
