"""What the functions of torch, CUDA and the standard library do to the host's values."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from kbuild.deliver.adopt.host_values import HostValue, Pointer, Record, Sizes, Tensor, Type
from kbuild.deliver.adopt.source_index import plain_type
from kbuild.deliver.adopt.terms import TERMS, Operation, Symbol, Term, apply, expand, value_of

RELATIONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
ASSERTION = re.compile(
    r"assert|AT_ASSERTM?|TORCH_INTERNAL_ASSERT|TORCH_CHECK_VALUE"
    rf"|((STD_)?TORCH_|PD_|AT_)?CHECK(_(?P<relation>{'|'.join(RELATIONS)}))?"
)
EXITS = ("exit(", "abort(", "std::exit(", "std::abort(", "AT_ERROR(", "TORCH_CHECK(false")
LARGEST_FLOAT = 3e38  # It stands for infinity too, which a recipe cannot spell.
ROUNDINGS = ("ceil", "ceilf", "floor", "floorf", "round")
_CEILING_DIVISIONS = ("ceildiv", "cdiv", "divup", "atenceildiv", "thcceildiv", "divceil")
_ALLOCATORS = ("empty", "zeros", "ones", "full", "rand", "randn")
_SAME_TENSOR = ("contiguous", "to", "cuda", "detach", "value", "toType", "type_as", "clone")
_COUNTS = ("numel", "numElements", "NumElements", "nelement", "element_count")
TENSOR_METHODS = (*_COUNTS, "size", "sizes", "shape", "stride", "data_ptr", "contiguous")
FUNCTORS = ("plus", "minus", "multiplies", "maximum", "minimum", "less", "greater")
THREAD_POSITIONS = ("threadIdx", "blockIdx", "blockDim", "gridDim")
MOST_AXES = 8
TORCH_THREADS = 1024  # at::cuda::detail::CUDA_NUM_THREADS
_NEXT_POWER = re.compile(r"(?i)(get_?)?next_?pow(er)?_?(of)?_?(2|two)")
_SM_COUNT = Symbol("sms", recipe_name="target.sms")


def device_property(name: str) -> HostValue:
    """Return a member of `cudaDeviceProp`."""
    properties: dict[str, HostValue] = {
        "multiProcessorCount": _SM_COUNT,
        "maxThreadsPerBlock": 1024,
        "maxThreadsPerMultiProcessor": 2048,
        "warpSize": 32,
        "warp_size": 32,  # as projects name their own copy
        "maxGridSize": [2**31 - 1, 65535, 65535],
        "maxThreadsDim": [1024, 1024, 64],
    }
    return properties.get(name)


def dispatched_types(macro: str, arguments: str) -> Type:
    """Return what `scalar_t` stands for inside a macro such as AT_DISPATCH_FLOATING_TYPES."""
    if "INDEX" in macro or "INTEGRAL" in macro:
        names = ["int64_t", "int"]
    elif "REDUCED" in macro:
        names = ["__half", "__nv_bfloat16"]
    else:
        names = ["float", "double"]
        if "HALF" in macro or "Half" in arguments:
            names.append("__half")
        if "BFLOAT" in macro or "BFloat16" in arguments:
            names.append("__nv_bfloat16")
    return Type([plain_type(name) for name in names])


def numbers(values: Sequence[HostValue]) -> list[Term] | None:
    found = [each for each in values if isinstance(each, TERMS)]
    return found if len(found) == len(values) else None


def dim3(axes: Sequence[HostValue]) -> Record:
    if len(axes) == 1 and isinstance(axes[0], list):
        return dim3(axes[0])
    if len(axes) == 1 and isinstance(axes[0], Record):
        return Record(dict(axes[0].members))
    return Record(dict(zip("xyz", [*axes, 1, 1, 1], strict=False)))


def call_function(name: str, arguments: list[HostValue], is_defined: bool) -> HostValue:
    """`is_defined` says whether the source has its own function of this name."""
    first = arguments[0] if arguments else None
    operands = numbers(arguments)
    if name == "dim3":
        return dim3(arguments)
    if name.removesuffix("_like") in _ALLOCATORS:
        return _allocate(name.removesuffix("_like"), arguments)
    if name == "getTensorInfo" and isinstance(first, Tensor):
        return Pointer(first)
    if name == "numel" and isinstance(first, Tensor):
        return first.numel()
    if name == "infinity" and not arguments:  # of `numeric_limits`
        return LARGEST_FLOAT
    if name == "warp_size":
        return 32
    if name in ("GET_BLOCKS", "get_blocks") and not is_defined and operands:
        return apply("cdiv", operands[0], (*operands, TORCH_THREADS)[1])
    if _NEXT_POWER.fullmatch(name) and operands:
        return apply("next_pow2", operands[0])
    if name in ("min", "max", "MIN", "MAX") and operands:
        return apply(name.lower(), *operands)
    if name.lower().replace("_", "") in _CEILING_DIVISIONS and operands and len(operands) == 2:
        return apply("cdiv", *operands)
    if name in ("ceil", "ceilf") and operands:
        quotient = expand(operands[0])
        if isinstance(quotient, Operation) and quotient.operator == "/":
            return apply("cdiv", *map(_whole, quotient.operands))
    if name in ("sqrt", "sqrtf") and operands:
        return apply("**", operands[0], 0.5)
    if isinstance(first, Pointer) and first.target and arguments[1:]:
        if name.startswith("cudaMemset") and arguments[1] == 0:
            first.target.filling = "zeros"
        elif name.startswith("cudaMalloc") and isinstance(arguments[1], TERMS):
            first.target.nbytes = arguments[1]
    return None


def _whole(term: Term) -> Term:
    return int(term) if isinstance(term, float) and term.is_integer() else term


def _fill(tensor: Tensor, value: HostValue) -> None:
    known = value_of(value) if isinstance(value, TERMS) else None
    tensor.filling = "zeros" if known == 0 else ""
    tensor.initial = known if isinstance(known, int | float) and known else None


def _allocate(filling: str, arguments: list[HostValue]) -> Tensor:
    shape, value = [*arguments, None, None][:2]
    tensor = Tensor("out", filling=filling if filling in ("empty", "zeros") else "")
    if filling in ("full", "ones"):
        _fill(tensor, value if filling == "full" else 1)
    if isinstance(shape, Sizes):
        shape = shape.tensor
    if isinstance(shape, Tensor):
        tensor.like = shape
    else:
        tensor.shape = numbers(shape if isinstance(shape, list) else [shape])
    return tensor


def sliced(tensor: Tensor) -> Tensor:
    """Return such as `x[i]`, which lacks the first axis."""
    shape = tensor.shape[1:] if tensor.shape else None
    return Tensor(tensor.name, shape, filling=tensor.filling)


def _permuted(tensor: Tensor, order: list[HostValue]) -> Tensor | None:
    axes = [each for each in order if isinstance(each, int)]
    if not axes or sorted(axes) != list(range(len(order))):
        return None
    tensor.set_rank(len(axes))
    return Tensor(tensor.name, [tensor.size(each) for each in axes], filling=tensor.filling)


def _accessor(tensor: Tensor, method: str, types: list[HostValue]) -> Pointer:
    element, rank = [*types, None, None][:2]
    pointer = Pointer(tensor, element if isinstance(element, Type) else None)
    rank = value_of(rank) if isinstance(rank, TERMS) else None
    if not isinstance(rank, int) or not 0 < rank <= MOST_AXES:
        return pointer
    tensor.set_rank(rank)
    bits = "32" if method.endswith("32") else "64"
    traits = ", at::RestrictPtrTraits" if types[2:] else ""
    return replace(pointer, accessor=f"at::PackedTensorAccessor{bits}<{{}}, {rank}{traits}>")


def call_method(
    tensor: Tensor, name: str, types: list[HostValue], arguments: list[HostValue]
) -> HostValue:
    first = arguments[0] if arguments else None
    axis = expand(first) if isinstance(first, TERMS) else None
    if name in ("size", "getSize", "dim_size") and isinstance(axis, int):
        return tensor.size(axis)
    if name in ("stride", "getStride") and isinstance(axis, int):
        return tensor.stride(axis)
    if name in _COUNTS or (name == "size" and not arguments):
        return tensor.numel()
    if name in ("sizes", "shape"):
        return Sizes(tensor)
    if name in ("dim", "ndimension"):
        return len(tensor.shape) if tensor.shape else None
    if name.endswith("data_ptr") or name == "data":
        return Pointer(tensor, types[0] if types and isinstance(types[0], Type) else None)
    if "packed_accessor" in name:
        return _accessor(tensor, name, types)
    if name.startswith("new_") and name[4:] in _ALLOCATORS:
        return _allocate(name[4:], arguments)
    if name in ("zero_", "fill_"):
        _fill(tensor, first if name == "fill_" else 0)
        return tensor
    if name == "permute":
        return _permuted(tensor, first if isinstance(first, list) else arguments)
    if name in ("view", "reshape") and isinstance(first, list):
        shape = numbers(first)
        if shape and -1 not in shape:
            return Tensor(tensor.name, shape, filling=tensor.filling)
        view = Tensor(tensor.name, filling=tensor.filling)
        view.axes = {axis: size for axis, size in enumerate(shape or ()) if size != -1}
        view.set_rank(max(1, len(first)))
        return view
    return tensor if name in _SAME_TENSOR else None
