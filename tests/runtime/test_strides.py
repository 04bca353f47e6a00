"""The strides that a call reads, and that the planner completes, address an array's own elements."""

import itertools
import math
import random

import numpy as np
import pytest

from kbuild.base.errors import RecipeError
from kbuild.hardware.target import CARDS, Arch
from kbuild.plan.config import configure
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project
from kbuild.runtime.errors import ArgumentError
from kbuild.runtime.strides import DENSE, read_strides


def offsets(shape, strides):
    indices = itertools.product(*map(range, shape))
    return [int(np.dot(index, strides)) for index in indices]


def can_be_read(shape, wanted, read):
    """Try the only strides that could work: those to the element one step along each axis."""
    strides = [1]
    for axis in reversed(range(len(shape))):
        step = math.prod(shape[axis + 1 :])
        nested = strides[0] * math.prod(shape[axis + 1 : axis + 2])
        strides.insert(0, wanted[step] if axis in read and step < len(wanted) else nested)
    return offsets(shape, strides[:-1]) == wanted


@pytest.mark.parametrize("read", [(), (0,), (1,), (2,), (0, 1), (0, 2), (0, 1, 2)], ids=str)
def test_a_view_is_taken_exactly_if_the_recipe_s_strides_can_address_it(tmp_path, read):
    total = " + ".join(["0", *(f"x.stride({axis})" for axis in read)])
    (tmp_path / "k.toml").write_text(
        f'source = "k.cu"\nargs = ["x: inout f32[*a, b, c]"]\nlet = {{ total = "{total}" }}\n'
        "launch = { grid = 1, block = 1 }"
    )
    config = configure(load_recipe(tmp_path / "k.toml", Project(), SCHEDULES), {}, Arch(90))
    draw, taken = random.Random(str(read)), 0
    for _ in range(400):
        shape = [draw.choice([1, 1, 2, 3]) for _ in range(draw.randint(2, 5))]
        strides = [1]
        for length in reversed(shape):
            strides[0] = draw.choice([strides[0]] * 4 + [0, 1, 2, strides[0] + 1, 50])
            strides.insert(0, strides[0] * length)
        wanted, declared = offsets(shape, strides[1:]), [math.prod(shape[:-2]), *shape[-2:]]
        try:
            passed = read_strides("x", shape, strides[1:], 3, read)
        except ArgumentError:
            assert not can_be_read(declared, wanted, read), (shape, strides)
            continue
        case = dict(zip("abc", declared, strict=True))
        case |= {name[1:]: stride for name, stride in passed.items() if stride != DENSE}
        try:
            buffer = make_plan(config, case, CARDS["H100"]).buffers["x"]
        except RecipeError as refusal:
            assert "overlaps itself" in refusal.message and wanted != list(range(len(wanted)))
            continue
        taken += 1
        dense = [declared[1] * declared[2], declared[2], 1]
        assert offsets(declared, buffer.strides or dense) == wanted, (shape, strides)
        assert len(set(wanted)) == len(wanted)
    assert taken > 100
