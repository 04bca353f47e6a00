"""A kernel as a torch custom op, which is how a traced graph holds a call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from . import arguments
from .arrays import TORCH
from .binding import Binding
from .checked_call import as_result
from .dtypes import DTYPES
from .kernel import KERNELS, Kernel
from .shapes import Shape, infer_dimensions, with_leading_axes
from .signature import Argument, Signature, SizeFormula
from .torch_gradients import ForwardCall, gradients, saved_names, torch_dtype, traced_gradients
from .work import ALIGNMENT

_SCHEMA_TYPES = {"float": "float", "int": "SymInt", "bool": "bool"}
_OPERATIONS: Mapping[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "cdiv": lambda value, unit: (value + unit - 1) // unit,
    "round_up": lambda value, unit: (value + unit - 1) // unit * unit,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


class OpForm(NamedTuple):
    """What a schema must fix, and a kernel leaves to each call."""

    parameters: tuple[str, ...]
    allocated: tuple[str, ...]  # the `out` buffers that the op makes
    # An op that writes to its arguments can have no backward. This one returns new tensors instead.
    is_functional: bool = False


def _signature_for(kernel: Kernel, values: Mapping[str, Any]) -> Signature:
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in tensors.items()}
    return arguments.choose_variant(kernel.signatures, dtypes)


def _schema_type(kernel: Kernel, name: str) -> str:
    """Return the type of a scalar or a dimension, as torch's schemas spell it."""
    if name in kernel.signatures[0].dimensions:
        return "SymInt?"
    kinds = {DTYPES[variant.argument(name).dtype].kind for variant in kernel.signatures}
    return _SCHEMA_TYPES[kinds.pop()] if len(kinds) == 1 else "Scalar"


def _evaluate(formula: SizeFormula, values: Mapping[str, Any]) -> Any:
    if isinstance(formula, tuple):
        operation, left, right = formula
        return _OPERATIONS[operation](_evaluate(left, values), _evaluate(right, values))
    return values[formula] if isinstance(formula, str) else formula


def results_of(signature: Signature, form: OpForm) -> list[str]:
    """Return the outputs that the op returns. It writes the others in place."""
    returned = (*form.allocated, *form.parameters) if form.is_functional else form.allocated
    return [each.name for each in signature.arguments if each.is_output and each.name in returned]


class KernelOp:
    """Registers the op for one form of call, and another for its backward.

    The second is registered with the first, since a graph from torch's cache may call it.
    """

    def __init__(self, kernel: Kernel, form: OpForm, name: str) -> None:
        self._identity = kernel.identity
        self._form = form
        signature = kernel.signatures[0]
        self._buffers = {each.name: each for each in signature.arguments if each.is_buffer}
        self._numbers = [each for each in form.parameters if each not in self._buffers]
        self._outputs = [name for name, buffer in self._buffers.items() if buffer.is_output]
        self._written = [each for each in form.parameters if each in self._outputs]
        self._results = results_of(signature, form)

        mutated = [] if form.is_functional else self._written
        parameters = []
        for position, parameter in enumerate(form.parameters):
            if buffer := self._buffers.get(parameter):
                kind = f"Tensor(a{position}!)" if parameter in mutated else "Tensor"
                parameters.append(f"{kind}{'?' if buffer.is_optional else ''} {parameter}")
            else:
                parameters.append(f"{_schema_type(kernel, parameter)} {parameter}")
        returned = ", ".join("Tensor" for _ in self._results)
        if len(self._results) != 1:
            returned = f"({returned})"
        schema = f"({', '.join(parameters)}) -> {returned}"
        self.op = torch.library.custom_op(name, self._run, mutates_args=mutated, schema=schema)
        self.op.register_fake(self._run_fake)
        if self._results and not mutated:
            self.op.register_autograd(self._backward, setup_context=self._save)
            self._register_gradients_op(kernel, f"{name}__gradients")

    def _run(self, *args: Any) -> Any:
        passed = dict(zip(self._form.parameters, args, strict=True))
        if self._form.is_functional:
            passed |= {name: self._fresh(name, passed[name]) for name in self._written}
        passed |= dict.fromkeys(self._form.allocated, True)
        results = KERNELS[self._identity].call_eagerly((*passed.values(),), (*passed,), None)
        outputs = results if type(results) is tuple else (results,)
        by_name = dict(zip(self._outputs, outputs, strict=False))
        return as_result([by_name[name] for name in self._results])

    def _fresh(self, name: str, tensor: Any) -> Any:
        if self._buffers[name].role == "inout":
            return tensor.clone(memory_format=torch.contiguous_format)
        return tensor.new_empty(tensor.shape)

    def _run_fake(self, *args: Any) -> Any:
        """Return uninitialised outputs, for tracing."""
        kernel = KERNELS[self._identity]
        passed = dict(zip(self._form.parameters, args, strict=True))
        signature = _signature_for(kernel, passed)
        shapes, numbers = self._shapes_and_numbers(passed)
        dimensions, leading = infer_dimensions(signature, shapes, numbers)
        like = passed[next(iter(shapes))]
        outputs = []
        for name in self._results:
            output = signature.argument(name)
            if name in shapes:
                outputs.append(passed[name].new_empty(shapes[name]))
                continue
            if output.formulas is None:
                shape = self._planned_shape(signature, output, passed, like.device)
            else:
                shape = tuple(_evaluate(size, numbers | dimensions) for size in output.formulas)
            shape = with_leading_axes(output, shape, leading)
            outputs.append(like.new_empty(shape, dtype=torch_dtype(output)))
        return as_result(outputs)

    def _planned_shape(
        self, signature: Signature, output: Argument, passed: Mapping[str, Any], place: Any
    ) -> Shape:
        """Ask the planner, which makes torch specialise on the sizes."""
        plain: dict[str, Any] = {
            name: int(value) if isinstance(value, torch.SymInt) else value
            for name, value in passed.items()
        }
        plain |= dict.fromkeys(self._form.allocated, True)
        device = place.index if place.type == "cuda" else None
        plan_function = KERNELS[self._identity].plan_function(signature, device)
        binding = Binding(signature, plain, device, plan_function)
        shapes, _ = binding.declared_shapes([(*map(int, plain[n].shape),) for n in binding.arrays])
        values = binding.read_values(shapes, [ALIGNMENT] * len(shapes), list(plain.values()))
        return binding.plan(values, shapes).shapes[output.name]

    def _shapes_and_numbers(
        self, values: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        present = {name: value for name, value in values.items() if value is not None}
        shapes = {name: value.shape for name, value in present.items() if name in self._buffers}
        return shapes, {name: value for name, value in present.items() if name not in shapes}

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        kernel = KERNELS[self._identity]
        values = dict(zip(self._form.parameters, inputs, strict=True))
        signature = _signature_for(kernel, values)
        outputs = output if len(self._results) > 1 else [output]
        values.update(zip(self._results, outputs, strict=True))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*map(values.get, saved_names(signature)))
        ctx.variant = kernel.signatures.index(signature)
        ctx.shapes, ctx.numbers = self._shapes_and_numbers(values)

    def _backward(self, ctx: Any, *grads: Any) -> Any:
        parameters = self._form.parameters
        needs = dict(zip(parameters, ctx.needs_input_grad, strict=True))
        wanted = [name for name in self._buffers if needs.get(name)]
        pairs = zip(self._results, grads, strict=True)
        arrived = {name: grad for name, grad in pairs if grad is not None}
        if not arrived:
            return (None,) * len(parameters)
        if TORCH.is_tracing(list(arrived.values())):
            results = self._gradients_op(
                ctx.variant,
                [name in wanted for name in self._buffers],
                list(ctx.saved_tensors),
                list(grads),
                *map(ctx.numbers.get, self._numbers),
                *map(ctx.shapes.get, self._buffers),
            )
        else:
            call = self._forward_call(ctx.variant, ctx.saved_tensors, ctx.numbers, ctx.shapes)
            results = gradients(call, arrived, wanted)
        return tuple(map(dict(zip(wanted, results, strict=True)).get, parameters))

    def _forward_call(
        self,
        variant: int,
        saved: Sequence[Any],
        numbers: Mapping[str, Any],
        shapes: Mapping[str, Any],
    ) -> ForwardCall:
        signature = KERNELS[self._identity].signatures[variant]
        by_name = dict(zip(saved_names(signature), saved, strict=True))
        return ForwardCall(signature, by_name, numbers, shapes)

    def _register_gradients_op(self, kernel: Kernel, name: str) -> None:
        """torch.compile traces a backward before it is asked for, so a missing one fails here."""
        parameters = ["int variant", "bool[] wanted", "Tensor?[] saved", "Tensor?[] grads"]
        parameters += [f"{_schema_type(kernel, n)} number{i}" for i, n in enumerate(self._numbers)]
        parameters += [f"SymInt[]? shape{index}" for index in range(len(self._buffers))]
        schema = f"({', '.join(parameters)}) -> Tensor[]"

        def read(args: Sequence[Any]) -> tuple[ForwardCall, dict[str, Any], list[str]]:
            variant, is_wanted, saved, grads, *rest = args
            numbers = _not_none(self._numbers, rest[: len(self._numbers)])
            shapes = _not_none(list(self._buffers), rest[len(self._numbers) :])
            wanted = [name for name, flag in zip(self._buffers, is_wanted, strict=True) if flag]
            call = self._forward_call(variant, saved, numbers, shapes)
            return call, _not_none(self._results, grads), wanted

        def run(*args: Any) -> list[Any]:
            return traced_gradients(*read(args))

        def run_fake(*args: Any) -> list[Any]:
            call, arrived, wanted = read(args)
            like = next(iter(arrived.values()))
            dtypes = {name: torch_dtype(call.signature.argument(name)) for name in wanted}
            return [like.new_empty(call.shapes[name], dtype=dtypes[name]) for name in wanted]

        self._gradients_op = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
        self._gradients_op.register_fake(run_fake)


def _not_none(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    return {name: value for name, value in zip(names, values, strict=True) if value is not None}
