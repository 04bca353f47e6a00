"""Registers, arrays of them, and the expressions that their operators make."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from kbuild.base.errors import RecipeError
from kbuild.build.registers.types import PRED, TYPES, RegisterType, register_type

_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_LOGIC = ("&", "|", "^")


def _operator(symbol: str, is_reflected: bool = False) -> Callable[[TypedExpr, object], TypedExpr]:
    def apply(self: TypedExpr, other: object) -> TypedExpr:
        operand = as_value(other, self.dtype, f"the other side of `{symbol}`")
        left, right = (operand, self) if is_reflected else (self, operand)
        kind = self.dtype
        is_real = kind.name in ("f32", "f64") and symbol not in ("//", "%", *_LOGIC)
        is_logic = kind == PRED and symbol in (*_LOGIC, "==", "!=")
        if not (is_real or is_logic or (kind.is_integer and symbol != "/")):
            hint = "write `//`" if kind.is_integer else "use `ptx` for the instruction"
            raise RecipeError(f"{kind} registers have no `{symbol}`", hint=hint)
        if symbol in _COMPARISONS or is_logic:
            return TypedExpr(f"({left} {symbol} {right})", PRED)
        if symbol in ("max", "min"):
            code = f"{symbol}({left}, {right})"
        elif kind.is_integer and symbol in ("+", "-", "*"):
            code = f"{left.code_as(kind.unsigned)} {symbol} {right.code_as(kind.unsigned)}"
        else:
            code = f"{left} {'/' if symbol == '//' else symbol} {right}"
        return TypedExpr(f"static_cast<{kind.ctype}>({code})", kind)

    return apply


class TypedExpr:
    """A typed C++ expression."""

    def __init__(self, code: str, dtype: RegisterType) -> None:
        self.code, self.dtype = code, dtype

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", True)
    __mod__, __rmod__ = _operator("%"), _operator("%", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, _COMPARISONS[:4])
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]
    # Jinja has no operators for these.
    and_, or_, xor, max, min = map(_operator, (*_LOGIC, "max", "min"))

    def __neg__(self) -> TypedExpr:
        return self * -1.0 if self.dtype.kind == "f" else 0 - self

    def shl(self, count: object) -> TypedExpr:
        return self._shift(f"{self.code_as(self.dtype.unsigned)} <<", count)

    def shr(self, count: object) -> TypedExpr:
        return self._shift(f"{self} >>", count)

    def _shift(self, start: str, count: object) -> TypedExpr:
        if not self.dtype.is_integer:
            raise RecipeError(f"{self.dtype} registers cannot be shifted")
        if isinstance(count, int) and not 0 <= count < self.dtype.bits:
            raise RecipeError(f"{self.dtype} shifts by 0 to {self.dtype.bits - 1}, not {count}")
        amount = as_value(count, TYPES["u32"], "a shift's count")
        return TypedExpr(f"static_cast<{self.dtype.ctype}>({start} {amount})", self.dtype)

    def to(self, dtype: object) -> TypedExpr:
        """Convert the number to another type."""
        wanted = register_type(dtype)
        if wanted.name.endswith("x2") or self.dtype.name.endswith("x2"):
            raise RecipeError(f"{self.dtype} cannot be converted to {wanted}", hint="use `ptx`")
        return TypedExpr(self.code_as("bool" if wanted == PRED else wanted.ctype), wanted)

    @property
    def negated(self) -> TypedExpr:
        return Negation(as_value(self, PRED, "what is negated"))

    def code_as(self, ctype: str) -> str:
        has_that_type = ctype == self.dtype.ctype and self.dtype != PRED
        return str(self) if has_that_type else f"static_cast<{ctype}>({self})"

    def __bool__(self) -> NoReturn:
        hint = "write `if ({{ p }})` in C++, pass `guard=p`, or negate with `p.negated`"
        raise RecipeError("a register has no value until the kernel runs", hint=hint)

    def __hash__(self) -> int:
        return id(self)

    def __str__(self) -> str:
        return self.code


class Negation(TypedExpr):
    def __init__(self, inner: TypedExpr) -> None:
        super().__init__(f"(!{inner})", PRED)
        self.inner = inner


class Register(TypedExpr):
    """A C++ variable, or one element of an array."""

    @property
    def name(self) -> str:
        return self.code

    def set(self, value: object, guard: object = None) -> str:
        statement = f"{self} = {as_value(value, self.dtype, 'the value')};"
        return (
            statement if guard is None else f"if ({as_value(guard, PRED, 'a guard')}) {statement}"
        )


@dataclass(frozen=True, eq=False)
class RegisterArray:
    """The registers `base[i]`, for each i in `indices`."""

    base: str
    dtype: RegisterType
    indices: range

    @property
    def count(self) -> int:
        return len(self.indices)

    @property
    def regs(self) -> list[Register]:
        return list(self)

    def hw_order(self, reverse: bool = False) -> RegisterArray:
        return RegisterArray(self.base, self.dtype, self.indices[::-1] if reverse else self.indices)

    def fill(self, value: object) -> str:
        return " ".join(register.set(value) for register in self)

    def __getitem__(self, index: object) -> Register | RegisterArray:
        if isinstance(index, str):
            raise KeyError(index)  # Jinja looks here for an attribute that it did not find
        if not isinstance(index, int | slice):
            hint = "a run-time index would move the array to local memory"
            raise RecipeError("an array's index must be a constant integer", hint=hint)
        if isinstance(index, slice):
            ends = [end for end in (index.start, index.stop) if end is not None]
            if any(abs(end) > self.count for end in ends) or not self.indices[index]:
                shown = f"{index.start or ''}:{'' if index.stop is None else index.stop}"
                raise RecipeError(f"[{shown}] is not a part of an array of {self.count}")
            return RegisterArray(self.base, self.dtype, self.indices[index])
        if not -self.count <= index < self.count:
            raise RecipeError(f"index {index} is outside an array of {self.count}")
        return Register(f"{self.base}[{self.indices[index]}]", self.dtype)

    def __iter__(self) -> Iterator[Register]:
        return (Register(f"{self.base}[{index}]", self.dtype) for index in self.indices)

    def __len__(self) -> int:
        return self.count

    def __str__(self) -> str:
        if self.indices.step != 1:
            raise RecipeError("C++ has no name for an array that is reversed or has a step")
        return f"({self.base} + {self.indices.start})" if self.indices.start else self.base


def as_value(thing: object, wanted: RegisterType, what: str) -> TypedExpr:
    """Accept a constant that fits `wanted`, or a value of that type or of its plain bits."""
    if isinstance(thing, int | float):
        return TypedExpr(wanted.literal(thing), wanted)
    if not isinstance(thing, TypedExpr):
        raise not_a_value(thing, what)
    given = thing.dtype
    if given != wanted and not (given.fits(wanted) and given.ctype == wanted.ctype):
        raise RecipeError(f"{what} is {given}, and must be {wanted}", hint="convert it with `.to`")
    return thing


def not_a_value(thing: object, what: str) -> RecipeError:
    if isinstance(thing, RegisterArray):
        return RecipeError(f"{what} is an array of {thing.count}, and must be one register")
    text = str(thing)  # For a name that Jinja does not know, this raises Jinja's own error.
    hint = f'for C++ text, write reg.value("{text}", u32) with its type'
    return RecipeError(f"{what} must be a register or a number, not `{text}`", hint=hint)
