"""A hatch build hook that has pip install NVIDIA's compiler wheels at one CUDA release.

pyproject.toml allows every CUDA 13 wheel, because torch pins NVRTC and the runtime's headers, and
no pin of kbuild's may disagree. Left at that, pip would take the latest of each wheel that is
missing: a mixture beside torch, and other cubins whenever NVIDIA makes a release. A requirement
cannot say "whichever is installed, or else 13.0", so this hook looks, and adds the pins.
"""

import site
import sys
from importlib.metadata import distributions

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.utils import canonicalize_name
from packaging.version import Version

DEFAULT_RELEASE = (13, 0)
SHARED_WITH_TORCH = ("nvidia-cuda-nvrtc", "nvidia-cuda-runtime")
COMPILERS = ("nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-nvvm")
CCCL = "nvidia-cuda-cccl"


def pins(installed: dict[str, str]) -> list[str]:
    """Return the requirements to add, given the version of each package in the environment."""
    if "pip" not in installed:  # This is a build tool's own environment, and not the user's.
        return []
    present = [Version(installed[name]) for name in SHARED_WITH_TORCH if name in installed]
    major, minor = present[0].release[:2] if present else DEFAULT_RELEASE
    missing = [name for name in SHARED_WITH_TORCH if name not in installed]
    found = [f"{name}=={major}.{minor}.*" for name in (*missing, *COMPILERS)]
    if CCCL not in installed:  # Its numbers follow CUDA's only up to 13.2.
        found.append(f"{CCCL}<{major}.{minor + 1}")
    return found


def installed_versions() -> dict[str, str]:
    """pip builds with the environment's own Python, though it hides the packages from sys.path."""
    folders = site.getsitepackages()
    if sys.prefix == sys.base_prefix:
        folders.insert(0, site.getusersitepackages())
    last_first = reversed(list(distributions(path=folders)))
    return {canonicalize_name(each.name): each.version for each in last_first if each.name}


class MatchToolkit(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, list[str]]) -> None:
        build_data["dependencies"] += pins(installed_versions())
