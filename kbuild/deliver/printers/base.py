"""What the printers share: the variables' names, and the kinds of value that each may have."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Mapping, Sequence

from kbuild.base.errors import RecipeError
from kbuild.base.terms import Formula, is_known, node_of
from kbuild.plan.config import Config
from kbuild.plan.planner.artifact_planner import ArtifactPlanner, KernelLaunchFormula
from kbuild.plan.planner.steps import Step, as_expr, assignments
from kbuild.recipe.expr import Kind, Value, evaluate, infer, kind_of
from kbuild.recipe.expr.syntax import KIND_KEEPING_FUNCTIONS, free_names

Kinds = frozenset[Kind]
INT: Kinds = frozenset({"int"})
FLOAT: Kinds = frozenset({"float"})


def all_steps(planner: ArtifactPlanner) -> list[Step]:
    return [*planner.recipe_planner.writer.steps, *planner.argument_steps, *planner.resource_steps]


def possible_launches(planner: ArtifactPlanner) -> list[KernelLaunchFormula]:
    launches = planner.launches
    return [each for each in launches if not is_known(each.launch.is_on) or each.launch.is_on]


class StepPrinter:
    """Printed steps must give just what the evaluated ones give, and refuse the same cases."""

    def __init__(self, config: Config, inputs: Mapping[str, Kind], steps: Sequence[Step]) -> None:
        self.config = config
        self.constants = dict(config.constants)  # A printer may add lets that it finds constant.
        self._known: dict[ast.expr, Value | None] = {}
        self.inputs = inputs
        self.steps = steps
        self.variables = {name: _as_kinds(kind) for name, kind in self.inputs.items()}
        for step in assignments(steps):
            self.variables[step.name] = self.kinds(step.expr.tree)
        self._identifiers = {
            name: _numbered_identifier(number, name) for number, name in enumerate(self.variables)
        }
        self.used: set[str] = set()  # the variables that have been printed so far

    def identifier(self, variable: str) -> str:
        self.used.add(variable)
        return self._identifiers[variable]

    def constant(self, node: ast.expr) -> Value | None:
        """Return the value of `node`, if it is known at compile time and does not fail."""
        if node not in self._known:  # a printer asks again and again of each node
            self._known[node] = None
            if free_names(node) <= self.constants.keys():
                with contextlib.suppress(RecipeError):
                    expr = as_expr(node, self.config.recipe.where)
                    self._known[node] = evaluate(expr, self.constants.__getitem__)
        return self._known[node]

    def kinds(self, node: ast.expr) -> Kinds:
        """Return each kind of value that `node` may have. A bool counts as an int.

        There can be several: `n / 2 if n > 8 else n` is an integer for some cases only.
        """
        match node:
            case ast.Name(id=name):
                return self.variables.get(name) or _as_kinds(kind_of(self.constants[name]))
            case ast.IfExp():
                return self.kinds(node.body) | self.kinds(node.orelse)
            case ast.BinOp(op=ast.Div()):
                return FLOAT
            case ast.BinOp(op=ast.BitAnd() | ast.BitOr() | ast.LShift() | ast.RShift()):
                return INT
            case ast.BinOp():
                left, right = self._as_number(node.left), self._as_number(node.right)
                return FLOAT if FLOAT in (left, right) else left | right
            case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
                return self._as_number(node.operand)
            case ast.Call(func=ast.Name(id=name)) if name in KIND_KEEPING_FUNCTIONS:
                return frozenset().union(*map(self._as_number, node.args))
        return _as_kinds(infer(node, lambda name: "int"))  # the operands do not matter here

    def _as_number(self, node: ast.expr) -> Kinds:
        """Arithmetic on text fails, so only an operand's other kinds can reach the result."""
        return self.kinds(node) - {"str"} or INT

    def formula(self, formula: Formula) -> str:
        return self.expression(node_of(formula))

    def expression(self, node: ast.expr) -> str:
        if (value := self.constant(node)) is not None:
            return self.literal(value)
        if isinstance(node, ast.Name):
            return self.identifier(node.id)
        return self.operation(node)

    def literal(self, value: Value) -> str:
        raise NotImplementedError

    def operation(self, node: ast.expr) -> str:
        """Print any node but a name or a valid constant. An integer constant may be too large."""
        raise NotImplementedError


def _numbered_identifier(number: int, variable: str) -> str:
    """The number makes it unique. What can be kept of the variable's name is for the reader."""
    readable = re.sub(r"[^A-Za-z0-9]+", "_", variable.lstrip("%0123456789"))
    return f"v{number}_{readable}".rstrip("_")


def _as_kinds(kind: Kind) -> Kinds:
    return INT if kind == "bool" else frozenset({kind})
