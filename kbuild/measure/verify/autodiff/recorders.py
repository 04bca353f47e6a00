"""Differentiate one run of a reference, on NumPy arrays or on tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kbuild.base.errors import first_line
from kbuild.device.protocol import Array
from kbuild.measure.verify.autodiff.namespace import MATH, NUMPY, import_traced
from kbuild.measure.verify.autodiff.tape import Elements, NotDifferentiable, Tape
from kbuild.measure.verify.autodiff.traced import TAPE, Traced, elements_of
from kbuild.measure.verify.intercept import torch_mode
from kbuild.measure.verify.libraries import NumpyArrays, TorchArrays

Disturb = Callable[[Array], Array]  # changes an intermediate gradient as rounding would

# These operations of torch are disturbed: in the reference itself its sums, and then all of them.
_SUMS = ("sum", "mean")
_ARITHMETIC = (*_SUMS, "add", "sub", "mul", "div", "neg", "mm", "bmm")
_FUSED = ("norm_backward", "softmax_backward_data")  # Terms cancel inside these.


class NumpyRecorder(NumpyArrays):
    importer = staticmethod(import_traced)

    def __init__(self, variables: Collection[str], disturb: Disturb | None) -> None:
        self._names = variables
        self._variables: dict[str, Elements] = {}
        self._tape = Tape(disturb or (lambda gradient: gradient))
        TAPE.set(self._tape)

    @property
    def modules(self) -> Mapping[str, Any]:
        return {"np": NUMPY, "math": MATH}

    def argument(self, name: str, array: Array) -> Any:
        if array.dtype != np.float64:
            return array
        if name not in self._names:
            return Traced(elements_of(array))
        self._variables[name] = self._tape.variable(array)
        return Traced(self._variables[name])

    def result(self, made: Any) -> Any:
        return elements_of(made).values

    def gradients(self, outputs: Sequence[tuple[Any, Array]]) -> dict[str, Array]:
        """Take each output with its gradient, and return that of each variable that was used."""
        seeds = [(elements_of(output), gradient) for output, gradient in outputs]
        with np.errstate(all="ignore"):
            found = self._tape.walk_back(seeds, list(self._variables.values()))
        return dict(zip(self._variables, found, strict=True))


class TorchRecorder(TorchArrays):
    def __init__(self, variables: Collection[str], disturb: Disturb | None) -> None:
        self._names = variables
        self._disturb = disturb
        self._variables: dict[str, Any] = {}

    @contextlib.contextmanager
    def running(self, seed: int) -> Iterator[None]:
        with super().running(seed), _disturbing(self._disturb, _SUMS):
            yield

    def argument(self, name: str, array: Array) -> Any:
        tensor = super().argument(name, array)
        if name not in self._names:
            return tensor
        self._variables[name] = tensor.requires_grad_()
        return tensor.clone()  # which, unlike a leaf, may be changed in place

    def gradients(self, outputs: Sequence[tuple[Any, Array]]) -> dict[str, Array]:
        import torch

        if not all(torch.is_tensor(output) for output, _ in outputs):
            raise NotDifferentiable("it does not return tensors")
        if not self._variables:
            return {}
        attached = [output for output, _ in outputs if output.requires_grad]
        if not attached:
            raise NotDifferentiable("its result is detached from its inputs")
        seeds = [
            torch.from_numpy(gradient).reshape(output.shape).to(output.dtype)
            for output, gradient in outputs
            if output.requires_grad
        ]
        variables = list(self._variables.values())
        try:
            with _disturbing(self._disturb, _ARITHMETIC):
                found = torch.autograd.grad(attached, variables, seeds, allow_unused=True)
        except RuntimeError as error:
            raise NotDifferentiable(first_line(str(error))) from None
        pairs = zip(self._variables, found, strict=True)
        return {name: self.result(gradient) for name, gradient in pairs if gradient is not None}


def _disturbing(disturb: Disturb | None, operations: Collection[str]) -> Any:
    """Return a context in which these operations are disturbed, even within a fused backward."""
    if disturb is None:
        return contextlib.nullcontext()
    import torch
    from torch._decomp import decomposition_table

    def disturbed(value: Any) -> Any:
        if not torch.is_tensor(value) or value.dtype != torch.float64:
            return value
        return torch.from_numpy(np.asarray(disturb(value.numpy(force=True))))

    def dispatch(op: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        if name.endswith(_FUSED) and op in decomposition_table:
            args = [disturbed(arg) for arg in args]
            with torch_mode(dispatch):
                return decomposition_table[op](*args, **options)
        result = op(*args, **options)
        return disturbed(result) if name in operations else result

    return torch_mode(dispatch)
