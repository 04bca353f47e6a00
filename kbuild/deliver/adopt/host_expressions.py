"""Evaluate expressions of host code, with symbols where the values are not known."""

from __future__ import annotations

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from tree_sitter import Node

from kbuild.build.toolchain.cpp import CppVariable
from kbuild.deliver.adopt import host_library as library
from kbuild.deliver.adopt import syntax
from kbuild.deliver.adopt.host_values import (
    FunctionName,
    HostValue,
    Lambda,
    Pointer,
    Record,
    Sizes,
    Tensor,
    Type,
)
from kbuild.deliver.adopt.source_index import SourceIndex, plain_type, with_words
from kbuild.deliver.adopt.syntax import items, part, text_of
from kbuild.deliver.adopt.terms import (
    TERMS,
    Operation,
    Symbol,
    Term,
    apply,
    expand,
    is_followed,
    value_of,
    weight,
)

_OPERATORS = {"&&": "and", "||": "or", "and": "and", "or": "or"}
_OPERATORS |= {each: each for each in "+ - * / % << >> & | < > <= >= == !=".split()}  # noqa: SIM905
_CASTS = ("static_cast", "reinterpret_cast", "const_cast")
_NAMES = ("identifier", "type_identifier", "qualified_identifier")
_TYPES_AND_NAMES = ("type_descriptor", "qualified_identifier", "field_expression")
_OF_TAG = re.compile(r"decltype ?\( ?(\w+) ?\)(?:::value)?|(\w+)\.value")
_ARGUMENT_LISTS = ("template_argument_list", "argument_list")
_MOST_WEIGHT = 2000  # of a term, which may double with each statement
_LONGEST_TABLE = 8  # from which an item is chosen by a value that is not known


@dataclass
class Findings:
    """What all the functions on the way to one launch have shown."""

    conditions: list[Term] = field(default_factory=list)  # that hold at the launch
    lost_choices: list[str] = field(default_factory=list)  # `switch`es on values not followed
    tensors: list[Tensor] = field(default_factory=list)
    constants: dict[str, HostValue] = field(default_factory=dict)  # macros and global constants
    floats: set[Term] = field(default_factory=set)  # the terms that C++ gives a floating type
    steps: int = 0  # the statements of helpers, since the outermost function's latest statement


class HostExpressions(ABC):
    """The variables of one function, and the values of expressions over them."""

    def __init__(self, index: SourceIndex, findings: Findings) -> None:
        self._index = index
        self._findings = findings
        self.variables: dict[str, HostValue] = {}

    @abstractmethod
    def _call_helper(
        self, call: Node, types: list[HostValue], arguments: list[HostValue]
    ) -> HostValue:
        """Return the result of a function that the repository defines."""

    @abstractmethod
    def _evaluate_globally(self, node: Node) -> HostValue:
        """Evaluate an expression that cannot see this function's variables."""

    @abstractmethod
    def _is_passed_at_run_time(self, macro: str) -> bool:
        """Return whether the repository's Python defines a macro when it compiles the file."""

    def bind(self, parameter: str, member: str, recipe_name: str, is_float: bool) -> None:
        """Let a kernel's parameter, or a member of it, stand for a value of the recipe."""
        symbol = Symbol(parameter, recipe_name=recipe_name)
        self.variables[f"{parameter}.{member}" if member else parameter] = symbol
        if is_float:
            self._findings.floats.add(symbol)

    def type_of(self, variable: CppVariable) -> Type:
        named = self.variables.get(variable.base)
        if isinstance(named, Type):
            return named
        if re.search("<|::", variable.base):  # It may name this function's types.
            words = re.findall(r"(?<![\w:])\w+", variable.base)
            if any(each in self.variables and self._spelled(each) == each for each in words):
                return Type([])  # It depends on a value that was not followed.
            base, spelled = (
                with_words(each, self._spelled) for each in (variable.base, variable.type)
            )
            variable = replace(variable, base=base, type=spelled)
        return Type([self._index.resolve(variable)])

    def _spelled(self, name: str) -> str:
        """Return C++ for a type or a constant that means the same outside this function."""
        value = self.variables.get(name)
        if isinstance(value, Type):
            return value.choices[0].type if value.choices else "float"
        known = value_of(value) if isinstance(value, TERMS) else None
        return str(known).lower() if isinstance(known, int) else name

    def _construct(self, struct: CppVariable, values: list[HostValue]) -> Record:
        names = (each.name for each in self._index.members(struct.base))
        return Record(dict(zip(names, values, strict=False)), self.type_of(struct))

    def is_float(self, term: Term) -> bool:
        return isinstance(term, float) or term in self._findings.floats

    def _convert(self, value: HostValue, to: HostValue) -> HostValue:
        if isinstance(value, Pointer):
            return Pointer(value.target, to if isinstance(to, Type) else None)
        dtype = to.choices[0].dtype if isinstance(to, Type) and to.choices else None
        if not isinstance(value, TERMS) or dtype is None:
            return value
        if dtype.kind == "float":
            value = Symbol("converted", value)
            self._findings.floats.add(value)
        elif self.is_float(value):
            known = expand(value)
            return int(known) if isinstance(known, int | float) else None
        return value

    def evaluate(self, node: Node | None) -> HostValue:
        """Return None for whatever cannot be followed."""
        value = self._evaluate(node)
        return None if isinstance(value, TERMS) and weight(value) > _MOST_WEIGHT else value

    def evaluate_all(self, nodes: Iterable[Node]) -> list[HostValue]:
        """Return the values of a call's arguments, with each `args...` written out."""
        values: list[HostValue] = []
        for node in nodes:
            if node.type != "parameter_pack_expansion":
                values.append(self.evaluate(node))
                continue
            named = (self.variables.get(word) for word in sorted(syntax.words_in(node)))
            values += next((each for each in named if isinstance(each, list)), [])
        return values

    def _evaluate(self, node: Node | None) -> HostValue:
        if node is None:
            return None
        kind, inner = node.type, items(node)
        if kind == "number_literal":
            return _number(text_of(node))
        if kind in ("true", "false"):
            return kind == "true"
        if kind in ("null", "nullptr"):
            return Pointer(None)
        if tag := _OF_TAG.fullmatch(text_of(node)) if kind in _TYPES_AND_NAMES else None:
            value = self.variables.get(tag[1] or tag[2])
            if isinstance(value, TERMS if text_of(node).endswith("value") else Type):
                return value
        if function := self._device_function(node):
            return function
        if kind in _NAMES:
            return self._look_up(node)
        if kind in ("type_descriptor", "primitive_type", "parameter_declaration"):
            return self._type_or_value(node)
        if kind in ("parenthesized_expression", "condition_clause"):
            return self.evaluate(inner[-1]) if inner else None
        if kind in ("initializer_list", "argument_list", "parameter_list"):
            return [self.evaluate(each) for each in inner]
        if kind == "compound_literal_expression":
            listed = self.evaluate(part(node, "value"))
            spelled = text_of(part(node, "type"))
            if self._index.is_struct(spelled) and isinstance(listed, list):
                return self._construct(plain_type(spelled), listed)
            if spelled == "dim3":
                return library.dim3([listed])
            return self._tag(part(node, "type")) if listed == [] else listed
        if kind == "cast_expression" and (term := self._taken_for_a_type(node)) is not None:
            return self._binary("+", term, self.evaluate(part(node, "value")))
        if kind == "cast_expression":
            value = self.evaluate(part(node, "value"))
            return self._convert(value, self._element_type(part(node, "type")))
        if kind == "sizeof_expression":
            return self._sizeof(part(node, "type") or part(node, "value"))
        if kind == "conditional_expression":
            ways = ("condition", "consequence", "alternative")
            return either(*(self.evaluate(part(node, way)) for way in ways))
        if kind == "lambda_expression":
            return Lambda(node)
        if kind == "call_expression":
            return self._call(node)
        if kind == "assignment_expression":
            return self._assign(node)
        return self._operation(node)

    def _tag(self, node: Node | None) -> HostValue:
        """Return what such as `std::integral_constant<int, 4>{}` or `float{}` tells a lambda."""
        name, arguments = syntax.split_name(node)
        if name in ("true_type", "false_type"):
            return name == "true_type"
        if name in ("integral_constant", "bool_constant") and arguments:
            return self.evaluate(arguments[-1])
        return self.type_of(plain_type(text_of(node)))

    def _taken_for_a_type(self, cast: Node) -> HostValue:
        """The grammar takes the `(A * (B)) - 1` of `n + (A * (B)) - 1` for a cast of `-1`."""
        is_signed = text_of(part(cast, "value")).startswith("-")
        if not is_signed or text_of(part(cast.parent, "operator")) not in ("", "+"):
            return None
        spelled = text_of(part(cast, "type"))
        is_number = isinstance(self.constant(text_of(part(part(cast, "type"), "type"))), TERMS)
        return self.evaluate(syntax.expression(spelled)) if is_number else None

    def _device_function(self, node: Node) -> FunctionName | None:
        """The grammar takes the `f<T>` of `kernel<f<T>>` for a type."""
        if node.parent is None or node.parent.type not in _ARGUMENT_LISTS:
            return None
        named = part(node, "type") or (part(node, "argument") if text_of(node)[:1] == "&" else node)
        name, arguments = syntax.split_name(named)
        functions = [each for each in self._index.functions.get(name, ()) if each.is_for_device]
        if not functions or name in self.variables or self._index.is_struct(name):
            return None
        return FunctionName(functions[0].declaration.name, self.evaluate_all(arguments))

    def _operation(self, node: Node) -> HostValue:
        operator = text_of(part(node, "operator"))
        if node.type == "binary_expression":
            left, right = self.evaluate(part(node, "left")), self.evaluate(part(node, "right"))
            return self._binary(operator, left, right)
        operand = self.evaluate(part(node, "argument"))
        if node.type == "field_expression":
            name = text_of(part(node, "field"))
            if isinstance(operand, Record) and name in operand.members:
                return operand.members[name]
            if text_of(part(node, "argument")) in library.THREAD_POSITIONS:
                return None
            value = library.device_property(name)
            if value is None and isinstance(operand, Record):
                value = operand.members[name] = Symbol(name)
            return self._outside_value(node) if value is None else value
        if node.type == "subscript_expression":
            position = self.evaluate(next(iter(items(part(node, "indices"))), None))
            if isinstance(position, int) and isinstance(operand, Sizes):
                return operand.tensor.size(position)
            if isinstance(position, TERMS) and isinstance(operand, list):
                return _item_at(operand, position)
            if isinstance(operand, Tensor):
                return library.sliced(operand)
            if isinstance(position, int):
                return self._outside_value(node)
        if node.type == "pointer_expression" and operator == "&":
            return operand  # An address stands for its variable, as in `cudaMalloc(&x, ...)`.
        if node.type == "unary_expression" and isinstance(operand, TERMS):
            if operator == "-":
                return self._binary("-", 0, operand)
            return apply("not", operand) if operator == "!" else None
        if node.type == "update_expression" and isinstance(operand, TERMS):
            name = text_of(part(node, "argument"))
            self.variables[name] = Symbol(name, apply(operator[0], operand, 1))
        return None

    def _outside_value(self, node: Node) -> HostValue:
        """Return a symbol for such as `shape[0]` or `config.rows()`, which the caller chooses."""
        spelled = text_of(node).replace("->", ".")
        name = "_".join(re.findall(r"\w+", spelled)[-2:])
        return self.variables.setdefault(spelled, Symbol(name))

    def _binary(self, operator: str, left: HostValue, right: HostValue) -> HostValue:
        if isinstance(left, Pointer) and left.target and operator == "+":
            left.target.is_divided = True
            return Pointer(Tensor(left.target.name), left.element)
        if not (isinstance(left, TERMS) and isinstance(right, TERMS) and operator in _OPERATORS):
            return None
        is_float = self.is_float(left) or self.is_float(right)
        spelled = "//" if operator == "/" and not is_float else _OPERATORS[operator]
        result = apply(spelled, left, right)
        if is_float and operator in "+-*/":
            result = Symbol("result", result)
            self._findings.floats.add(result)
        return result

    def _assign(self, node: Node) -> HostValue:
        left, operator = part(node, "left"), text_of(part(node, "operator"))
        value = self.evaluate(part(node, "right"))
        if operator != "=":
            value = self._binary(operator[:-1], self.evaluate(left), value)
        owner = self.evaluate(part(left, "argument"))
        name = text_of(left)
        old = self.variables.get(name)
        if left and left.type == "field_expression" and isinstance(owner, Record):
            owner.members[text_of(part(left, "field"))] = value
        elif left and left.type in ("field_expression", "subscript_expression"):
            self.variables[name] = Symbol("member", is_unknown=True) if value is None else value
        elif isinstance(old, Record) and old.members.keys() == set("xyz"):
            self.variables[name] = library.dim3([value])
        elif isinstance(old, TERMS):
            known = value if isinstance(value, TERMS) else None
            self.variables[name] = new = Symbol(name, known, is_unknown=known is None)
            if self.is_float(old):
                self._findings.floats.add(new)
        elif name in self.variables:
            is_lost = value is None and isinstance(old, Tensor)
            self.variables[name] = Tensor(name) if is_lost else value
        return value

    def _look_up(self, node: Node) -> HostValue:
        name = syntax.split_name(node)[0]
        if name in self.variables and node.type != "qualified_identifier":
            return self.variables[name]
        if node.type == "qualified_identifier" and (member := self._static_constant(node)):
            return self._evaluate_globally(member)
        value = self.constant(name)
        if value is None and name in ("INFINITY", "FLT_MAX"):
            return library.LARGEST_FLOAT
        if value is None and name == "CUDA_NUM_THREADS":
            return library.TORCH_THREADS
        if value is None and name.isupper() and self._is_passed_at_run_time(name):
            value = self._findings.constants[name] = Symbol(name)
        is_variable = node.type == "identifier" and name.islower()
        if value is None and is_variable and name not in self._index.constants:
            value = self.variables[name] = Symbol(name)  # a global variable, or a class's member
        return value

    def _static_constant(self, node: Node) -> Node | None:
        """Return the expression for such as `Traits::kThreads`."""
        text = self._index.static_member(with_words(text_of(node), self._spelled))
        return syntax.expression(text) if text and text.startswith("(") else None

    def constant(self, name: str) -> HostValue:
        """Return the value of a macro, an enumerator or a global constant."""
        known = self._findings.constants
        if name not in known:
            known[name] = None  # It may be defined by itself.
            value = self._index.source.macros.get(name, self._index.constants.get(name))
            found = self._evaluate_globally(value) if isinstance(value, Node) else value
            known[name] = Symbol(name, found) if isinstance(found, TERMS) else found
        return known[name]

    def _type_or_value(self, node: Node) -> HostValue:
        """The grammar cannot tell the `N` of `f<N>` or of `dim3 grid(N)` from a type."""
        named = part(node, "type")
        value = self._look_up(named) if named and named.type in _NAMES else None
        is_subscripted = isinstance(value, list) and text_of(node).endswith("]")
        if is_subscripted or (node.type == "parameter_declaration" and part(node, "declarator")):
            # Such as `f<tiles[0]>`, `dim3 grid(a * b)` or `dim3 grid(f(n))`.
            return self.evaluate(syntax.expression(text_of(node)))
        if value is not None or node.type == "parameter_declaration":
            return value
        if node.type == "primitive_type":
            return self.type_of(plain_type(text_of(node)))
        return self.type_of(syntax.declared_by(node)[0].variable)

    def _element_type(self, descriptor: Node | None) -> Type:
        return self.type_of(plain_type(text_of(part(descriptor, "type"))))

    def _sizeof(self, node: Node | None) -> HostValue:
        spelled = text_of(node).strip("() ")
        return 8 if spelled.endswith("*") else self.type_of(plain_type(spelled)).sizeof()

    def _other_tensor(self, spelled: str) -> Tensor:
        """Return a tensor that is no variable of the function, such as a struct's member."""
        tensor = self.variables.get(f"tensor {spelled}")
        if not isinstance(tensor, Tensor):
            tensor = self.variables[f"tensor {spelled}"] = Tensor(spelled)
            self._findings.tensors.append(tensor)
        return tensor

    def _forget_results(self, arguments: list[Node]) -> None:
        """After `int count = 0; f(&count);`, the count may be anything."""
        for each in arguments:
            name = text_of(part(each, "argument"))
            value = self.variables.get(name)
            if text_of(each).startswith("&") and isinstance(value, TERMS) and value_of(value) == 0:
                self.variables[name] = Symbol(name)

    def _call(self, node: Node) -> HostValue:
        function = part(node, "function")
        name, template_nodes = syntax.split_name(function)
        types = [self.evaluate(each) for each in template_nodes]
        arguments = self.evaluate_all(items(part(node, "arguments")))
        if function and function.type == "field_expression":
            owner = self.evaluate(part(function, "argument"))
            if not isinstance(owner, Tensor | list | Sizes) and name in library.TENSOR_METHODS:
                owner = self._other_tensor(text_of(part(function, "argument")))
            if isinstance(owner, Tensor):
                return library.call_method(owner, name, types, arguments)
            is_getter = all(isinstance(each, int) for each in arguments)
            return self._outside_value(node) if is_getter else None
        listed = items(part(node, "arguments"))
        self._forget_results(listed)
        if name == "cudaDeviceGetAttribute" and listed and "MultiProcessorCount" in text_of(node):
            variable = text_of(part(listed[0], "argument"))
            self.variables[variable] = library.device_property("multiProcessorCount")
        if name in _CASTS and template_nodes and arguments:
            return self._convert(arguments[0], self._element_type(template_nodes[0]))
        if self._index.is_struct(name) or (name in library.FUNCTORS and not arguments):
            return self._construct(plain_type(text_of(function)), arguments)
        named_type = self.type_of(plain_type(name))
        is_number = all(each.dtype and each.lanes == 1 for each in named_type.choices)
        if len(arguments) == 1 and (is_number or name.startswith("__float2")):
            return self._convert(arguments[0], named_type)
        result = library.call_function(name, arguments, name in self._index.functions)
        if name in library.ROUNDINGS and result is None and len(arguments) == 1:
            is_whole = isinstance(arguments[0], TERMS) and not self.is_float(arguments[0])
            return arguments[0] if is_whole else None
        if name.startswith("sqrt") and isinstance(result, TERMS):
            self._findings.floats.add(result)
        return self._call_helper(node, types, arguments) if result is None else result


def either(condition: HostValue, first: HostValue, second: HostValue) -> HostValue:
    if first is second:
        return first
    if isinstance(first, Record) and isinstance(second, Record):
        members = first.members.items()
        merged = {k: either(condition, v, second.members.get(k)) for k, v in members}
        return Record(merged, first.type)
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return [either(condition, *pair) for pair in zip(first, second, strict=True)]
    if isinstance(first, TERMS) and isinstance(second, TERMS):
        if isinstance(condition, TERMS) and weight(first) + weight(second) <= _MOST_WEIGHT:
            return _either_number(_as_condition(condition), first, second)
        return first if first == second else None
    # An optional buffer is taken to be given.
    return second if first is None or first == Pointer(None) else first


def _item_at(table: list[HostValue], position: Term) -> HostValue:
    if isinstance(known := value_of(position), int):
        return table[known] if 0 <= known < len(table) else None
    if not 0 < len(table) <= _LONGEST_TABLE:
        return None
    item = table[-1]
    for number in reversed(range(len(table) - 1)):
        item = either(apply("==", position, number), table[number], item)
    return item


def _either_number(condition: Term, first: Term, second: Term) -> Term:
    """If only one way could be followed, take that one, and assume the condition for it."""
    if is_followed(first) == is_followed(second) or not is_followed(condition):
        return apply("if", condition, first, second)
    if is_followed(first):
        return Symbol("chosen", first, assumption=condition)
    return Symbol("chosen", second, assumption=apply("not", condition))


def _as_condition(term: Term) -> Term:
    known = expand(term)
    is_truth = isinstance(known, Operation) and known.operator in (
        *("<", ">", "<=", ">=", "==", "!="),
        *("and", "or", "not"),
    )
    return term if is_truth or not isinstance(known, Operation) else apply("!=", term, 0)


def _number(literal: str) -> int | float | None:
    digits = literal.lower().replace("'", "")
    with contextlib.suppress(ValueError):
        whole = digits.rstrip("ul")
        return int(whole, 8 if whole.isdecimal() and whole.startswith("0") else 0)
    with contextlib.suppress(ValueError):
        return float(digits.rstrip("fl"))
    return None
