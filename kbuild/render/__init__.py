"""A configuration's CUDA text."""

from kbuild.render.source import Source, render

__all__ = ["Source", "render"]
