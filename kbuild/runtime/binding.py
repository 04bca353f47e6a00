"""From the shapes of a call to its work.

A server meets a new shape at nearly every step. So all that does not depend on the shape is worked
out once, in a Binding, and `plan` does as little as it can.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from . import arguments, driver
from .dtypes import DTYPES
from .errors import ArgumentError
from .frame import CallSlots
from .signature import PlanFunction, Signature, Values
from .work import ALIGNMENT, Work

_ADDRESS = DTYPES["u64"]
_DIMENSION = DTYPES["i64"]
_ALIGNMENT_OF = [math.gcd(ALIGNMENT, remainder) for remainder in range(ALIGNMENT)]


class Binding:
    """Serves the calls that pass the same arguments, in one order, to one variant on one GPU."""

    def __init__(
        self,
        signature: Signature,
        passed: Mapping[str, Any],
        device: int | None,
        plan_function: PlanFunction,
    ) -> None:
        """`passed` is any one such call. `device` is None for the CPU device."""
        self.signature = signature
        self.device = device
        self._plan_function = plan_function
        positions = {name: at for at, name in enumerate(passed) if passed[name] is not None}
        declared = {argument.name: argument for argument in signature.arguments}
        buffers = [argument for argument in signature.arguments if argument.is_buffer]

        self.arrays = [name for name in positions if name in declared and declared[name].is_buffer]
        self.allocated = {b.name: DTYPES[b.dtype] for b in buffers if b.name not in positions}
        self.outputs = [buffer.name for buffer in buffers if buffer.is_output]
        self._array_checks = [
            (
                name,
                len(declared[name].sizes),
                DTYPES[declared[name].dtype].size,
                f"{name}.alignment",
            )
            for name in self.arrays
        ]
        self._alignments = {f"{name}.alignment": ALIGNMENT for name in self.allocated}
        self._given_dimensions = {n: at for n, at in positions.items() if n not in declared}
        self._scalars = [
            (declared[name], position)
            for name, position in positions.items()
            if name in declared and not declared[name].is_buffer
        ]
        self._dimension_sources = [
            (self.arrays.index(source.array), *source)
            for source in arguments.dimension_sources(signature, positions)
        ]

        slot_dtypes = dict.fromkeys((*positions, *self.allocated), _ADDRESS)
        slot_dtypes.update({scalar.name: DTYPES[scalar.dtype] for scalar, _ in self._scalars})
        self.slots = CallSlots(slot_dtypes, self._module_for)

    def read_values(
        self, shapes: Sequence[Sequence[int]], addresses: Sequence[int], given: Sequence[Any]
    ) -> dict[str, Any]:
        """Return what the planner needs, from each array's shape and address and all arguments.

        Only an address's low byte matters. A scalar that the plan does not depend on is taken as
        it is, since packing it into its slot checks it.
        """
        values: dict[str, Any] = self._alignments.copy()
        for index, (name, rank, element_bytes, alignment_name) in enumerate(self._array_checks):
            if len(shapes[index]) != rank:
                raise arguments.wrong_rank(self.signature.argument(name), shapes[index])
            values[alignment_name] = alignment = _ALIGNMENT_OF[addresses[index] % ALIGNMENT]
            if alignment < element_bytes:
                problem = f"is off the {element_bytes}-byte alignment of its elements"
                raise ArgumentError(f"`{name}` {problem}")
        for name, position in self._given_dimensions.items():
            values[name] = arguments.read_scalar(name, _DIMENSION, given[position])
            if values[name] < 0:
                raise ArgumentError(f"`{name}` cannot be negative")
        for index, dimension, _, axis, factor, offset in self._dimension_sources:
            size = (shapes[index][axis] - offset) // factor
            values[dimension] = size if size > 0 else 0
        for scalar, position in self._scalars:
            value = given[position]
            if scalar.affects_plan:
                value = arguments.read_scalar(scalar.name, DTYPES[scalar.dtype], value)
            values[scalar.name] = value
        return values

    def plan(self, values: Values, shapes: Sequence[Sequence[int]]) -> Work:
        """Plan the call, and check that each array has the shape that the plan gives it."""
        work = self._plan_function(values)
        for index, name in enumerate(self.arrays):
            wanted = work.shapes[name]
            if shapes[index] != wanted:
                problem = f"`{name}` has the shape {list(shapes[index])}, and needs {list(wanted)}"
                if self.signature.dimensions:
                    case = " ".join(f"{d}={values[d]}" for d in self.signature.dimensions)
                    problem += f" for {case}"
                raise ArgumentError(problem)
        return work

    def _module_for(self, image: bytes) -> driver.Module:
        assert self.device is not None
        return driver.gpu(self.device).module(image)
