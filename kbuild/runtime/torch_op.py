"""A kernel as a torch custom op."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from kbuild.runtime import arguments
from kbuild.runtime.dtypes import DTYPES
from kbuild.runtime.work import ALIGNMENT, ArgumentError

if TYPE_CHECKING:
    from kbuild.runtime.kernel import Kernel

_SCALARS = {"float": "float", "int": "SymInt", "bool": "bool"}


def _free_name(kernel: Kernel) -> str:
    """Registering a name again would change what its earlier users call."""
    stem = re.sub(r"\W|^(?=\d)", "_", kernel.__name__, flags=re.ASCII)
    names = (stem if count == 1 else f"{stem}_{count}" for count in itertools.count(1))
    return f"kbuild::{next(name for name in names if not hasattr(torch.ops.kbuild, name))}"


def _outputs(kernel: Kernel, given: dict[str, Any]) -> list[Any]:
    """Uninitialised, for tracing. A size that is linear in one dimension stays symbolic."""
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in tensors.items()}
    signature = arguments.choose_variant(kernel.signatures, dtypes)
    sizes = arguments.find_dimensions(signature, {n: t.shape for n, t in tensors.items()}, given)
    like, made = next(iter(tensors.values())), []
    for each in (a for a in signature.arguments if a.role == "out"):
        shape = [s.factor * sizes.get(s.dimension, 0) + s.offset for s in each.sizes or () if s]
        if None in (each.sizes or ()):
            values = {name: int(size) for name, size in sizes.items()}
            for other in signature.arguments:
                if other.sizes is None:
                    kind = float if DTYPES[other.dtype].kind == "float" else int
                    values[other.name] = kind(given[other.name])  # type: ignore[assignment]
                else:
                    values[f"{other.name}.alignment"] = ALIGNMENT
            device = like.device.index if like.device.type == "cuda" else None
            shape = list(kernel.plan(signature, values, device).buffers[each.name].shape)
        made.append(like.new_empty(shape, dtype=getattr(torch, DTYPES[each.dtype].long_name)))
    return made


def register(kernel: Kernel, name: str | None) -> Callable[..., Any]:
    signature = kernel.signatures[0]
    taken = [each for each in signature.arguments if each.role != "out"]
    if all(each.sizes is None for each in taken):
        raise ArgumentError(f"{kernel.__name__}: an op needs a tensor to tell its device")
    results = [(a.name, a.role) for a in signature.arguments if a.role in ("out", "inout")]
    told = {size.dimension for each in taken for size in each.sizes or () if size}
    declared: dict[str, str] = {}
    for each in taken:
        kinds = {
            DTYPES[a.dtype].kind
            for s in kernel.signatures
            for a in s.arguments
            if a.name == each.name
        }
        scalar = _SCALARS[kinds.pop()] if len(kinds) == 1 else "Scalar"
        tensor = f"Tensor(a{len(declared)}!)" if each.role == "inout" else "Tensor"
        declared[each.name] = scalar if each.sizes is None else tensor
    declared |= {dimension: "SymInt" for dimension in signature.dimensions if dimension not in told}
    names, count = list(declared), sum(role == "out" for _, role in results)
    returned = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
    schema = f"({', '.join(f'{kind} {key}' for key, kind in declared.items())}) -> {returned}"

    def bare(items: list[Any]) -> Any:
        return tuple(items) if len(items) > 1 else items[0] if items else None

    def run(*args: Any) -> Any:
        made = kernel(**dict(zip(names, args, strict=True)))
        made = made if len(results) > 1 else (made,)
        return bare([x for x, (_, role) in zip(made, results, strict=False) if role == "out"])

    changed = [key for key, role in results if role == "inout"]
    op = torch.library.custom_op(
        name or _free_name(kernel), run, mutates_args=changed, schema=schema
    )
    op.register_fake(lambda *args: bare(_outputs(kernel, dict(zip(names, args, strict=True)))))

    def call(*args: Any, **named: Any) -> Any:
        given = {**dict(zip(names, args, strict=False)), **named}
        if len(args) + len(named) != len(names) or any(key not in given for key in names):
            raise ArgumentError(f"the op takes {', '.join(names)}")
        made = op(*[given[key] for key in names])
        fresh = [made] if count == 1 else list(made or ())
        return bare([given[key] if role == "inout" else fresh.pop(0) for key, role in results])

    call.op = op  # type: ignore[attr-defined]
    return call
