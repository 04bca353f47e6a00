"""The functions that templates call, and the C++ declarations that those calls give rise to."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from kbuild.base.errors import RecipeError
from kbuild.build.registers.instruction import AddressOperand, ResultPair, instruction
from kbuild.build.registers.signatures import accumulator_spec
from kbuild.build.registers.types import PRED, TYPES, RegisterType, register_type
from kbuild.build.registers.values import Register, RegisterArray, TypedExpr, as_value
from kbuild.runtime.dtypes import DTYPES

_MOST_REGISTERS = 255
_WIDE_SPECIALS = ("%clock64", "%globaltimer", "%gridid")


@dataclass
class Expansion:
    """The state of one rendering."""

    count: int = 0  # of the registers that have been named
    pending: list[str] = field(default_factory=list)  # declarations that are not yet written
    headers: set[str] = field(default_factory=set)

    def unique_name(self, name: object) -> str:
        if name is not None and not re.fullmatch(r"%?[A-Za-z]\w*", str(name), re.ASCII):
            raise RecipeError(
                f"`{name}` cannot name a register", hint="use letters, digits and `_`"
            )
        self.count += 1
        return f"kb_{str(name or 'r').removeprefix('%')}_{self.count}"

    def type_of(self, spelled: object) -> RegisterType:
        dtype = register_type(spelled)
        if dtype.is_half:
            self.headers.add(DTYPES[dtype.name].header)
        return dtype


_current: ContextVar[Expansion] = ContextVar("expansion")


@contextmanager
def expansion() -> Iterator[Expansion]:
    token = _current.set(Expansion())
    try:
        yield _current.get()
    finally:
        _current.reset(token)


def has_declarations() -> bool:
    return bool(_current.get().pending)


def take_declarations(indent: str, mark: str) -> str:
    """Return the pending declarations as one line of C++, and forget them."""
    state = _current.get()
    text = " ".join(state.pending)
    state.pending.clear()
    return f"{indent}{text}{mark}\n" if text else ""


def hold(thing: object) -> object:
    """Return what `{% set %}` assigns. An expression is computed at once, into a new register."""
    if type(thing) is tuple:
        return tuple(map(hold, thing))
    is_expression = isinstance(thing, TypedExpr) and not isinstance(thing, Register)
    return Reg.copy(thing) if is_expression else thing


def ptx(opcode: object, *operands: object, guard: object = None, updates: object = None) -> str:
    return instruction(str(opcode), operands, guard, updates)


def _count(count: object) -> int:
    if type(count) is not int or not 1 <= count <= _MOST_REGISTERS + 1:
        raise RecipeError(f"an array has 1 to {_MOST_REGISTERS + 1} registers, not {count}")
    return count


class Reg:
    """The global `reg` of a template."""

    @staticmethod
    def scalar(dtype: object, init: object = None, name: object = None) -> Register:
        state = _current.get()
        register = Register(state.unique_name(name), state.type_of(dtype))
        value = "" if init is None else f" = {as_value(init, register.dtype, 'the initial value')}"
        state.pending.append(f"{register.dtype.ctype} {register}{value};")
        return register

    @staticmethod
    def copy(source: object, dtype: object = None, name: object = None) -> Register:
        """Make a register from another, from a special one such as "%laneid", or from C++ text."""
        if isinstance(source, str) and source.startswith("%"):
            own = TYPES["u64" if source in _WIDE_SPECIALS else "u32"]
            if source == "%is_explicit_cluster":
                own = PRED
            if dtype is not None and not own.fits(register_type(dtype)):
                raise RecipeError(f"`{source}` is {own}, not {register_type(dtype)}")
            register = Reg.scalar(dtype or own, name=name)
            _current.get().pending.append(ptx(f"mov.{own}", register, source))
            return register
        if dtype is None and not isinstance(source, TypedExpr):
            raise RecipeError(f"`{source}` has no type", hint="pass one: reg.copy(source, u32)")
        if isinstance(source, str):
            source = Reg.value(source, dtype)
        return Reg.scalar(dtype or getattr(source, "dtype", None), source, name)

    @staticmethod
    def array(
        dtype: object, count: object, init: object = None, name: object = None
    ) -> RegisterArray:
        state = _current.get()
        array = RegisterArray(state.unique_name(name), state.type_of(dtype), range(_count(count)))
        values = ""
        if init is not None:
            each = str(as_value(init, array.dtype, "the initial value"))
            is_zero = isinstance(init, int | float) and not array.dtype.bit_pattern(init)
            values = " = {}" if is_zero else " = {" + ", ".join([each] * array.count) + "}"
        state.pending.append(f"{array.dtype.ctype} {array}[{array.count}]{values};")
        return array

    @staticmethod
    def wgmma_frag(
        m: int, n: int, dtype: object, init: object = None, name: object = None
    ) -> RegisterArray:
        if type(m) is not int or type(n) is not int:
            raise RecipeError(f"a fragment's sizes are integers, not {m!r} and {n!r}")
        spec = accumulator_spec(m, n, register_type(dtype))
        return Reg.array(spec.dtype, spec.count, init, name)

    @staticmethod
    def value(code: object, dtype: object) -> TypedExpr:
        kind = _current.get().type_of(dtype)
        return TypedExpr(f"static_cast<{'bool' if kind == PRED else kind.ctype}>({code})", kind)

    @staticmethod
    def bind(variable: object, dtype: object, count: object = None) -> Register | RegisterArray:
        """Use a variable or an array that the surrounding C++ has declared."""
        kind = _current.get().type_of(dtype)
        if count is None:
            return Register(str(variable), kind)
        return RegisterArray(str(variable), kind, range(_count(count)))

    @staticmethod
    def shared_address(pointer: object) -> TypedExpr:
        return Reg.value(f"__cvta_generic_to_shared({pointer})", "u32")

    @staticmethod
    def at(base: object, offset: int | Sequence[object] = 0) -> AddressOperand:
        """Make `[base + offset]` or `[base, {coordinates}]`. A text `base` is a C++ pointer."""
        if isinstance(base, str):
            base = TypedExpr(f"reinterpret_cast<unsigned long long>({base})", TYPES["u64"])
        if not isinstance(base, TypedExpr) or not base.dtype.is_integer or base.dtype.bits < 32:
            raise RecipeError("an address is a 32-bit or 64-bit integer register, or a C++ pointer")
        if not isinstance(offset, int | list | tuple | RegisterArray):
            raise RecipeError(
                "an address's offset is a constant", hint="add a register to its base"
            )
        return AddressOperand(base, offset)

    @staticmethod
    def pair(first: object, second: object) -> ResultPair:
        return ResultPair(first, second)
