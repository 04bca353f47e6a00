"""The stages and the derived gradients of many random formulas, run in NumPy with no compiler."""

import math
import os

import numpy as np
import pytest
from formulas import AXES, random_recipe, write_compute

from kbuild.hardware.target import CARDS, Arch
from kbuild.plan.config import configure
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.plan.schedule.compute.operations import OPERATIONS
from kbuild.recipe.backward import backward_of
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project

SIZES = {"a": 3, "b": 4, "c": 5}
VALUES = SIZES | {"gain": 0.5}
SEEDS = 40 * int(os.environ.get("FUZZ", "1"))


def reduced(how, value, over):
    axes = tuple(map(AXES.index, over))
    value = np.broadcast_to(value, [SIZES[a] if a in over else n for a, n in zip(AXES, value.shape, strict=True)])  # fmt: skip
    along = {"axis": axes, "keepdims": True}
    if how.startswith("arg"):
        lines = np.moveaxis(value, axes, range(len(axes))).reshape(math.prod(map(SIZES.get, over)), -1)  # fmt: skip
        return getattr(lines, how)(0).reshape(value.sum(**along).shape)
    if how == "logsumexp":
        return np.log(np.exp(value).sum(**along))
    if how == "sum_of_exponentials":
        return np.exp(value - value.max(**along)).sum(**along)
    if how == "squared_deviations":
        return ((value - value.mean(**along)) ** 2).sum(**along)
    return getattr(value, how)(**along)


def run_stage(stage, buffers, arrays):
    values = {}
    for node in stage.nodes:
        operands = [values[operand] for operand in node.operands]
        if node.op == "load":
            value = arrays[node.detail][tuple(operands)]
        elif node.op == "index":
            value = np.indices(SIZES.values(), sparse=True)[AXES.index(node.detail)]
        elif node.op == "reduce":
            value = reduced(node.how, operands[0], node.over)
        elif node.op in ("constant", "scalar"):
            value = VALUES.get(node.detail, node.detail)
        else:
            text = OPERATIONS[node.op].numpy.format(*(f"x[{i}]" for i in range(len(operands))))
            value = eval(text, {"np": np, "math": math, "x": operands})
        values[node] = value + np.zeros((1, 1, 1), np.asarray(value).dtype)
    for name, node in stage.stores.items():
        axes = buffers[name].axes
        whole = np.broadcast_to(values[node], tuple(SIZES.values()))
        order = [*map(AXES.index, axes), *(i for i, axis in enumerate(AXES) if axis not in axes)]
        arrays[name] = whole.transpose(order)[(..., *[0] * (3 - len(axes)))]


def run(recipe, inputs, is_joined):
    """Run the stages in order. A load from scratch that nothing has stored yet raises KeyError."""
    config = configure(recipe, {}, Arch(90))
    assert make_plan(config, SIZES, CARDS["H100"]).launches
    lowered = config.recipe.schedule.template_values(config.scope())["compute"]["stages"]
    program, arrays = lowered[0].passes.program, dict(inputs)
    for stage in program.stages:
        for each in [stage] if is_joined else stage.otherwise or [stage]:
            run_stage(each, program.buffers, arrays)
    return arrays


@pytest.mark.parametrize("first_seed", range(4))
def test_the_stages_give_what_torch_does(box, torch, first_seed):
    for seed in range(first_seed, SEEDS, 4):
        args, formulas, extra = random_recipe(seed, steps=1 + seed % 5)
        forward = load_recipe(write_compute(box, args, formulas, (), extra), Project(), SCHEDULES)
        rng = np.random.default_rng(seed)
        arrays = {
            name: rng.standard_normal([SIZES[size.text] for size in arg.shape if size.text != "1"])
            for name, arg in forward.buffers.items()
        }
        inputs = {name: arrays[name] for name in "xuv"}
        tensors = {name: torch.tensor(array, requires_grad=True) for name, array in inputs.items()}
        y, z = eval(forward.reference["y"].text, {"torch": torch, **VALUES, **tensors})
        loss = (y * torch.tensor(arrays["y"])).sum() + (z * torch.tensor(arrays["z"])).sum()
        gradients = torch.autograd.grad(loss, list(tensors.values()), materialize_grads=True)
        wanted = dict(
            zip(("y", "z", "grad_x", "grad_u", "grad_v"), (y, z, *gradients), strict=True)
        )
        for is_joined in (True, False):
            found = run(forward, inputs, is_joined)
            given = {name: found[name] for name in forward.buffers}
            given |= {"grad_y": arrays["y"], "grad_z": arrays["z"]}
            found |= run(backward_of(forward, SCHEDULES), given, is_joined)
            for name, tensor in wanted.items():
                expected = tensor.detach().numpy().reshape(found[name].shape)
                np.testing.assert_allclose(found[name], expected, 1e-9, 1e-9, err_msg=formulas)
