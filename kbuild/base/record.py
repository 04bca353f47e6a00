"""`@record`: a frozen dataclass that is quick to define.

`@dataclass(frozen=True)` compiles six methods for each class, which takes about a millisecond. A
cached `kbuild compile` defines dozens of classes, and would spend a seventh of its time on that. A
record compiles only `__init__`, and shares its other methods. `replace` and `asdict` work on it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields, is_dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**options):  # Python 3.10 lacks it, and only type checkers need it.
        return lambda decorator: decorator


T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """Make `cls` behave as `@dataclass(frozen=True)` would. Every field must be positional."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` would slowly write one
    # `dataclass` requires a class to be frozen exactly if its base is. For any other class, asking
    # for that would compile two more methods, so the class is marked as frozen afterwards.
    has_dataclass_base = any(map(is_dataclass, cls.__bases__))
    dataclass(cls, init=False, repr=False, eq=False, frozen=has_dataclass_base)
    vars(cls)["__dataclass_params__"].frozen = True
    compared = attrgetter("__class__", *(each.name for each in _fields(cls) if each.compare))
    hashed = attrgetter("__class__", *(each.name for each in _fields(cls) if _is_hashed(each)))

    def equals(self: object, other: object) -> Any:
        return compared(self) == compared(other) if type(other) is type(self) else NotImplemented

    methods = {
        "__init__": _make_init(cls),
        "__repr__": _repr,
        "__eq__": equals,
        "__hash__": lambda self: hash(hashed(self)),
        "__setattr__": _refuse_change,
        "__delattr__": _refuse_change,
    }
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


def _fields(record_or_class: Any) -> tuple[Field[Any], ...]:
    return fields(record_or_class)


def _is_hashed(each: Field[Any]) -> bool:
    return each.compare if each.hash is None else each.hash


def _make_init(cls: type) -> Callable[..., None]:
    namespace: dict[str, Any] = {"_MISSING": MISSING}
    parameters, body = [], ["_values = self.__dict__"]
    for each in _fields(cls):
        if each.kw_only or not each.init:
            raise TypeError(f"{cls.__name__}.{each.name} is not positional: use @dataclass")
        name = value = each.name
        if each.default_factory is not MISSING:
            namespace[f"_make_{name}"] = each.default_factory
            parameters.append(f"{name}=_MISSING")
            value = f"_make_{name}() if {name} is _MISSING else {name}"
        elif each.default is not MISSING:
            namespace[f"_default_{name}"] = each.default
            parameters.append(f"{name}=_default_{name}")
        else:
            parameters.append(name)
        body.append(f"_values[{name!r}] = {value}")
    if hasattr(cls, "__post_init__"):
        body.append("self.__post_init__()")
    exec(f"def __init__(self, {', '.join(parameters)}): {'; '.join(body)}", namespace)
    init: Callable[..., None] = namespace["__init__"]
    init.__qualname__ = f"{cls.__qualname__}.__init__"
    return init


def _repr(self: object) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in _fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _refuse_change(self: object, name: str, *value: object) -> NoReturn:
    raise FrozenInstanceError(f"cannot change the field {name!r}")
