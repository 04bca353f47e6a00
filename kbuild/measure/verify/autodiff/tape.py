"""The tape: the operations that a reference has done, kept so that they can be walked backwards.

Every element that depends on an input has a slot in one long vector of gradients. An array holds
its elements' values and their slots. So an operation that only moves elements, such as indexing,
needs no derivative: it is applied to the slots too. Views and assignment then work as in NumPy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kbuild.device.protocol import Array

CONSTANT = 0  # the slot of every element that depends on no input
Pullback = Callable[[Array], Array]  # from the gradient of a result to that of one operand


class NotDifferentiable(Exception):
    """Its text says why."""


def accurate_sum(array: Array, axis: Any) -> Array:
    """Return a sum that keeps its axes, with about the error of a single rounding.

    NumPy adds one row after another down a column. In f64, the errors of that would exceed what a
    kernel is allowed.
    """
    if axis == ():
        return array
    total: Array = array.sum(axis, dtype=np.longdouble, keepdims=True).astype(np.float64)
    return total


class Elements:
    """The values of an array, and their slots."""

    def __init__(self, values: Array, slots: Array | None = None, first: int = CONSTANT) -> None:
        self.values = values
        self._slots = slots
        self._first = first  # Until they are asked for, the slots are known to count up from this.

    @property
    def slots(self) -> Array:
        if self._slots is None:
            if self._first == CONSTANT:
                self._slots = np.zeros(self.values.shape, np.int64)
            else:
                numbers = np.arange(self._first, self._first + self.values.size)
                self._slots = numbers.reshape(self.values.shape)
        return self._slots

    @property
    def is_constant(self) -> bool:
        return self._first == CONSTANT if self._slots is None else not self._slots.any()

    def gradient_in(self, gradients: Array) -> Array:
        """Return a view of the slots that this array was made with."""
        return gradients[self._first : self._first + self.values.size].reshape(self.values.shape)

    def add_to(self, gradients: Array, gradient: Array) -> None:
        """Add a gradient, whose shape may differ by broadcasting, to these elements' slots."""
        shape = self.values.shape
        gradient = np.asarray(gradient)
        padded = (1,) * (gradient.ndim - len(shape)) + shape
        axes = range(-gradient.ndim, 0)
        repeated = tuple(axis for axis in axes if padded[axis] == 1 != gradient.shape[axis])
        gradient = np.broadcast_to(accurate_sum(gradient, repeated), padded).reshape(shape)
        if self._slots is None:
            self.gradient_in(gradients)[...] += gradient
        else:
            np.add.at(gradients, self._slots.ravel(), gradient.ravel())


class Tape:
    def __init__(self, disturb: Callable[[Array], Array]) -> None:
        self.disturb = disturb  # changes an intermediate result, as rounding would
        self._slot_count = CONSTANT + 1
        self._steps: list[Callable[[Array], None]] = []

    def variable(self, values: Any) -> Elements:
        """Give `values` new slots. Both are row-major, so that they have the same views."""
        made = Elements(np.asarray(values, np.float64, order="C"), first=self._slot_count)
        self._slot_count += made.values.size
        return made

    def record(self, values: Any, operands: Sequence[tuple[Elements, Pullback]]) -> Elements:
        """Return the result of an operation on `operands`."""
        operands = [
            (operand, pullback) for operand, pullback in operands if not operand.is_constant
        ]
        if not operands:
            return Elements(np.asarray(values, np.float64, order="C"))
        result = self.variable(values)

        def step(gradients: Array) -> None:
            gradient = self.disturb(result.gradient_in(gradients))
            for operand, pullback in operands:
                operand.add_to(gradients, pullback(gradient))

        self._steps.append(step)
        return result

    def assign(self, target: Elements, index: Any, source: Elements) -> None:
        """Do `target[index] = source`. Walking back undoes it, for the steps that came before."""
        old_values, old_slots = np.array(target.values[index]), np.array(target.slots[index])
        target.values[index] = source.values
        target.slots[index] = source.slots

        def step(gradients: Array) -> None:
            target.values[index] = old_values
            target.slots[index] = old_slots

        self._steps.append(step)

    def walk_back(
        self, outputs: Sequence[tuple[Elements, Array]], variables: Sequence[Elements]
    ) -> list[Array]:
        """Return the gradient of each variable, given that of each output. This ends the tape."""
        gradients = np.zeros(self._slot_count)
        for output, gradient in outputs:
            if not output.is_constant:
                output.add_to(gradients, gradient.reshape(output.values.shape))
        while self._steps:
            self._steps.pop()(gradients)
        return [variable.gradient_in(gradients).copy() for variable in variables]
