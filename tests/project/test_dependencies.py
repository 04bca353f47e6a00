"""Installing kbuild leaves torch's packages alone. scripts/check-beside-torch does real installs."""

import runpy

import pytest
import tomli
from conftest import ROOT
from packaging.requirements import Requirement

PROJECT = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
CUDA_12_8 = {"nvidia-cuda-nvrtc-cu12": "12.8.93", "nvidia-cuda-runtime-cu12": "12.8.90"}
# What pip installs with each torch from PyPI, of the packages that kbuild needs or once needed.
TORCH = {
    "none": {},
    "2.8": CUDA_12_8,
    "2.10": CUDA_12_8 | {"cuda-bindings": "12.9.4"},
    "2.11": {
        "cuda-toolkit": "13.0.2",
        "nvidia-cuda-nvrtc": "13.0.88",
        "nvidia-cuda-runtime": "13.0.96",
    },
    "2.16": {
        "cuda-toolkit": "13.2.2",
        "nvidia-cuda-nvrtc": "13.2.86",
        "nvidia-cuda-runtime": "13.2.86",
        "nvidia-cuda-cccl": "13.3.5.0.6",
    },
}


@pytest.fixture
def pins():
    pytest.importorskip("hatchling")
    return runpy.run_path(ROOT / "scripts/match_toolkit.py")["pins"]


@pytest.mark.parametrize("torch", TORCH)
def test_every_requirement_allows_what_torch_has_installed(pins, torch):
    installed = {"pip": "25.0", **TORCH[torch]}
    extras = [text for extra in PROJECT["optional-dependencies"].values() for text in extra]
    for requirement in map(Requirement, [*PROJECT["dependencies"], *extras, *pins(installed)]):
        if requirement.name in installed:
            assert installed[requirement.name] in requirement.specifier, requirement


@pytest.mark.parametrize(
    ("torch", "release"), [("none", "13.0"), ("2.10", "13.0"), ("2.11", "13.0"), ("2.16", "13.2")]
)
def test_the_missing_wheels_are_pinned_to_one_release(pins, torch, release):
    installed = {"pip": "25.0", **TORCH[torch]}
    pinned = {each.name: each.specifier for each in map(Requirement, pins(installed))}
    needed = {Requirement(text).name for text in PROJECT["dependencies"]}
    toolkit = {name for name in needed if name.startswith(("nvidia-cuda", "nvidia-nvvm"))}
    assert pinned.keys() == toolkit - installed.keys() - {"nvidia-cuda-nvdisasm"}
    for specifier in pinned.values():
        assert f"{release}.88" in specifier and "13.3.33" not in specifier


def test_nothing_is_pinned_where_the_user_s_environment_cannot_be_seen(pins):
    assert pins({"hatchling": "1.27"}) == []
