"""Follow the statements of host code as far as one call."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tree_sitter import Node

from kbuild.build.toolchain.cpp import CppVariable
from kbuild.deliver.adopt import host_library as library
from kbuild.deliver.adopt import syntax
from kbuild.deliver.adopt.host_expressions import Findings, HostExpressions, either
from kbuild.deliver.adopt.host_values import HostValue, Lambda, Pointer, Record, Sizes, Tensor, Type
from kbuild.deliver.adopt.repository import Repository
from kbuild.deliver.adopt.source_index import SourceIndex, plain_type
from kbuild.deliver.adopt.syntax import Declared, Function, contains, items, part, text_of
from kbuild.deliver.adopt.terms import (
    TERMS,
    Symbol,
    apply,
    expand,
    is_followed,
)

_MOST_DECLARATIONS = 150  # of a kernel, each of which may be defined by the one before
_MOST_DEPTH = 6  # of helpers that call helpers
_MOST_STEPS = 2000  # statements for one call of a helper, whose paths may double with each `if`
_EMPTINESS = re.compile(r"(==|<=|<) ?0|< ?1\b|!\w")


class HostFrame(HostExpressions):
    """One call of a host function."""

    def __init__(
        self, repository: Repository, index: SourceIndex, findings: Findings, depth: int = 0
    ) -> None:
        super().__init__(index, findings)
        self._repository = repository
        self._depth = depth
        self._certain_call: Node | None = None  # the latest statement that is sure to be executed

    def _inner_frame(self) -> HostFrame:
        return HostFrame(self._repository, self._index, self._findings, self._depth + 1)

    def _evaluate_globally(self, node: Node) -> HostValue:
        return self._inner_frame().evaluate(node)

    def _is_passed_at_run_time(self, macro: str) -> bool:
        return self._repository.python_around(self._index).macro(macro) is not None

    def _call_helper(
        self, call: Node, types: list[HostValue], arguments: list[HostValue]
    ) -> HostValue:
        name = syntax.split_name(part(call, "function"))[0]
        if isinstance(local := self.variables.get(name), Lambda) and self._depth < _MOST_DEPTH:
            return self._call_lambda(local.node, arguments)
        helpers = self._index.functions.get(name, [])
        if not helpers and call.parent and call.parent.type != "expression_statement":
            helpers = self._repository.definitions_of(name, self._index)
        helper = next((each for each in helpers if each.takes(len(arguments))), None)
        if helper is None or helper.is_kernel or self._depth >= _MOST_DEPTH:
            return None
        frame = self._inner_frame()
        frame.enter(helper, types, arguments)
        return frame._execute(items(helper.body), is_certain=call == self._certain_call)

    def _call_lambda(self, node: Node, arguments: list[HostValue]) -> HostValue:
        frame = self._inner_frame()
        frame.variables = dict(self.variables)
        frame._enter_lambda(node, arguments)
        return frame._execute(items(part(node, "body")), is_certain=False)

    def _enter_lambda(self, node: Node, arguments: list[HostValue]) -> None:
        parameters = items(part(part(node, "declarator"), "parameters"))
        for parameter, value in zip(parameters, arguments, strict=False):
            self._define(syntax.declared_by(parameter)[0], value, is_parameter=True)

    def _follow_to_first_call(self, node: Node) -> None:
        """Go on from a named lambda's declaration to its first call, and enter it from there."""
        declaration = node.parent.parent if node.parent else None
        name = text_of(part(node.parent, "declarator"))
        if declaration is None or declaration.type != "declaration":
            return
        later = (n for n in syntax.walk(declaration.parent) if n.start_byte >= node.end_byte)
        calls = (n for n in later if text_of(part(n, "function")) == name)
        if call := next(calls, None):
            self.run_until(declaration.parent, call, after=declaration)
            self._enter_lambda(node, self.evaluate_all(items(part(call, "arguments"))))

    def enter(
        self, function: Function, types: Sequence[HostValue], arguments: Sequence[HostValue]
    ) -> None:
        """Give a function's parameters their values. One that has none stands for itself."""
        for position, parameter in enumerate(function.template_parameters):
            value = types[position] if position < len(types) else self.evaluate(parameter.default)
            if parameter.type != "typename":
                value = Symbol(parameter.name, value if isinstance(value, TERMS) else None)
            elif not isinstance(value, Type):
                value = deduce(parameter.name, function, arguments) or Type([])
            self.variables[parameter.name] = value
        for position, declared in enumerate(function.parameters):
            given = arguments[position] if position < len(arguments) else None
            if position >= len(arguments) > 0:
                given = self.evaluate(declared.value)
            if isinstance(given, TERMS) and not is_followed(given):
                given = None
            self._define(declared, given, is_parameter=True)
        if function.pack_name:
            self.variables[function.pack_name] = list(arguments[len(function.parameters) :])

    def declare(self, statements: Iterable[Node]) -> None:
        """Execute only the first declarations among `statements`."""
        declarations = [each for each in statements if each.type == "declaration"]
        self._execute(declarations[:_MOST_DECLARATIONS], is_certain=False)

    def run_until(self, node: Node | None, goal: Node, after: Node | None = None) -> None:
        """Execute what comes between `after` and `goal`, taking the branches that lead there."""
        while node and node != goal:
            inner = next((each for each in items(node) if contains(each, goal)), None)
            if node.type in ("compound_statement", "case_statement"):
                for statement in items(node):
                    if statement == inner:
                        break
                    if after is None or statement.start_byte >= after.end_byte:
                        self._execute([statement], is_certain=True)
            self._note_branch(node, inner)
            node = inner

    def _note_branch(self, node: Node, taken: Node | None) -> None:
        if node.type == "if_statement":
            condition = self.evaluate(part(node, "condition"))
            if isinstance(condition, TERMS):
                is_else = taken == part(node, "alternative")
                self._findings.conditions.append(apply("not", condition) if is_else else condition)
        elif node.type == "case_statement" and node.parent:
            chosen = self.evaluate(part(node.parent.parent, "condition"))
            case = self.evaluate(part(node, "value"))
            if isinstance(case, int) and not (isinstance(chosen, TERMS) and is_followed(chosen)):
                self._findings.lost_choices.append(text_of(part(node.parent.parent, "condition")))
            if sides := library.numbers([chosen, case]):
                self._findings.conditions.append(apply("==", *sides))
        elif node.type == "lambda_expression":
            self._follow_to_first_call(node)
        elif node.type == "for_statement" and (start := part(node, "initializer")):
            self._execute([start], is_certain=True)
        elif node.type == "call_expression" and "DISPATCH" in text_of(part(node, "function")):
            macro = text_of(part(node, "function"))
            given = " ".join(map(text_of, items(part(node, "arguments"))[:-1]))
            name = "index_t" if "INDEX" in macro else "scalar_t"
            self.variables[name] = library.dispatched_types(macro, given)

    def _execute(self, statements: list[Node], is_certain: bool) -> HostValue:
        """Execute statements, and return the value that they return."""
        for position, node in enumerate(statements):
            self._findings.steps = self._findings.steps + 1 if self._depth else 0
            if self._findings.steps > _MOST_STEPS:
                return None
            rest = statements[position + 1 :]
            if node.type == "return_statement":
                return self.evaluate(next(iter(items(node)), None))
            if node.type in ("compound_statement", "else_clause"):
                return self._execute([*items(node), *rest], is_certain)
            if node.type == "if_statement":
                if self._depth and any(n.type == "return_statement" for n in syntax.walk(node)):
                    return self._branch(node, rest, is_certain)
                if _leaves(part(node, "consequence")) and is_certain:
                    self._assume_not_taken(node)
                else:
                    self._branch(node, [], is_certain)
            elif node.type == "declaration":
                for declared in syntax.declared_by(node):
                    self._define(declared, self.evaluate(declared.value))
            elif node.type == "alias_declaration":
                self.variables[text_of(part(node, "name"))] = self.evaluate(part(node, "type"))
            elif node.type == "type_definition":
                for declared in syntax.declared_by(node):
                    self.variables[declared.name] = self.type_of(declared.variable)
            elif node.type == "expression_statement" and items(node):
                self._expression_statement(items(node)[0], is_certain)
            elif node.type == "do_statement":  # It is taken to run once, which may be a condition.
                self._execute(items(part(node, "body")), is_certain)
                self._require_end_of(node, is_certain)
            elif node.type == "while_statement" and "%" in text_of(part(node, "condition")):
                # It seeks a divisor, and the draft keeps to sizes that need no search.
                if not self._require_end_of(node, is_certain):
                    self._forget_assigned(node)
            elif node.type in (*syntax.LOOPS, "switch_statement") and not self._doubling_loop(node):
                self._forget_assigned(node)
        return None

    def _require_end_of(self, loop: Node, is_certain: bool) -> bool:
        """Make it a condition that the loop goes no further. Return whether that was possible."""
        again = self.evaluate(part(loop, "condition"))
        if isinstance(again, TERMS) and is_certain:
            self._findings.conditions.append(apply("not", again))
            return True
        return False

    def _expression_statement(self, node: Node, is_certain: bool) -> None:
        assertion = library.ASSERTION.fullmatch(text_of(part(node, "function")))
        arguments = items(part(node, "arguments"))
        if not assertion or not is_certain or not arguments:
            self._certain_call = node if is_certain else None
            self.evaluate(node)
        elif assertion["relation"] and len(arguments) > 1:
            self._assume_comparison(library.RELATIONS[assertion["relation"]], *arguments[:2])
        else:
            self._assume(arguments[0])

    def _assume(self, node: Node) -> None:
        left, right = part(node, "left"), part(node, "right")
        operator = text_of(part(node, "operator"))
        if node.type == "parenthesized_expression" and items(node):
            self._assume(items(node)[0])
        elif operator == "&&" and left and right:
            self._assume(left)
            self._assume(right)
        elif operator == "==" and left and right:
            self._assume_comparison(operator, left, right)
        elif isinstance(condition := self.evaluate(node), TERMS):
            self._findings.conditions.append(condition)

    def _assume_comparison(self, operator: str, left: Node, right: Node) -> None:
        first, second = self.evaluate(left), self.evaluate(right)
        if sides := library.numbers([first, second]):
            self._findings.conditions.append(apply(operator, *sides))
        elif operator == "==" and isinstance(first, Sizes) and isinstance(second, Sizes):
            first.tensor.share_shape(second.tensor)
        elif operator == "==" and syntax.split_name(part(left, "function"))[0] == "dim":
            tensor = self.evaluate(part(part(left, "function"), "argument"))
            is_rank = isinstance(second, int) and 0 < second <= library.MOST_AXES
            if isinstance(tensor, Tensor) and isinstance(second, int) and is_rank:
                tensor.set_rank(second)

    def _assume_false(self, node: Node | None) -> None:
        """A test for an empty tensor needs no `require`."""
        operator, operand = text_of(part(node, "operator")), part(node, "argument")
        if node and node.type in ("condition_clause", "parenthesized_expression") and items(node):
            self._assume_false(items(node)[-1])
        elif operator == "||":
            self._assume_false(part(node, "left"))
            self._assume_false(part(node, "right"))
        elif operator == "!" and operand and operand.type == "parenthesized_expression":
            self._assume(operand)
        elif not _EMPTINESS.search(text_of(node)):
            condition = self.evaluate(node)
            if isinstance(condition, TERMS):
                self._findings.conditions.append(apply("not", condition))

    def _assume_not_taken(self, node: Node) -> None:
        """Pass an `if` that returns early."""
        self._assume_false(part(node, "condition"))
        self._execute(items(part(node, "alternative")), is_certain=True)

    def _branch(self, node: Node, rest: list[Node], is_certain: bool) -> HostValue:
        """Execute both ways of an `if`, each followed by `rest`, and merge their variables."""
        condition = self.evaluate(part(node, "condition"))
        ways = [
            [way, *rest] if way else rest
            for way in (part(node, "consequence"), part(node, "alternative"))
        ]
        if isinstance(condition, TERMS) and isinstance(known := expand(condition), int):
            return self._execute(ways[0 if known else 1], is_certain)
        before, results, variables = self.variables, [], []
        for way in ways:
            self.variables = {
                name: Record(dict(value.members), value.type)
                if isinstance(value, Record)
                else value
                for name, value in before.items()
            }
            results.append(self._execute(way, is_certain=False))
            variables.append(self.variables)
        self.variables = {
            name: either(condition, variables[0][name], variables[1][name]) for name in before
        }
        return either(condition, *results)

    def _doubling_loop(self, node: Node) -> bool:
        """Execute such as `while (threads < n && threads < 1024) threads *= 2`."""
        steps = [each for each in syntax.walk(node) if each.type == "assignment_expression"]
        if node.type != "while_statement" or len(steps) != 1:
            return False
        name = text_of(part(steps[0], "left"))
        if text_of(steps[0]).replace(" ", "") not in (f"{name}*=2", f"{name}<<=1"):
            return False
        tests = syntax.walk(part(node, "condition"))
        limits = library.numbers(
            [
                self.evaluate(part(test, "right"))
                for test in tests
                if (text_of(part(test, "left")), text_of(part(test, "operator"))) == (name, "<")
            ]
        )
        start = self.variables.get(name)
        if not limits or not isinstance(start, TERMS):
            return False
        limit = apply("min", *limits) if len(limits) > 1 else limits[0]
        self.variables[name] = apply("max", start, apply("next_pow2", limit))
        return True

    def _forget_assigned(self, node: Node) -> None:
        for name in syntax.assigned_names(node):
            if isinstance(self.variables.get(name), TERMS):
                self.variables[name] = Symbol(name, is_unknown=True)

    def _define(self, declared: Declared, value: HostValue, is_parameter: bool = False) -> None:
        name, variable = declared.name, self._index.resolve(declared.variable)
        if variable.base == "dim3":
            has_axes = declared.value or is_parameter
            value = library.dim3(value if isinstance(value, list) else [value] if has_axes else [])
        elif declared.extents:
            value = value if isinstance(value, list) else None
        elif variable.is_pointer and not isinstance(value, Record):
            target = value.target if isinstance(value, Pointer) else None
            element = self.type_of(plain_type(declared.variable.base))
            if variable.base == "void" and isinstance(value, Pointer):
                element = value.element or element
            value = Pointer(target or Tensor(name), element)
        elif re.search("Tensor([<>]|$)", variable.base):
            value = value if isinstance(value, Tensor) else Tensor(name)
        elif variable.dtype and variable.lanes == 1:
            only = value[0] if isinstance(value, list) and len(value) == 1 else value
            number = self._convert(only, Type([variable]))
            value = Symbol(name, number if isinstance(number, TERMS) else None)
            # The parameters of the outermost function are the caller's to choose.
            value.is_unknown = number is None and (not is_parameter or self._depth > 0)
            value.type = variable.base
            value.is_flag = variable.dtype.kind == "bool"
            if variable.dtype.kind == "float":
                self._findings.floats.add(value)
        elif isinstance(value, TERMS):
            is_float = self.is_float(value)
            value = Symbol(name, value)
            if is_float:
                self._findings.floats.add(value)
        elif self._index.is_struct(variable.base) and not isinstance(value, Record):
            value = self._construct(variable, value if isinstance(value, list) else [])
        elif value is None and variable.base == "auto":
            value = _of_unknown_type(name, declared.value)
        if isinstance(value, Tensor):
            value.name = name if value.name == "out" else value.name
            self._findings.tensors.append(value)
        self.variables[name] = value


def _leaves(statement: Node | None) -> bool:
    """Return whether a statement ends by leaving its function."""
    if statement and statement.type == "compound_statement":
        return _leaves(next(reversed(items(statement)), None))
    is_exit = text_of(statement).startswith(library.EXITS)
    return is_exit or bool(statement and statement.type in ("return_statement", "throw_statement"))


def deduce(name: str, function: Function, arguments: Sequence[HostValue]) -> Type | None:
    """Return the type that the arguments give to a function's template parameter."""
    for parameter, argument in zip(function.parameters, arguments, strict=False):
        is_inside = re.search(rf"< ?{re.escape(name)} ?[,>]", parameter.variable.base)
        if is_inside and isinstance(argument, Pointer) and argument.accessor:
            return argument.element
        if parameter.variable.base != name:
            continue
        if isinstance(argument, Pointer) and argument.element:
            if parameter.variable.is_pointer or parameter.extents:
                return argument.element
            return Type(types_of(argument))
        if isinstance(argument, Record) and argument.type:
            return argument.type
    return None


def types_of(pointer: Pointer) -> list[CppVariable]:
    """Return the types that a pointer or an accessor may have."""
    pointees = (pointer.element.choices if pointer.element else None) or [plain_type("float")]
    if pointer.accessor:
        return [plain_type(pointer.accessor.format(each.base)) for each in pointees]
    return [replace(each, type=f"{each.base}*", is_pointer=True) for each in pointees]


def _of_unknown_type(name: str, initializer: Node | None) -> HostValue:
    """Return what an `auto` variable probably is, when its value cannot be followed."""
    methods = (each for each in syntax.walk(initializer) if each.type == "field_identifier")
    if not {text_of(each) for each in methods} & {"size", "numel", "item", "dim", "stride"}:
        return Tensor(name)
    is_arithmetic = initializer and initializer.type != "call_expression"
    is_size = syntax.split_name(part(initializer, "function"))[0] in ("size", "item", "stride")
    return Symbol(name, is_unknown=not is_size) if is_arithmetic or is_size else Tensor(name)
