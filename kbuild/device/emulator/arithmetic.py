"""Instructions that compute a register from registers. integer.hpp and floating.hpp do the work."""

from __future__ import annotations

from collections.abc import Callable

from kbuild.build.ptx.syntax import TYPE_BITS, Group
from kbuild.device.emulator.operands import Op, Unsupported, boolean, storage, value_type

FLOATS = ("f16", "bf16", "f32", "f64")
_ROUNDING = "rn rz rm rp ftz sat"

# For each: its sources (t has the instruction's type, u is a u32), and its modifiers.
_INTEGER = {
    **dict.fromkeys(("add", "sub"), ("tt", "sat")),
    **dict.fromkeys(("div", "rem", "and", "or", "xor"), ("tt", "")),
    **dict.fromkeys(("min", "max"), ("tt", "relu")),
    **dict.fromkeys(("neg", "abs", "not", "cnot", "popc", "clz", "brev"), ("t", "")),
    **dict.fromkeys(("shl", "shr"), ("tu", "")),
    **dict.fromkeys(("szext", "bmsk"), ("tu", "clamp wrap")),
    "mul": ("tt", "lo hi wide"),
    "mad": ("ttw", "lo hi wide sat"),
    "mul24": ("tt", "lo hi"),
    "mad24": ("ttt", "lo hi sat"),
    "sad": ("ttt", ""),
    "bfind": ("t", "shiftamt"),
    "bfe": ("tuu", ""),
    "bfi": ("ttuu", ""),
    "lop3": ("tttu", ""),
    "shf": ("ttu", "l r clamp wrap"),
    "prmt": ("ttu", "f4e b4e rc8 ecl ecr rc16"),
}
_FLOAT = {
    **dict.fromkeys(("add", "sub", "mul"), ("tt", _ROUNDING)),
    **dict.fromkeys(("fma", "mad"), ("ttt", f"{_ROUNDING} relu")),
    **dict.fromkeys(("min", "max"), ("tt", "ftz NaN xorsign abs")),
    **dict.fromkeys(("neg", "abs"), ("t", "ftz")),
    **dict.fromkeys(("sqrt", "rcp"), ("t", f"{_ROUNDING} approx")),
    **dict.fromkeys(("rsqrt", "ex2", "lg2", "sin", "cos", "tanh"), ("t", "ftz approx")),
    "div": ("tt", f"{_ROUNDING} approx full"),
    "copysign": ("tt", ""),
}
_LESS, _EQUAL, _GREATER, _UNORDERED = 1, 2, 4, 8
_ORDERED = {
    "lt": _LESS,
    "eq": _EQUAL,
    "gt": _GREATER,
    "le": _LESS | _EQUAL,
    "ge": _GREATER | _EQUAL,
    "ne": _LESS | _GREATER,
}
_COMPARISONS = {
    **_ORDERED,
    **{f"{name}u": outcomes | _UNORDERED for name, outcomes in _ORDERED.items()},
    **{
        unsigned: _ORDERED[name]
        for unsigned, name in (("lo", "lt"), ("ls", "le"), ("hi", "gt"), ("hs", "ge"))
    },
    "num": _LESS | _EQUAL | _GREATER,
    "nan": _UNORDERED,
}
_CLASSES = {
    "finite": "is_normal | is_subnormal",
    "infinite": "is_infinite",
    "number": "is_normal | is_subnormal | is_infinite",
    "notanumber": "is_nan",
    "normal": "is_normal",
    "subnormal": "is_subnormal",
}
_LOGIC = {"and": "&", "or": "|", "xor": "^"}
_ONE = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}


def apply(name: str, kind: str, flags: str, sources: list[str]) -> str:
    """A call of the runtime's `name` for `kind`; for a packed type, on each half."""
    if kind.endswith("x2"):
        halves = (
            apply(name, kind[:-2], flags, [f"({s} >> {shift})" for s in sources])
            for shift in (0, 16)
        )
        return f"pair({', '.join(halves)})"
    if kind in FLOATS:
        return f"fp_{name}<{kind}, {flags}>({', '.join(sources)})"
    return f"op_{name}<{value_type(kind)}, {flags}>({', '.join(sources)})"


def _plain(op: Op) -> str:
    if "cc" in op.modifiers or (op.name.endswith("c") and op.name[:-1] in ("add", "sub", "mad")):
        return _with_carry(op)
    table = _FLOAT if op.type.removesuffix("x2") in FLOATS else _INTEGER
    if op.name not in table or op.type in ("tf32", "e4m3x2", "e5m2x2", "b128"):
        raise Unsupported
    letters, modifiers = table[op.name]
    wide = f"{op.type[0]}{2 * TYPE_BITS[op.type]}" if "wide" in op.modifiers else op.type
    result, *sources = op.exactly(len(letters) + 1)
    kinds = [{"t": op.type, "u": "u32", "w": wide}[letter] for letter in letters]
    texts = [op.read(source, kind) for source, kind in zip(sources, kinds, strict=True)]
    return op.write(result, apply(op.name, op.type, op.flags(modifiers.split()), texts))


def _with_carry(op: Op) -> str:
    name = op.name.removesuffix("c")
    if name not in ("add", "sub", "mad") or op.type[0] not in "su":
        raise Unsupported
    result, *sources = op.exactly(4 if name == "mad" else 3)
    texts = [
        "carry",
        "carry" if name != op.name else boolean(name == "sub"),
        *(op.read(s, op.type) for s in sources),
    ]
    return op.write(result, apply(f"{name}c", op.type, op.flags(("cc", "lo", "hi")), texts))


def _dot(op: Op) -> str:
    result, *sources = op.exactly(4)
    kinds = ", ".join(map(value_type, op.types))
    texts = ", ".join(op.read(source, "u32") for source in sources)
    return op.write(result, f"op_{op.name}<{kinds}, {op.flags(('lo', 'hi'))}>({texts})")


def _compare(op: Op) -> str:
    """`setp`, which gives predicates, and `set`, which gives numbers."""
    kind, logic = op.types[-1], op.take(*_LOGIC)
    result, a, b, *other = op.exactly(4 if logic else 3)
    flags = f"{op.flags(('ftz',))}, {_COMPARISONS[op.need(*_COMPARISONS)]}"
    first, second = (
        apply(
            "compare",
            kind.removesuffix("x2"),
            flags,
            [f"({op.read(x, kind)}{shift})" for x in (a, b)],
        )
        for shift in ("", " >> 16")
    )
    join = f" {_LOGIC[logic]} {op.read(other[0], 'pred')}" if logic else ""
    start = (
        f"const bool a = {first}, b = {second if kind.endswith('x2') else '!a'}, p = a{join},"
        f" q = b{join};"
    )
    if op.name == "setp":
        return start + op.write_pair(result, "p", "q")
    true = f"{_ONE.get(op.types[0].removesuffix('x2'), 0xFFFFFFFF):#x}u"
    return start + op.write(
        result, f"pair(p * {true}, q * {true})" if kind.endswith("x2") else f"p * {true}"
    )


def _select(op: Op) -> str:
    result, a, b, c = op.exactly(4)
    test = op.read(c, op.types[-1] if op.name == "slct" else "pred")
    if op.name == "slct":
        test = apply(
            "compare", op.types[-1], f"{op.flags(('ftz',))}, {_COMPARISONS['ge']}", [test, "0"]
        )
    return op.write(result, f"{test} ? {op.read(a, op.types[0])} : {op.read(b, op.types[0])}")


def _test(op: Op) -> str:
    result, a = op.exactly(2)
    return op.write(
        result, f"fp_test<{op.type}, {_CLASSES[op.need(*_CLASSES)]}>({op.read(a, op.type)})"
    )


def _move(op: Op) -> str:
    result, source = op.exactly(2)
    packed = next(
        (side for side in (result, source) if isinstance(side, Group) and len(side.items) > 1), None
    )
    if packed is None:
        return op.write(result, op.read(source, op.type))
    bits = TYPE_BITS[op.type] // len(packed.items)
    if packed is source:
        parts = (
            f"({storage(op.type)}){op.read(item, f'b{bits}')} << {bits * i}"
            for i, item in enumerate(packed.items)
        )
        return op.write(result, " | ".join(parts))
    parts = (
        op.write(item, f"{storage(f'b{bits}')}(whole >> {bits * i})")
        for i, item in enumerate(packed.items)
    )
    return f"const auto whole = {op.read(source, op.type)};" + "".join(parts)


def _convert(op: Op) -> str:
    if len(op.types) != 2:
        raise Unsupported
    to, origin = op.types
    flags = op.flags(f"{_ROUNDING} rna rni rzi rmi rpi relu satfinite".split())
    sides = [
        ("float", t.removesuffix("x2")) if t[0] not in "su" else ("int", value_type(t))
        for t in op.types
    ]
    call = f"cvt_{sides[0][0]}_{sides[1][0]}<{sides[0][1]}, {sides[1][1]}, {flags}>"
    if not to.endswith("x2"):
        result, source = op.exactly(2)
        return op.write(result, f"{call}({op.read(source, origin)})")
    if origin.endswith("x2"):
        result, source = op.exactly(2)
        low = op.read(source, origin)
        high = f"{low} >> {TYPE_BITS[origin] // 2}"
    else:
        result, *sources = op.exactly(3)
        high, low = (op.read(source, origin) for source in sources)
    return op.write(result, f"u32({call}({high})) << {TYPE_BITS[to] // 2} | {call}({low})")


HANDLERS: dict[str, Callable[[Op], str]] = {
    **dict.fromkeys((*_INTEGER, *_FLOAT, "addc", "subc", "madc"), _plain),
    **dict.fromkeys(("dp4a", "dp2a"), _dot),
    **dict.fromkeys(("setp", "set"), _compare),
    **dict.fromkeys(("selp", "slct"), _select),
    "testp": _test,
    "mov": _move,
    "cvt": _convert,
}
