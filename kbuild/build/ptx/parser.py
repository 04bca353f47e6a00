"""PTX text to a Module."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace

from kbuild.base.errors import CannotRun
from kbuild.build.ptx.syntax import (
    TYPE_BITS,
    Address,
    Function,
    Group,
    Instruction,
    Label,
    Module,
    Name,
    Number,
    Operand,
    Variable,
)
from kbuild.plan.artifact import Place

_TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?\*/
      | (\.(?:loc|file|version|target|address_size)[ \t][^\n]*
      | "(?:\\.|[^"\\\n])*"
      | \d+\.\d*(?:[eE][-+]?\d+)?
      | \.\w+(?:::\w+)*
      | [\w$%][\w$]*(?:(?:\.|::)\w+)*
      | \S)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_IDENTIFIER = re.compile(r"[A-Za-z_$%][\w$.:]*", re.ASCII)
_SPACES = (".reg", ".param", ".local", ".shared", ".global", ".const")
_LINKAGE = (".visible", ".extern", ".weak", ".common")
_MAX_NESTING = 64


class PtxError(CannotRun):
    pass


class _Unknown(Exception):
    """An operand of a form that the CPU device does not know."""


@dataclass
class _Scope:
    number: int
    names: dict[str, str] = field(default_factory=dict)  # the type of a register, else ""
    ranges: dict[str, tuple[int, str]] = field(default_factory=dict)  # %r<5>: its count and type

    def find(self, name: str) -> str | None:
        if name in self.names:
            return self.names[name]
        stem = name.rstrip("0123456789")
        for cut in range(len(stem), len(name)):
            count, kind = self.ranges.get(name[:cut], (0, ""))
            if len(name) - cut < 10 and int(name[cut:]) < count:
                return kind
        return None

    def unique(self, name: str) -> str:
        return f"{name}@{self.number}" if self.number else name


class Locator:
    """Follows the `.loc` directives of some PTX."""

    def __init__(self, text: str) -> None:
        self._files = dict(re.findall(r'^\s*\.file\s+(\d+)\s+"([^"\n]*)"', text, re.MULTILINE))
        self._places: dict[tuple[str, ...], Place] = {}
        self.place: Place = ()

    def follow(self, directive: str) -> None:
        own, *caller = re.findall(
            r"(?:\.loc|inlined_at)\s+(\d{1,9})\s+(\d{1,9})\s+(\d+)", directive
        ) or [("", "0", "")]
        outer = [
            self._places.get(key) or ((self._files.get(key[0], ""), int(key[1])),) for key in caller
        ]
        place = ((self._files.get(own[0], ""), int(own[1])), *(outer[0] if outer else ()))
        self._places[own] = place[:_MAX_NESTING]
        if int(own[1]) or outer:  # line 0 is code that the compiler made up
            self.place = self._places[own]


def parse_ptx(text: str) -> Module:
    return _Parser(text).module()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._matches = [match for match in _TOKEN.finditer(text) if match[1]]
        self._tokens = [match[1] for match in self._matches]
        self._at = 0
        self._locator = Locator(text)
        self._scope_count = 0

    def _error(self, message: str) -> PtxError:
        offset = self._matches[self._at - 1].start() if self._at else 0
        line = self._text.count("\n", 0, offset) + 1
        return PtxError(
            f"the CPU device cannot read line {line} of the PTX: {message}",
            hint="use --device cuda",
        )

    def _peek(self, ahead: int = 0) -> str:
        return self._tokens[self._at + ahead] if self._at + ahead < len(self._tokens) else ""

    def _next(self) -> str:
        if not (token := self._peek()):
            raise self._error("it ends too early")
        self._at += 1
        return token

    def _accept(self, token: str) -> bool:
        found = self._peek() == token
        self._at += found
        return found

    def _expect(self, token: str) -> None:
        if (found := self._next()) != token:
            raise self._error(f"expected `{token}`, found `{found}`")

    def _identifier(self) -> str:
        if not _IDENTIFIER.fullmatch(token := self._next()):
            raise self._error(f"expected a name, found `{token}`")
        return token

    def _integer(self) -> int:
        number = _number(self._next())
        if number is None or number.float_bits or not isinstance(number.value, int):
            raise self._error("expected an integer")
        return number.value

    def _skip_past(self, token: str) -> None:
        while self._next() != token:
            pass

    def module(self) -> Module:
        module = Module()
        while token := self._peek():
            if token in _SPACES:
                module.variables.update((v.name, v) for v in self._declaration(_Scope(0)))
                continue
            self._next()
            if token in (".entry", ".func"):
                function = self._function(token == ".entry")
                if function.body is not None or function.name not in module.functions:
                    module.functions[function.name] = function
            elif token == ".section":
                self._skip_past("}")
            elif token in (".pragma", ".alias"):
                self._skip_past(";")
            elif token not in _LINKAGE and not re.match(r"\.\w+\s", token):
                raise self._error(f"unexpected `{token}`")
        return module

    def _attributes(self) -> Variable:
        """The part of a declaration before the name."""
        space, kind, lanes, alignment = self._next().partition("::")[0][1:], "", 1, 0
        while self._peek().startswith("."):
            word = self._next()[1:]
            if word == "align":
                stated = self._integer()
                alignment = alignment if kind else stated  # after the type, it is the pointee's
            elif word in ("v2", "v4"):
                lanes = int(word[1])
            elif word == "attribute":
                self._skip_past(")")
            elif word in TYPE_BITS:
                kind = word
        if not kind:
            raise self._error("a declaration has no type that the CPU device knows")
        size = max(1, TYPE_BITS[kind] // 8) * lanes
        return Variable(
            "", space, kind if lanes == 1 or space != "reg" else "vector", size, alignment or size
        )

    def _declarator(self, like: Variable, scope: _Scope) -> Variable:
        name, sizes = self._identifier(), []
        if like.space == "reg" and self._accept("<"):
            scope.ranges[name] = self._integer(), like.type
            self._expect(">")
            return like
        while self._accept("["):
            sizes.append(0 if self._peek() == "]" else self._integer())
            self._expect("]")
        initial = self._initialiser() if self._accept("=") else ()
        scope.names[name] = like.type if like.space == "reg" else ""
        count = math.prod(sizes) or len(initial)
        return replace(like, name=scope.unique(name), size=like.size * count, initial=initial)

    def _declaration(self, scope: _Scope) -> list[Variable]:
        like = self._attributes()
        found = [self._declarator(like, scope)]
        while self._accept(","):
            found.append(self._declarator(like, scope))
        self._expect(";")
        return [] if like.space == "reg" else found

    def _initialiser(self) -> tuple[Name | Number, ...]:
        items, depth = [], 0
        while True:
            while self._accept("{"):
                depth += 1
            try:
                items.append(self._simple_operand())
            except _Unknown:
                raise self._error("an initial value has a form that is not known") from None
            while depth and self._accept("}"):
                depth -= 1
            if not depth:
                return tuple(items)
            self._expect(",")

    def _parameters(self, scope: _Scope) -> list[Variable]:
        found: list[Variable] = []
        if self._accept("("):
            while not self._accept(")"):
                if found:
                    self._expect(",")
                if self._peek() not in _SPACES:
                    raise self._error("expected a parameter")
                found.append(self._declarator(self._attributes(), scope))
        return found

    def _function(self, is_kernel: bool) -> Function:
        scope = _Scope(0)
        results = self._parameters(scope)
        function = Function(self._identifier(), is_kernel, results, self._parameters(scope))
        while (token := self._next()) not in ("{", ";"):
            if token == ".pragma":
                self._skip_past(";")
        if token == "{":
            statements: list[tuple[Instruction | Label, list[_Scope]]] = []
            self._locator.place = ()
            self._block(function, [scope], statements)
            # A label may be used before it is defined, so names are resolved last.
            function.body = [
                _resolve(statement, scopes, function) for statement, scopes in statements
            ]
        return function

    def _block(
        self,
        function: Function,
        scopes: list[_Scope],
        out: list[tuple[Instruction | Label, list[_Scope]]],
    ) -> None:
        if len(scopes) > _MAX_NESTING:
            raise self._error("braces are nested too deeply")
        while not self._accept("}"):
            token = self._peek()
            if token in _SPACES:
                function.variables.update((v.name, v) for v in self._declaration(scopes[-1]))
            elif self._accept("{"):
                self._scope_count += 1
                self._block(function, [*scopes, _Scope(self._scope_count)], out)
            elif re.match(r"\.loc\s", token):
                self._locator.follow(self._next())
            elif token in (";", *_LINKAGE):
                self._next()
            elif token == ".pragma":
                self._skip_past(";")
            elif self._peek(1) == ":":
                name = self._identifier()
                self._next()
                scopes[-1].names[name] = ""
                if self._accept(".branchtargets"):
                    out.append((self._operands_of(".branchtargets", None, [Name(name)]), scopes))
                elif self._peek() in (".callprototype", ".calltargets"):
                    self._skip_past(";")
                else:
                    out.append((Label(scopes[-1].unique(name)), scopes))
            else:
                guard = None
                if self._accept("@"):
                    negated = self._accept("!")
                    guard = Name(self._identifier(), negated)
                opcode = self._identifier()
                while self._peek().startswith("."):
                    opcode += self._next()
                out.append((self._operands_of(opcode, guard, []), scopes))

    def _operands_of(self, opcode: str, guard: Name | None, operands: list[Operand]) -> Instruction:
        start = self._at
        try:
            while not self._accept(";"):
                if self._at > start and not self._accept(","):
                    raise _Unknown
                operands.append(self._operand())
        except _Unknown:
            self._at = start
            self._skip_past(";")
            return Instruction(opcode, None, guard, self._locator.place)
        return Instruction(opcode, tuple(operands), guard, self._locator.place)

    def _operand(self) -> Operand:
        if self._accept("["):
            inside = self._simple_operand()
            box = self._operand() if self._accept(",") and self._peek() == "{" else None
            if not self._accept("]") or (
                isinstance(inside, Number) and not isinstance(inside.value, int)
            ):
                raise _Unknown
            if isinstance(inside, Name):
                return Address(Name(inside.text), inside.offset, getattr(box, "items", ()))
            return Address(None, int(inside.value))
        if (opener := self._peek()) in ("{", "("):
            self._next()
            items: list[Operand] = []
            while not self._accept("}" if opener == "{" else ")"):
                if items and not self._accept(","):
                    raise _Unknown
                items.append(self._simple_operand())
            return Group(opener, tuple(items))
        first = self._simple_operand()
        return Group("|", (first, self._simple_operand())) if self._accept("|") else first

    def _simple_operand(self) -> Name | Number:
        negated, minus = self._accept("!"), self._accept("-")
        token = self._next()
        if token == "generic" and self._accept("("):
            token = self._next()
            self._accept(")")
        number = _number(token)
        if (
            (negated and number)
            or (minus and not number)
            or not (number or _IDENTIFIER.fullmatch(token))
        ):
            raise _Unknown
        offset = 0
        while self._peek() in ("+", "-"):
            sign = -1 if (self._next() == "-") != self._accept("-") else 1
            term = _number(self._next())
            if term is None or not isinstance(term.value, int):
                raise _Unknown
            offset += sign * term.value
        if number is None:
            return Name(token, negated, offset)
        if number.float_bits:
            return Number(int(number.value) ^ minus << number.float_bits - 1, number.float_bits)
        value = -number.value if minus else number.value
        return Number(value + offset if offset else value)


def _number(token: str) -> Number | None:
    if not "0" <= token[0] <= "9":
        return Number(32) if token == "WARP_SZ" else None
    if re.fullmatch("0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", token):
        return Number(int(token[2:], 16), 4 * (len(token) - 2))
    try:
        if re.fullmatch(r"0[0-7]+U?", token):
            return Number(int(token.rstrip("U"), 8))
        return Number(float(token) if "." in token else int(token.rstrip("Uu"), 0))
    except ValueError:
        return None


def _resolve(
    statement: Instruction | Label, scopes: list[_Scope], function: Function
) -> Instruction | Label:
    def name(written: Name) -> Name:
        for scope in reversed(scopes):
            if (kind := scope.find(written.text)) is not None:
                if kind:
                    function.registers[scope.unique(written.text)] = kind
                return (
                    replace(written, text=scope.unique(written.text)) if scope.number else written
                )
        return written

    def operand(written: Operand) -> Operand:
        if isinstance(written, Group):
            return Group(written.kind, tuple(map(operand, written.items)))
        if isinstance(written, Address) and written.base:
            return Address(
                name(written.base), written.offset, tuple(map(operand, written.coordinates))
            )
        return name(written) if isinstance(written, Name) else written

    if isinstance(statement, Label):
        return statement
    operands = statement.operands and tuple(map(operand, statement.operands))
    return Instruction(
        statement.opcode, operands, statement.guard and name(statement.guard), statement.place
    )
