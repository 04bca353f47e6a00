"""A kernel as a torch custom op."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from . import arguments
from .checked_call import as_result
from .dtypes import DTYPES
from .errors import ArgumentError
from .signature import Argument, Signature
from .work import ALIGNMENT

if TYPE_CHECKING:
    from .kernel import Kernel

_SCHEMA_TYPES = {"float": "float", "int": "SymInt", "bool": "bool"}


def _free_name(kernel: Kernel) -> str:
    """Return a name that no op has. Registering one again would change what its users call."""
    stem = re.sub(r"\W|^(?=\d)", "_", kernel.__name__, flags=re.ASCII)
    names = (stem if count == 1 else f"{stem}_{count}" for count in itertools.count(1))
    return f"kbuild::{next(name for name in names if not hasattr(torch.ops.kbuild, name))}"


def _dimensions(signature: Signature, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return each dimension, as a number or as torch's symbol for it."""
    for argument in signature.arguments:
        tensor = given.get(argument.name)
        if isinstance(tensor, torch.Tensor) and tensor.dim() != len(argument.sizes):
            raise arguments.wrong_rank(argument, tensor.shape)
    found = {name: given[name] for name in signature.dimensions if name in given}
    for source in arguments.dimension_sources(signature, given):
        length = given[source.array].shape[source.axis]
        found[source.dimension] = (length - source.offset) // source.factor
    return found


def _fake_outputs(kernel: Kernel, given: Mapping[str, Any]) -> list[Any]:
    """Return uninitialised outputs, for tracing."""
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in tensors.items()}
    signature = arguments.choose_variant(kernel.signatures, dtypes)
    dimensions = _dimensions(signature, given)
    like = next(iter(tensors.values()))

    def planned_shape(output: Argument) -> list[int]:
        """Ask the planner, which makes torch specialise on the sizes."""
        values: dict[str, Any] = {name: int(size) for name, size in dimensions.items()}
        for argument in signature.arguments:
            if argument.is_buffer:
                values[f"{argument.name}.alignment"] = ALIGNMENT
            elif DTYPES[argument.dtype].kind == "float":
                values[argument.name] = float(given[argument.name])
            else:
                values[argument.name] = int(given[argument.name])
        device = like.device.index if like.device.type == "cuda" else None
        work = kernel.plan_function(signature, device)(values)
        return list(work.shapes[output.name])

    outputs = []
    for output in signature.arguments:
        if output.role != "out":
            continue
        if None in output.sizes:
            shape = planned_shape(output)
        else:  # a size that is linear in one dimension stays symbolic
            sizes = filter(None, output.sizes)
            shape = [s.factor * dimensions.get(s.dimension, 0) + s.offset for s in sizes]
        outputs.append(like.new_empty(shape, dtype=getattr(torch, DTYPES[output.dtype].long_name)))
    return outputs


def _parameter_types(kernel: Kernel) -> dict[str, str]:
    """Return the op's parameters, with their types as torch's schemas spell them."""
    signature = kernel.signatures[0]
    inputs = [argument for argument in signature.arguments if argument.role != "out"]
    if not any(argument.is_buffer for argument in inputs):
        message = "an op needs an input tensor, which decides its device"
        raise ArgumentError(f"{kernel.__name__}: {message}")
    types: dict[str, str] = {}
    for position, argument in enumerate(inputs):
        name = argument.name
        if argument.role == "inout":
            types[name] = f"Tensor(a{position}!)"
        elif argument.is_buffer:
            types[name] = "Tensor"
        else:
            kinds = {DTYPES[variant.argument(name).dtype].kind for variant in kernel.signatures}
            types[name] = _SCHEMA_TYPES[kinds.pop()] if len(kinds) == 1 else "Scalar"
    inferred = {size.dimension for argument in inputs for size in argument.sizes if size}
    types.update({name: "SymInt" for name in signature.dimensions if name not in inferred})
    return types


def register(kernel: Kernel, name: str | None) -> Callable[..., Any]:
    types = _parameter_types(kernel)
    names = list(types)
    outputs = [argument for argument in kernel.signatures[0].arguments if argument.is_output]
    mutated = [output.name for output in outputs if output.role == "inout"]
    output_names = [output.name for output in outputs]
    new_count = len(outputs) - len(mutated)
    returned = "Tensor" if new_count == 1 else f"({', '.join(['Tensor'] * new_count)})"
    schema = f"({', '.join(f'{kind} {key}' for key, kind in types.items())}) -> {returned}"

    def run(*args: Any) -> Any:
        results = kernel(**dict(zip(names, args, strict=True)))
        if len(outputs) <= 1:
            results = (results,)
        pairs = zip(output_names, results, strict=False)
        return as_result([result for key, result in pairs if key not in mutated])

    def run_fake(*args: Any) -> Any:
        return as_result(_fake_outputs(kernel, dict(zip(names, args, strict=True))))

    op = torch.library.custom_op(
        name or _free_name(kernel), run, mutates_args=mutated, schema=schema
    )
    op.register_fake(run_fake)

    def call(*args: Any, **named: Any) -> Any:
        given = {**dict(zip(names, args, strict=False)), **named}
        if len(args) + len(named) != len(names) or any(key not in given for key in names):
            raise ArgumentError(f"the op takes {', '.join(names)}")
        results = op(*[given[key] for key in names])
        new = [results] if new_count == 1 else list(results or ())
        return as_result([given[key] if key in mutated else new.pop(0) for key in output_names])

    call.op = op  # type: ignore[attr-defined]
    return call
