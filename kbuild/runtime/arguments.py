"""Hold a call's arguments to a recipe's, and find its dimensions."""

from __future__ import annotations

import math
import numbers
import operator
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from kbuild.runtime.arrays import NUMPY, View, library_of
from kbuild.runtime.dtypes import DTYPES
from kbuild.runtime.work import ALIGNMENT, Argument, ArgumentError, Signature, Work


def name_each(signature: Signature, args: Sequence[Any], named: Mapping[str, Any]) -> list[str]:
    """The name of each that was passed. Positions skip the `out` buffers, unless more are given."""
    names = [each.name for each in signature.arguments]
    if unknown := [name for name in named if name not in (*names, *signature.dimensions)]:
        raise ArgumentError(f"it has no argument `{unknown[0]}`; it takes {', '.join(names)}")
    needed = [each.name for each in signature.arguments if each.role != "out"]
    if len(args) > len(names):
        raise ArgumentError(f"it takes {', '.join(names)}, and {len(args)} were given")
    order = (needed if len(args) <= sum(n not in named for n in needed) else names)[: len(args)]
    if twice := [name for name in order if name in named]:
        raise ArgumentError(f"`{twice[0]}` is given twice")
    given = dict(zip((*order, *named), (*args, *named.values()), strict=True))
    if missing := [name for name in needed if given.get(name) is None]:
        raise ArgumentError(f"`{missing[0]}` is missing")
    return list(given)


def view_of(name: str, array: Any, stream: int) -> View:
    library = library_of(array)
    if library is None:
        raise ArgumentError(f"`{name}` must be an array, and is a {type(array).__name__}")
    try:
        return library.view(array, stream)
    except (ArgumentError, RuntimeError, BufferError) as error:
        raise ArgumentError(f"`{name}` cannot be used: {error}") from None


def choose_variant(signatures: Sequence[Signature], dtypes: Mapping[str, str]) -> Signature:
    """The first that takes these dtypes."""
    left = list(signatures)
    for name, dtype in dtypes.items():
        taken = [
            next(DTYPES[a.dtype].long_name for a in s.arguments if a.name == name) for s in left
        ]
        if dtype not in taken:
            raise ArgumentError(
                f"`{name}` is {dtype}, and must be {' or '.join(dict.fromkeys(taken))}"
            )
        left = [each for each, own in zip(left, taken, strict=True) if own == dtype]
    return left[0]


def find_dimensions(
    signature: Signature, shapes: Mapping[str, Sequence[Any]], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The first size that tells a dimension sets it. The plan's shapes then check the rest."""
    found = {name: given[name] for name in signature.dimensions if given.get(name) is not None}
    for argument in sorted(signature.arguments, key=lambda each: each.role == "out"):
        shape, sizes = shapes.get(argument.name), argument.sizes or ()
        if shape is not None and len(shape) != len(sizes):
            raise ArgumentError(f"`{argument.name}` has {len(shape)} axes, and needs {len(sizes)}")
        for size, extent in zip(sizes, shape or (), strict=False):
            if size and size.dimension and size.dimension not in found:
                found[size.dimension] = (extent - size.offset) // size.factor
    if missing := [name for name in signature.dimensions if name not in found]:
        raise ArgumentError(f"the shapes do not tell `{missing[0]}`: pass {missing[0]}=...")
    return found


def number(name: str, dtype: str, value: Any) -> Any:
    kind = DTYPES[dtype].kind
    plain = value.item() if hasattr(value, "item") and library_of(value) is None else value
    try:
        if not isinstance(plain, numbers.Real):
            raise TypeError
        plain = float(plain) if kind == "float" else operator.index(plain)  # type: ignore[arg-type]
        DTYPES[dtype].encode_in_range(plain)
    except (TypeError, OverflowError, struct.error):
        shown = repr(plain) if isinstance(plain, numbers.Number) else f"a {type(value).__name__}"
        raise ArgumentError(f"`{name}` must be a number that fits {dtype}, not {shown}") from None
    return bool(plain) if kind == "bool" else plain


def read_values(
    signature: Signature, given: Mapping[str, Any], views: Mapping[str, View]
) -> dict[str, Any]:
    sizes = {n: number(n, "i64", v) for n, v in given.items() if n in signature.dimensions}
    values = find_dimensions(signature, {name: v.shape for name, v in views.items()}, sizes)
    if negative := [name for name, size in sizes.items() if size < 0]:
        raise ArgumentError(f"`{negative[0]}` cannot be negative")
    values = {name: max(size, 0) for name, size in values.items()}
    for argument in signature.arguments:
        name = argument.name
        if argument.sizes is None:
            values[name] = number(name, argument.dtype, given[name])
        else:
            view = views.get(name)
            values[f"{name}.alignment"] = (
                _alignment(argument, given[name], view) if view else ALIGNMENT
            )
    return values


def _alignment(argument: Argument, array: Any, view: View) -> int:
    name, size = argument.name, DTYPES[argument.dtype].size
    if not view.is_contiguous:
        raise ArgumentError(f"`{name}` has strides that are not contiguous and row-major")
    if view.library is NUMPY and argument.role != "in" and not array.flags.writeable:
        raise ArgumentError(f"`{name}` is written to, and is read-only")
    if view.address % size:
        raise ArgumentError(f"`{name}` is off the {size}-byte alignment of its elements")
    return ALIGNMENT if view.device is None else math.gcd(ALIGNMENT, view.address)


def check_shapes(work: Work, views: Mapping[str, View], sizes: Mapping[str, int]) -> None:
    for name, view in views.items():
        if view.shape != (wanted := work.buffers[name].shape):
            case = " ".join(f"{dimension}={size}" for dimension, size in sizes.items())
            problem = f"`{name}` has the shape {list(view.shape)}, and needs {list(wanted)}"
            raise ArgumentError(problem + f" for {case}" * bool(case))


def place_of(device: int | None) -> str:
    return "the host" if device is None else f"cuda:{device}"


def common_device(views: Mapping[str, View], wanted: int | None) -> int | None:
    first, device = next(((name, view.device) for name, view in views.items()), ("", None))
    for name, view in views.items():
        if view.device != device:
            other = f"`{first}` is on {place_of(device)}"
            raise ArgumentError(f"`{name}` is on {place_of(view.device)}, and {other}")
    if None not in (device, wanted) and device != wanted:
        raise ArgumentError(f"`{first}` is on cuda:{device}, and it was loaded for cuda:{wanted}")
    return device
