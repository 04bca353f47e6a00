"""What the tests of calls on torch tensors share."""

import importlib
import sys
from pathlib import Path

import pytest

import kbuild

TESTS = Path(__file__).parent.parent
RECIPES = TESTS / "deliver/differentiable"
# The second call of a form takes the shortcut on a GPU, and the third also takes torch's guards.
REPEATS = range(4)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("wheel", marks=pytest.mark.gpu),
    ]
)
def way(request):
    """How a kernel is obtained: by `load` for either device, or from a wheel."""
    return request.param


@pytest.fixture
def place(way):
    """Where the tensors are."""
    return "cpu" if way == "cpu" else "cuda"


@pytest.fixture
def load(box, way, monkeypatch):
    def load(name):
        files = (folder / f"{name}.toml" for folder in (RECIPES, TESTS / "examples"))
        recipe = next((file for file in files if file.exists()), name)
        if way != "wheel":
            return kbuild.load(recipe, device=way)
        package = f"packed_{name}"
        if package not in sys.modules:
            packed = box.json("pack", recipe, "--name", package, "--allow-unverified")
            monkeypatch.syspath_prepend(box.folder / packed.json["wheel"])
        return getattr(importlib.import_module(package), name)

    yield load
    for module in [name for name in sys.modules if name.startswith("packed_")]:
        del sys.modules[module]


@pytest.fixture
def randn(torch, place):
    generator = torch.Generator().manual_seed(0)

    def randn(*shape, grad=False, dtype=torch.float64):
        values = torch.randn(shape, generator=generator, dtype=torch.float64)
        return values.to(place, dtype).requires_grad_(grad)

    return randn
