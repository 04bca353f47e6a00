"""Turn a call into one of an op, for torch.compile, torch.export and `torch_op`.

Dynamo traces `call_traced` itself. All that depends on the recipe is in `_route`, whose result it
takes as a constant, so that it has little to trace and to guard.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch

from . import arguments
from .errors import ArgumentError
from .kernel import KERNELS, Kernel
from .signature import Signature
from .torch_op import KernelOp, OpForm, results_of

_NAMESPACE = "kbuild"
_OPS: dict[str, KernelOp] = {}  # torch keeps only weak references to custom ops
# What `_route` is told of each argument, beside None, True and False.
_TENSOR = "tensor"
_NUMBER = "number"
_OTHER = "other"


def _kind(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, torch.Tensor):
        return _TENSOR
    is_number = isinstance(value, (int, float, torch.SymInt, torch.SymFloat, torch.SymBool))
    return _NUMBER if is_number else _OTHER


def can_trace(given: Sequence[Any], stream: Any) -> bool:
    """An op takes only tensors and numbers, and runs on torch's current stream."""
    kinds = [_kind(value) for value in given]
    return stream is None and _TENSOR in kinds and _OTHER not in kinds


def call_traced(
    kernel: Kernel, given: tuple[Any, ...], keywords: tuple[str, ...], stream: Any
) -> Any:
    if not can_trace(given, stream):
        return _call_outside_graph(kernel, given, keywords, stream)
    return _call_op(kernel.identity, given, keywords, "")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_outside_graph(
    kernel: Kernel, given: tuple[Any, ...], keywords: tuple[str, ...], stream: Any
) -> Any:
    return kernel.call_eagerly(given, keywords, stream)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _refuse_outside_graph(problem: str) -> None:
    raise ArgumentError(problem)


def _call_op(identity: str, given: tuple[Any, ...], keywords: tuple[str, ...], named: str) -> Any:
    kinds = tuple([_kind(value) for value in given])
    tensors = [value for value in given if isinstance(value, torch.Tensor)]
    records = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])  # noqa: C419
    problem, namespace, name, sources, places = _route(identity, kinds, keywords, records, named)
    if problem:
        # If Dynamo saw the error, it would give up on the callers, and trace all that they call.
        torch._dynamo.graph_break(msg=problem)
        _refuse_outside_graph(problem)
    op = getattr(getattr(torch.ops, namespace), name)
    results = op(*[default if at is None else given[at] for at, default in sources])
    if isinstance(results, torch.Tensor):
        results = [results]
    outputs = []
    for given_at, result_at in places:
        if result_at is None:
            outputs.append(None if given_at is None else given[given_at])
        elif given_at is None:
            outputs.append(results[result_at])
        else:
            outputs.append(given[given_at].copy_(results[result_at]))
    if len(outputs) > 1:
        return tuple(outputs)
    return outputs[0] if outputs else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _route(
    identity: str, kinds: tuple[Any, ...], keywords: tuple[str, ...], records: bool, named: str
) -> tuple[Any, ...]:
    return _cached_route(identity, kinds, keywords, records, named)


@functools.cache
def _cached_route(
    identity: str, kinds: tuple[Any, ...], keywords: tuple[str, ...], records: bool, named: str
) -> tuple[Any, ...]:
    """Register the op for a call if it is new, and say how to call it.

    Return an error message or "", the op's namespace and name, and two tuples of pairs:
    - For each parameter of the op: its position in the call, or else None and its value.
    - For each output: its position in the call, and among the op's results. Either may be None.
    """
    kernel = KERNELS[identity]
    signature = kernel.signatures[0]
    try:
        passed = arguments.name_arguments(signature, kinds, keywords)
        form = _form_of(signature, passed, records)
    except ArgumentError as error:
        return f"{kernel.__name__}: {error}", "", "", (), ()
    is_plain = form == _plain_form(signature)
    name = named if named and is_plain else _register(kernel, form)

    present = arguments.present(signature, passed)
    positions = {each: at for at, each in enumerate(passed) if each in present}
    defaults = {argument.name: argument.default for argument in signature.arguments}
    sources = tuple((positions.get(each), defaults.get(each)) for each in form.parameters)
    results = {each: at for at, each in enumerate(results_of(signature, form))}
    outputs = (argument.name for argument in signature.arguments if argument.is_output)
    places = tuple((positions.get(each), results.get(each)) for each in outputs)
    return "", *name.split("::"), sources, places


def _plain_form(signature: Signature) -> OpForm:
    """Return the form of a call that passes every input, and no `out` buffer."""
    inputs = [each.name for each in signature.arguments if each.role != "out"]
    allocated = [each.name for each in arguments.to_allocate(signature, {})]
    return OpForm((*inputs, *signature.dimensions_to_pass), tuple(allocated))


def _form_of(signature: Signature, passed: dict[str, Any], records: bool) -> OpForm:
    present = arguments.present(signature, passed)
    buffers = {each.name: each for each in signature.arguments if each.is_buffer}
    for name, kind in present.items():
        if name in buffers and kind != _TENSOR:
            raise ArgumentError(f"`{name}` must be a tensor")
        if name not in buffers and kind == _TENSOR:
            raise ArgumentError(f"`{name}` must be a number, not a Tensor")
    absent = {name for name, each in buffers.items() if each.is_output and name not in present}
    plain = [name for name in _plain_form(signature).parameters if name not in absent]
    others = [name for name in (*buffers, *signature.dimensions) if name in present]
    allocated = tuple(each.name for each in arguments.to_allocate(signature, passed))
    writes = any(each.is_output and name in present for name, each in buffers.items())
    return OpForm(tuple(dict.fromkeys((*plain, *others))), allocated, records and writes)


def _stem(kernel: Kernel) -> str:
    return re.sub(r"\W|^(?=\d)", "_", kernel.__name__, flags=re.ASCII)


def _register(kernel: Kernel, form: OpForm) -> str:
    """Return the op's name. It changes with the recipe, so torch's caches never go stale."""
    digest = hashlib.sha256(repr((kernel.identity, *form)).encode()).hexdigest()[:12]
    short_name = f"{_stem(kernel)}_{digest}"
    name = f"{_NAMESPACE}::{short_name}"
    # Another copy of the same package may have registered it.
    if not hasattr(getattr(torch.ops, _NAMESPACE), short_name):
        _OPS[name] = KernelOp(kernel, form, name)
    return name


def _free_name(kernel: Kernel) -> str:
    """Return a name that no op has. Registering one again would change what its users call."""
    stem = _stem(kernel)
    names = (stem if count == 1 else f"{stem}_{count}" for count in itertools.count(1))
    taken = getattr(torch.ops, _NAMESPACE)
    return f"{_NAMESPACE}::{next(name for name in names if not hasattr(taken, name))}"


class OpFunction:
    """What `torch_op` returns. It always calls the op, which it has as `op`."""

    def __init__(self, kernel: Kernel, name: str | None) -> None:
        signature = kernel.signatures[0]
        if not any(each.is_buffer and each.role != "out" for each in signature.arguments):
            message = "an op needs an input tensor, which decides its device"
            raise ArgumentError(f"{kernel.__name__}: {message}")
        self._kernel = kernel
        self._identity = kernel.identity
        self._asked_name = name
        self._name = name or _free_name(kernel)
        self._parameters = _plain_form(signature).parameters
        _OPS[self._name] = KernelOp(kernel, _plain_form(signature), self._name)
        self.op = _OPS[self._name].op
        _register(kernel, _plain_form(signature))  # an exported program may name that one

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        if len(args) > len(self._parameters):
            raise ArgumentError(f"the op takes {', '.join(self._parameters)}")
        keywords = (*self._parameters[: len(args)], *named)
        return _call_op(self._identity, (*args, *named.values()), keywords, self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpFunction, (self._kernel, self._asked_name)

    def __deepcopy__(self, memo: object) -> OpFunction:
        return self
