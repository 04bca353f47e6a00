"""Instructions that compute a register from registers, with integer.hpp and floating.hpp."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kbuild.build.ptx.syntax import TYPE_BITS, Group, Number
from kbuild.device.emulator.address_map import literal_bits
from kbuild.device.emulator.operands import Op, Unsupported, bits_type, cpp_bool, value_type


class _Syntax(NamedTuple):
    # The type of each source: `T` is the instruction's type, and `R` that of its result.
    sources: str
    modifiers: str = ""


_FLOAT_TYPES = ("f16", "bf16", "f32", "f64")
_FLOAT_MODIFIERS = "rn rz rm rp ftz sat"
_INTEGER_OPS = {
    **dict.fromkeys(("add", "sub"), _Syntax("T T", "sat")),
    **dict.fromkeys(("div", "rem", "and", "or", "xor"), _Syntax("T T")),
    **dict.fromkeys(("min", "max"), _Syntax("T T", "relu")),
    **dict.fromkeys(("neg", "abs", "not", "cnot", "popc", "clz", "brev"), _Syntax("T")),
    **dict.fromkeys(("shl", "shr"), _Syntax("T u32")),
    **dict.fromkeys(("szext", "bmsk"), _Syntax("T u32", "clamp wrap")),
    "mul": _Syntax("T T", "lo hi wide"),
    "mad": _Syntax("T T R", "lo hi wide sat"),
    "mul24": _Syntax("T T", "lo hi"),
    "mad24": _Syntax("T T T", "lo hi sat"),
    "sad": _Syntax("T T T"),
    "bfind": _Syntax("T", "shiftamt"),
    "bfe": _Syntax("T u32 u32"),
    "bfi": _Syntax("T T u32 u32"),
    "lop3": _Syntax("T T T u32"),
    "shf": _Syntax("T T u32", "l r clamp wrap"),
    "prmt": _Syntax("T T u32", "f4e b4e rc8 ecl ecr rc16"),
}
_FLOAT_OPS = {
    **dict.fromkeys(("add", "sub", "mul"), _Syntax("T T", _FLOAT_MODIFIERS)),
    **dict.fromkeys(("fma", "mad"), _Syntax("T T T", f"{_FLOAT_MODIFIERS} relu")),
    **dict.fromkeys(("min", "max"), _Syntax("T T", "ftz NaN xorsign abs")),
    **dict.fromkeys(("neg", "abs"), _Syntax("T", "ftz")),
    **dict.fromkeys(("sqrt", "rcp"), _Syntax("T", f"{_FLOAT_MODIFIERS} approx")),
    **dict.fromkeys(("rsqrt", "ex2", "lg2", "sin", "cos", "tanh"), _Syntax("T", "ftz approx")),
    "div": _Syntax("T T", f"{_FLOAT_MODIFIERS} approx full"),
    "copysign": _Syntax("T T"),
}
# The commonest integer instructions, by name and flags. The compiler takes several times as long
# over a call of integer.hpp's function, and an unoptimised kernel would have to make that call.
_PLAIN_FORMULAS = {
    ("add", "0"): "{0} + {1}",
    ("sub", "0"): "{0} - {1}",
    ("and", "0"): "{0} & {1}",
    ("or", "0"): "{0} | {1}",
    ("xor", "0"): "{0} ^ {1}",
    ("mul", "m_lo"): "{0} * {1}",
    ("mad", "m_lo"): "{0} * {1} + {2}",
}
_PLAIN_SHIFTS = {"shl": "u64({0}) << {1}", "shr": "{0} >> {1}"}
_CARRY_IN_OPS = ("addc", "subc", "madc")

# A comparison operator is the set of outcomes for which it is true, as in integer.hpp.
_LESS, _EQUAL, _GREATER, _UNORDERED = 1, 2, 4, 8
_ORDERED = {
    "lt": _LESS,
    "eq": _EQUAL,
    "gt": _GREATER,
    "le": _LESS | _EQUAL,
    "ge": _GREATER | _EQUAL,
    "ne": _LESS | _GREATER,
}
_INTEGER_COMPARISONS = {
    _LESS: "<",
    _EQUAL: "==",
    _GREATER: ">",
    _LESS | _EQUAL: "<=",
    _GREATER | _EQUAL: ">=",
    _LESS | _GREATER: "!=",
}
_COMPARISONS = {
    **_ORDERED,
    **{f"{name}u": outcomes | _UNORDERED for name, outcomes in _ORDERED.items()},
    "lo": _ORDERED["lt"],
    "ls": _ORDERED["le"],
    "hi": _ORDERED["gt"],
    "hs": _ORDERED["ge"],
    "num": _LESS | _EQUAL | _GREATER,
    "nan": _UNORDERED,
}
_FLOAT_CLASSES = {
    "finite": "is_normal | is_subnormal",
    "infinite": "is_infinite",
    "number": "is_normal | is_subnormal | is_infinite",
    "notanumber": "is_nan",
    "normal": "is_normal",
    "subnormal": "is_subnormal",
}
_BOOLEAN_OPERATORS = {"and": "&", "or": "|", "xor": "^"}
_BITS_OF_ONE = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}


def operation(name: str, ptx_type: str, flags: str, sources: Sequence[str]) -> str:
    """Return an expression that computes `name`. For a packed type, it does so on each half."""
    if ptx_type.endswith("x2"):
        half_type = ptx_type.removesuffix("x2")
        low = operation(name, half_type, flags, [f"({source} >> 0)" for source in sources])
        high = operation(name, half_type, flags, [f"({source} >> 16)" for source in sources])
        return f"pack_halves({low}, {high})"
    if ptx_type in _FLOAT_TYPES:
        return f"fp_{name}<{ptx_type}, {flags}>({', '.join(sources)})"
    return f"op_{name}<{value_type(ptx_type)}, {flags}>({', '.join(sources)})"


def _arithmetic(op: Op) -> str:
    if "cc" in op.modifiers or op.name in _CARRY_IN_OPS:
        return _with_carry(op)
    table = _FLOAT_OPS if op.type.removesuffix("x2") in _FLOAT_TYPES else _INTEGER_OPS
    if op.name not in table or op.type in ("tf32", "e4m3x2", "e5m2x2", "b128"):
        raise Unsupported
    syntax = table[op.name]
    result_type = f"{op.type[0]}{2 * TYPE_BITS[op.type]}" if "wide" in op.modifiers else op.type
    types = {"T": op.type, "R": result_type, "u32": "u32"}
    source_types = [types[name] for name in syntax.sources.split()]
    result, *sources = op.expect_operands(len(source_types) + 1)
    values = [op.read(*typed) for typed in zip(sources, source_types, strict=True)]
    flags = op.take_flags(syntax.modifiers.split())
    if formula := _plain_formula(op, flags):
        return op.write(result, f"{value_type(op.type)}({formula.format(*values)})")
    return op.write(result, operation(op.name, op.type, flags, values))


def _is_scalar_integer(ptx_type: str) -> bool:
    return ptx_type not in _FLOAT_TYPES and not ptx_type.endswith("x2")


def _plain_formula(op: Op, flags: str) -> str:
    """Return a formula of C++'s own operators that computes an instruction, or ""."""
    if not _is_scalar_integer(op.type):
        return ""
    if op.name not in _PLAIN_SHIFTS:
        return _PLAIN_FORMULAS.get((op.name, flags), "")
    # PTX clamps a count that is too large, and C++ leaves that undefined.
    count = op.operands[2]
    if isinstance(count, Number) and literal_bits(count, "u32") < TYPE_BITS[op.type]:
        return _PLAIN_SHIFTS[op.name]
    return ""


def _with_carry(op: Op) -> str:
    name = op.name.removesuffix("c")
    if name not in ("add", "sub", "mad") or op.type[0] not in "su":
        raise Unsupported
    result, *sources = op.expect_operands(4 if name == "mad" else 3)
    # A subtraction adds the complement, so with no borrow it takes a carry of 1.
    carry_in = "carry" if op.name in _CARRY_IN_OPS else cpp_bool(name == "sub")
    values = ["carry", carry_in, *(op.read(source, op.type) for source in sources)]
    flags = op.take_flags(("cc", "lo", "hi"))
    return op.write(result, operation(f"{name}c", op.type, flags, values))


def _dot_product(op: Op) -> str:
    result, *sources = op.expect_operands(4)
    types = ", ".join(map(value_type, op.types))
    values = ", ".join(op.read(source, "u32") for source in sources)
    return op.write(result, f"op_{op.name}<{types}, {op.take_flags(('lo', 'hi'))}>({values})")


def _compare(op: Op) -> str:
    """Translate `setp`, whose results are predicates, and `set`, whose results are numbers."""
    source_type = op.types[-1]
    scalar_type = source_type.removesuffix("x2")
    is_packed = source_type != scalar_type
    boolean_op = op.take(*_BOOLEAN_OPERATORS)
    result, left, right, *predicate = op.expect_operands(4 if boolean_op else 3)
    outcomes = _COMPARISONS[op.need(*_COMPARISONS)]
    flags = f"{op.take_flags(('ftz',))}, {outcomes}"
    values = [op.read(left, source_type), op.read(right, source_type)]

    # There are two results: one for each half of a packed type, or else the test and its opposite.
    first = operation("compare", scalar_type, flags, values)
    if _is_scalar_integer(source_type) and outcomes in _INTEGER_COMPARISONS:
        first = f"{values[0]} {_INTEGER_COMPARISONS[outcomes]} {values[1]}"
    if op.name == "setp" and not boolean_op and not isinstance(result, Group):
        return op.write(result, first)
    second = "!a"
    if is_packed:
        second = operation("compare", scalar_type, flags, [f"({value} >> 16)" for value in values])
    combine = ""
    if boolean_op:
        combine = f" {_BOOLEAN_OPERATORS[boolean_op]} {op.read(predicate[0], 'pred')}"
    code = f"const bool a = {first}, b = {second}, p = a{combine}, q = b{combine};"
    if op.name == "setp":
        return code + op.write_pair(result, "p", "q")
    true = f"{_BITS_OF_ONE.get(op.types[0].removesuffix('x2'), 0xFFFFFFFF):#x}u"
    value = f"pack_halves(p * {true}, q * {true})" if is_packed else f"p * {true}"
    return code + op.write(result, value)


def _select(op: Op) -> str:
    result, a, b, selector = op.expect_operands(4)
    if op.name == "slct":
        selector_type = op.types[-1]
        flags = f"{op.take_flags(('ftz',))}, {_COMPARISONS['ge']}"
        test = operation("compare", selector_type, flags, [op.read(selector, selector_type), "0"])
    else:
        test = op.read(selector, "pred")
    return op.write(result, f"{test} ? {op.read(a, op.types[0])} : {op.read(b, op.types[0])}")


def _test_class(op: Op) -> str:
    result, source = op.expect_operands(2)
    classes = _FLOAT_CLASSES[op.need(*_FLOAT_CLASSES)]
    return op.write(result, f"fp_test<{op.type}, {classes}>({op.read(source, op.type)})")


def _move(op: Op) -> str:
    """Translate `mov`, which also unpacks a register into a vector, or packs a vector."""
    result, source = op.expect_operands(2)
    if isinstance(result, Group) and len(result.items) > 1:
        width = TYPE_BITS[op.type] // len(result.items)
        code = f"const auto whole = {op.read(source, op.type)};"
        for i, item in enumerate(result.items):
            code += op.write(item, f"{bits_type(f'b{width}')}(whole >> {width * i})")
        return code
    if isinstance(source, Group) and len(source.items) > 1:
        width = TYPE_BITS[op.type] // len(source.items)
        parts = [
            f"({bits_type(op.type)}){op.read(item, f'b{width}')} << {width * i}"
            for i, item in enumerate(source.items)
        ]
        return op.write(result, " | ".join(parts))
    return op.write(result, op.read(source, op.type))


def _conversion_side(ptx_type: str) -> tuple[str, str]:
    """Return "int" or "float", and the C++ type that stands for one element of `ptx_type`."""
    if ptx_type[0] in "su":
        return "int", value_type(ptx_type)
    return "float", ptx_type.removesuffix("x2")


def _convert(op: Op) -> str:
    if len(op.types) != 2:
        raise Unsupported
    result_type, source_type = op.types
    flags = op.take_flags(f"{_FLOAT_MODIFIERS} rna rni rzi rmi rpi relu satfinite".split())
    to_family, to_type = _conversion_side(result_type)
    from_family, from_type = _conversion_side(source_type)
    convert = f"cvt_{to_family}_{from_family}<{to_type}, {from_type}, {flags}>"
    if not result_type.endswith("x2"):
        result, source = op.expect_operands(2)
        return op.write(result, f"{convert}({op.read(source, source_type)})")
    if source_type.endswith("x2"):
        result, source = op.expect_operands(2)
        low = op.read(source, source_type)
        high = f"{low} >> {TYPE_BITS[source_type] // 2}"
    else:
        result, *sources = op.expect_operands(3)
        high, low = (op.read(source, source_type) for source in sources)
    shift = TYPE_BITS[result_type] // 2
    return op.write(result, f"u32({convert}({high})) << {shift} | {convert}({low})")


HANDLERS: dict[str, Callable[[Op], str]] = {
    **dict.fromkeys((*_INTEGER_OPS, *_FLOAT_OPS, *_CARRY_IN_OPS), _arithmetic),
    **dict.fromkeys(("dp4a", "dp2a"), _dot_product),
    **dict.fromkeys(("setp", "set"), _compare),
    **dict.fromkeys(("selp", "slct"), _select),
    "testp": _test_class,
    "mov": _move,
    "cvt": _convert,
}
