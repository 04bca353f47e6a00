"""A configuration's CUDA text."""

from kbuild.build.render.source import Source, render

__all__ = ["Source", "render"]
