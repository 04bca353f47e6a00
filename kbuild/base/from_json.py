"""The inverse of `results.to_json`: JSON data is checked and read into a result's dataclass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

from kbuild.base.results import INLINE

T = TypeVar("T")

_DEFAULT_RANGE = (0, 2**63)
_JSON_NAMES = {dict: "an object", list: "a list", str: "text", bool: "true or false"}


def from_json(kind: type[T], data: object) -> T:
    """Read `data` as the dataclass `kind`, or raise ValueError. Unknown keys are ignored."""
    result: T = _read(kind, data)
    return result


def _read(kind: Any, data: object) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is object:
        return data
    if origin in (Union, UnionType):
        return None if data is None else _read(_without_none(kind), data)
    if origin is Annotated:
        return _number(data, *arguments[1])
    if origin is Mapping:
        return {key: _read(arguments[1], item) for key, item in _expect(dict, data).items()}
    if origin in (Sequence, tuple):
        return tuple(_read(arguments[0], item) for item in _expect(list, data))
    if is_dataclass(kind):
        return _read_fields(kind, _expect(dict, data))
    if kind in (int, float):
        return _number(data, *_DEFAULT_RANGE)
    if kind is Path:
        return Path(_expect(str, data))
    return _expect(kind, data)


def _read_fields(kind: Any, data: dict[str, object]) -> Any:
    values = {}
    for each in fields(kind):
        annotation = _annotations(kind)[each.name]
        is_required = each.default is MISSING and each.default_factory is MISSING
        if each.metadata == INLINE:
            inner = _without_none(annotation)
            if is_required or any(member.name in data for member in fields(inner)):
                values[each.name] = _read_fields(inner, data)
        elif each.name in data:
            values[each.name] = _read(annotation, data[each.name])
        elif is_required:
            raise ValueError(f"a result lacks {each.name!r}")
    return kind(**values)


@cache
def _annotations(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


def _without_none(kind: Any) -> Any:
    """Return X for `X | None`, and any other type as it is."""
    if get_origin(kind) not in (Union, UnionType):
        return kind
    (inner,) = (argument for argument in get_args(kind) if argument is not NoneType)
    return inner


def _expect(kind: type[T], data: object) -> T:
    if not isinstance(data, kind):
        raise ValueError(f"{data!r:.80} is not {_JSON_NAMES[kind]}")
    return data


def _number(data: object, least: float, limit: float) -> float:
    if isinstance(data, bool) or not isinstance(data, int | float):
        raise ValueError(f"{data!r:.80} is not a number")
    if not least <= data < limit:
        raise ValueError(f"{data!r:.80} is out of range")
    return data
