"""The data on which a shape of a sweep is verified, and the data on which it is timed.

An input with ordinary random data is drawn for each. Any other is made once, by the process that
verifies, and reaches the process that times in a file.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np

from kbuild.base.errors import CannotRun
from kbuild.device.program import Program
from kbuild.device.protocol import Array, Device
from kbuild.measure.verify.check import check_once
from kbuild.measure.verify.data import (
    DISTRIBUTIONS,
    USUAL_DATA,
    make_input,
    repeating_input,
    source_of,
)
from kbuild.measure.verify.forward import forward_plans
from kbuild.measure.verify.python import names_read
from kbuild.plan.plan import Plan

# Sums of products of small whole numbers are exact, so one evaluation of the reference settles
# every element. Normal data would need dozens, to find the tolerance of the sums that cancel.
_EXACT = "ints"
_OF_ONE_SIGN = ("positive", "negative")  # Powers of two keep the sums exact, and lie within these.


def _made_once(plan: Plan) -> set[str]:
    """Return the inputs that have data of their own, and those from which such data is computed."""
    inputs = {buffer.name for buffer in plan.inputs}
    if forward_plans(plan):  # A backward's inputs come from one call of its forward.
        return inputs
    names = set()
    for buffer in plan.inputs:
        source = source_of(buffer, default="")
        if buffer.data and source not in ("", *_OF_ONE_SIGN):
            names.add(buffer.name)
            if source not in DISTRIBUTIONS:
                names |= names_read(buffer.data.source, plan.config.recipe, inputs)
    return names


def _beside_exact_data(plan: Plan, made_once: set[str]) -> dict[str, Array]:
    """Return the drawn inputs of a product that are not simply small whole numbers."""
    given = {}
    for buffer in plan.inputs:
        source = source_of(buffer, default="")
        if buffer.name in made_once:
            if not source:  # It is timed too, so it gets the usual data.
                given[buffer.name] = make_input(plan, buffer, 0, USUAL_DATA, {})
        elif source and buffer.dtype.kind == "float":
            drawn = make_input(plan, buffer, 0, USUAL_DATA, {}).astype(np.float32)
            fraction, exponent = np.frexp(drawn)
            powers = np.ldexp(np.copysign(0.5, fraction), exponent)
            given[buffer.name] = np.asarray(powers).astype(buffer.dtype.numpy)
    return given


def verify_shape(device: Device, program: Program, time_limit: float, folder: Path | None) -> None:
    """Check every element of one launch, and leave in `folder` what `timing_inputs` needs."""
    plan = program.plan
    made_once = _made_once(plan)
    data, given = USUAL_DATA, {}
    if plan.flops and not forward_plans(plan):
        data, given = _EXACT, _beside_exact_data(plan, made_once)
    inputs = check_once(device, program, time_limit, data, given)
    if folder is None:
        return
    try:
        folder.mkdir(exist_ok=True)
        for name in made_once:
            plan.buffers[name].to_bytes(inputs[name]).tofile(folder / name)
    except OSError as error:
        message = f"the inputs cannot be kept in {folder}: {error.strerror or error}"
        raise CannotRun(message, hint="set TMPDIR to a folder with more room") from None


def timing_inputs(folder: Path, plan: Plan) -> dict[str, Array]:
    """Return the data to time, which is not the small whole numbers that were verified.

    Those draw less power than real data, so a card at its power limit would seem faster.
    """
    made_once = _made_once(plan)
    return {
        buffer.name: buffer.from_bytes(np.fromfile(folder / buffer.name, np.uint8))
        if buffer.name in made_once
        else repeating_input(plan, buffer, source_of(buffer, USUAL_DATA))
        for buffer in plan.inputs
    }
