"""Run a recipe on the CPU device in this process, and return all that the session saw."""

from pathlib import Path
from typing import Any, NamedTuple

from kbuild.build.builder import Builder
from kbuild.build.cache.store import Cache
from kbuild.device.cpu import CpuDevice
from kbuild.device.program import bind
from kbuild.device.protocol import KernelFault
from kbuild.hardware.target import CARDS, Arch
from kbuild.measure.verify.check import first_inputs
from kbuild.plan.config import configure
from kbuild.plan.planner.evaluate import make_plan
from kbuild.plan.schedule import SCHEDULES
from kbuild.recipe.loader import load_recipe
from kbuild.recipe.model import Project


class Run(NamedTuple):
    fault: Any
    observed: Any
    inputs: dict
    session: Any


def program_of(box, case, seed=0):
    config = configure(load_recipe(Path("k.toml"), Project(), SCHEDULES), {}, Arch(90))
    built = Builder(lambda _: Cache(box.cache)).build_one(config)
    return bind(make_plan(config, case, CARDS["H100"], seed), built)


def run_on_cpu(box, case, seed=0):
    """Run k.toml once."""
    program = program_of(box, case, seed)
    inputs = first_inputs(program.plan)
    fault = None
    with CpuDevice().open(program) as session:
        for name, array in inputs.items():
            session.write(name, array)
        try:
            session.run(10)
        except KernelFault as error:
            fault = error
        return Run(fault, session.observations(), inputs, session)


def line_of(source, text):
    """Return the number of the only line that has `text`."""
    (number,) = (i for i, line in enumerate(source.splitlines(), 1) if text in line)
    return number
