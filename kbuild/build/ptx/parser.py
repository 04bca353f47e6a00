"""Parse PTX text into a PtxModule."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace
from functools import lru_cache

from kbuild.base.errors import CannotRun
from kbuild.build.ptx.line_info import LineTracker
from kbuild.build.ptx.syntax import (
    TYPE_BITS,
    Address,
    Function,
    Group,
    Instruction,
    Label,
    Name,
    Number,
    Operand,
    PtxModule,
    Variable,
)

# Comments match outside the group. A directive that ends with its line is a single token.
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


class _UnknownOperand(Exception):
    """An operand has a form that the parser does not know."""


@dataclass
class _Scope:
    """The names that are declared between a pair of braces."""

    number: int  # 0 for a function's outermost scope
    names: dict[str, str] = field(default_factory=dict)  # a register's type, or "" for other names
    # A declaration such as `.reg .b32 %r<5>` is kept as {"%r": (5, "b32")}.
    register_ranges: dict[str, tuple[int, str]] = field(default_factory=dict)

    def find(self, name: str) -> str | None:
        """Return a register's type, "" for any other name, or None if it is not declared here."""
        if name in self.names:
            return self.names[name]
        # A range's prefix may itself end in digits, so try each way to split the trailing ones.
        for split in range(len(name.rstrip("0123456789")), len(name)):
            prefix, index = name[:split], name[split:]
            count, register_type = self.register_ranges.get(prefix, (0, ""))
            if len(index) < 10 and int(index) < count:
                return register_type
        return None

    def unique(self, name: str) -> str:
        return f"{name}@{self.number}" if self.number else name


# A statement whose names are not yet resolved, and the scopes around it, from the outermost.
_Unresolved = tuple[Instruction | Label, list[_Scope]]


@lru_cache(maxsize=2)  # The CPU device and the tolerance both read each module.
def parse_ptx(text: str) -> PtxModule:
    return _Parser(text).module()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        # Two empty tokens mark the end, so that looking ahead needs no test.
        self._tokens: list[str] = [*filter(None, _TOKEN.findall(text)), "", ""]
        self._plain_operands: dict[str, Operand] = {}  # by their single token
        self._at = 0
        self._lines = LineTracker(text)
        self._scope_count = 0

    def _error(self, message: str) -> PtxError:
        starts = [match.start() for match in _TOKEN.finditer(self._text) if match[1]]
        offset = starts[self._at - 1] if self._at else 0
        line = self._text.count("\n", 0, offset) + 1
        return PtxError(
            f"the CPU device cannot read line {line} of the PTX: {message}",
            hint="use --device cuda",
        )

    def _peek(self, ahead: int = 0) -> str:
        return self._tokens[self._at + ahead]

    def _next(self) -> str:
        if not (token := self._tokens[self._at]):
            raise self._error("it ends too early")
        self._at += 1
        return token

    def _accept(self, token: str) -> bool:
        if self._tokens[self._at] != token:
            return False
        self._at += 1
        return True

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

    def module(self) -> PtxModule:
        module = PtxModule()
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
        """Parse the part of a declaration before the name, into a variable that has no name."""
        space = self._next().partition("::")[0].removeprefix(".")
        ptx_type = ""
        vector_length = 1
        alignment = 0
        while self._peek().startswith("."):
            word = self._next()[1:]
            if word == "align":
                stated = self._integer()
                if not ptx_type:  # After the type, it is the alignment of what a pointer points to.
                    alignment = stated
            elif word in ("v2", "v4"):
                vector_length = int(word[1])
            elif word == "attribute":
                self._skip_past(")")
            elif word in TYPE_BITS:
                ptx_type = word
        if not ptx_type:
            raise self._error("a declaration has no type that the CPU device knows")
        size = max(1, TYPE_BITS[ptx_type] // 8) * vector_length
        if space == "reg" and vector_length > 1:
            ptx_type = "vector"  # An instruction that uses such a register is unsupported.
        return Variable("", space, ptx_type, size, alignment or size)

    def _declarator(self, like: Variable, scope: _Scope) -> Variable:
        name = self._identifier()
        if like.space == "reg" and self._accept("<"):
            scope.register_ranges[name] = self._integer(), like.type
            self._expect(">")
            return like
        sizes = []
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
        """Parse an initial value, and flatten any nested braces."""
        items = []
        depth = 0
        while True:
            while self._accept("{"):
                depth += 1
            try:
                items.append(self._simple_operand())
            except _UnknownOperand:
                raise self._error("an initial value has an unknown form") from None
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
            statements: list[_Unresolved] = []
            self._lines.place = ()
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
        out: list[_Unresolved],
    ) -> None:
        if len(scopes) > _MAX_NESTING:
            raise self._error("braces are nested too deeply")
        while not self._accept("}"):
            token = self._peek()
            if token in _SPACES:
                function.variables.update((v.name, v) for v in self._declaration(scopes[-1]))
            elif token == "{":
                self._next()
                self._scope_count += 1
                self._block(function, [*scopes, _Scope(self._scope_count)], out)
            elif token.startswith((".loc ", ".loc\t")):
                self._lines.follow(self._next())
            elif token in (";", *_LINKAGE):
                self._next()
            elif token == ".pragma":
                self._skip_past(";")
            elif self._peek(1) == ":":
                if statement := self._labelled(scopes[-1]):
                    out.append((statement, scopes))
            else:
                out.append((self._instruction(), scopes))

    def _labelled(self, scope: _Scope) -> Instruction | Label | None:
        """Parse a label. It marks a place in the code, a jump table, or a hint for a call."""
        name = self._identifier()
        self._expect(":")
        scope.names[name] = ""
        if self._accept(".branchtargets"):
            return self._operands_of(".branchtargets", None, [Name(name)])
        if self._peek() in (".callprototype", ".calltargets"):
            self._skip_past(";")
            return None
        return Label(scope.unique(name))

    def _instruction(self) -> Instruction:
        guard = None
        if self._accept("@"):
            negated = self._accept("!")
            guard = Name(self._identifier(), negated)
        opcode = self._identifier()
        while self._peek().startswith("."):
            opcode += self._next()
        return self._operands_of(opcode, guard, [])

    def _operands_of(self, opcode: str, guard: Name | None, operands: list[Operand]) -> Instruction:
        """Parse the rest of an instruction, and add its operands to `operands`."""
        start = self._at
        try:
            while not self._accept(";"):
                if self._at > start and not self._accept(","):
                    raise _UnknownOperand
                operands.append(self._operand())
        except _UnknownOperand:
            self._at = start
            self._skip_past(";")
            return Instruction(opcode, None, guard, self._lines.place)
        return Instruction(opcode, tuple(operands), guard, self._lines.place)

    def _operand(self) -> Operand:
        """Most operands are one token that has been seen before, so those are remembered."""
        start = self._at
        token = self._tokens[start]
        is_alone = self._tokens[start + 1] in (",", ";")
        if is_alone and token in self._plain_operands:
            self._at += 1
            return self._plain_operands[token]
        operand = self._new_operand()
        if is_alone and self._at == start + 1:
            self._plain_operands[token] = operand
        return operand

    def _new_operand(self) -> Operand:
        if self._accept("["):
            return self._address()
        if self._accept("{"):
            return Group("{", self._items_until("}"))
        if self._accept("("):
            return Group("(", self._items_until(")"))
        first = self._simple_operand()
        return Group("|", (first, self._simple_operand())) if self._accept("|") else first

    def _address(self) -> Address:
        base = self._simple_operand()
        coordinates: tuple[Operand, ...] = ()
        if self._accept(",") and self._accept("{"):
            coordinates = self._items_until("}")
        if not self._accept("]"):
            raise _UnknownOperand
        if isinstance(base, Name):
            return Address(Name(base.text), base.offset, coordinates)
        if not isinstance(base.value, int):
            raise _UnknownOperand
        return Address(None, base.value)

    def _items_until(self, closer: str) -> tuple[Operand, ...]:
        items: list[Operand] = []
        while not self._accept(closer):
            if items and not self._accept(","):
                raise _UnknownOperand
            items.append(self._simple_operand())
        return tuple(items)

    def _simple_operand(self) -> Name | Number:
        has_not = self._accept("!")
        has_minus = self._accept("-")
        token = self._next()
        if token == "generic" and self._accept("("):
            token = self._next()
            self._accept(")")
        number = _number(token)
        if number is None:
            if has_minus or not _IDENTIFIER.fullmatch(token):
                raise _UnknownOperand
            return Name(token, has_not, self._offset())
        if has_not:
            raise _UnknownOperand
        offset = self._offset()
        if number.float_bits:
            sign_bit = 1 << (number.float_bits - 1) if has_minus else 0
            return Number(int(number.value) ^ sign_bit, number.float_bits)
        value = -number.value if has_minus else number.value
        return Number(value + offset if offset else value)  # Adding 0 would lose the sign of -0.0.

    def _offset(self) -> int:
        """Parse any terms such as `+ 4`, `- 4` and `+ -4`, and return their sum."""
        offset = 0
        while self._peek() in ("+", "-"):
            sign = -1 if self._next() == "-" else 1
            if self._accept("-"):
                sign = -sign
            term = _number(self._next())
            if term is None or not isinstance(term.value, int):
                raise _UnknownOperand
            offset += sign * term.value
        return offset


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
    """Give a statement's names their unique forms, and record its registers in `function`."""
    if isinstance(statement, Label):
        return statement
    operands, guard = statement.operands, statement.guard
    if operands is not None:
        operands = tuple([_resolve_operand(each, scopes, function) for each in operands])
    if guard:
        guard = _resolve_name(guard, scopes, function)
    if len(scopes) == 1:  # The names of the outermost scope are unique as they are.
        return statement
    return Instruction(statement.opcode, operands, guard, statement.place)


def _resolve_operand(written: Operand, scopes: list[_Scope], function: Function) -> Operand:
    if isinstance(written, Name):
        return _resolve_name(written, scopes, function)
    if isinstance(written, Group):
        items = tuple(_resolve_operand(each, scopes, function) for each in written.items)
        return Group(written.kind, items)
    if isinstance(written, Address) and written.base:
        base = _resolve_name(written.base, scopes, function)
        coordinates = (_resolve_operand(each, scopes, function) for each in written.coordinates)
        return Address(base, written.offset, tuple(coordinates))
    return written


def _resolve_name(written: Name, scopes: list[_Scope], function: Function) -> Name:
    if len(scopes) == 1 and written.text in function.registers:
        return written
    for scope in reversed(scopes):
        register_type = scope.find(written.text)
        if register_type is None:
            continue
        unique = scope.unique(written.text)
        if register_type:
            function.registers[unique] = register_type
        return written if unique == written.text else replace(written, text=unique)
    return written
