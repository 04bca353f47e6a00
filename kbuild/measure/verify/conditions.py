"""The decisions that the planner makes for a case, and which way each of them went."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kbuild.base.terms import node_of
from kbuild.plan.config import Config
from kbuild.plan.plan import Plan
from kbuild.plan.planner.recipe_planner import recipe_planner
from kbuild.plan.planner.steps import Assign, assignments
from kbuild.plan.planner.writer import is_temporary
from kbuild.recipe.expr import Expr, Value, evaluate
from kbuild.recipe.expr.syntax import comparison_links, free_names

LAUNCHED = "launched"
EQUAL = "equal"  # the two sides of `<` or its like, where an off-by-one shows
FAR = "far"  # a `min` cuts a value to under half, so a capped grid takes a third turn
_PAST_A_CAP = 17 / 16  # A cap counts as reached once enough work is left for a real second turn.
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


class Way(NamedTuple):
    decision: object  # a launch's position, or a node of an expression
    outcome: object


@dataclass(frozen=True)
class Decision:
    """A decision that the planner came to, for one case."""

    taken: frozenset[Way]
    possible: frozenset[Way]
    inputs: frozenset[str]  # the planner's inputs on which it depends
    compared: Mapping[str, Value]  # the value with which each name was compared


class Conditions:
    """Follows launches, and the comparisons, `if`s, `min`s and `max`es that a recipe spells out."""

    def __init__(self, config: Config) -> None:
        self._planner = recipe_planner(config)
        own = (name for name in self._planner.inputs if not name.startswith("target."))
        self._inputs = {name: frozenset([name]) for name in own}
        self._inputs_by_node: dict[ast.expr, frozenset[str]] = {}
        # Each has the names that its expression reads, and its decisions by their values.
        self._assignments: list[tuple[Assign, list[str], dict[str, list[Decision]]]] = []
        for step in assignments(self._planner.writer.steps):
            self._inputs[step.name] = self.inputs_of(step.expr.tree)
            # A schedule's own lets are left out, but not the `when` that it gives a launch.
            if step.expr.verbatim or (step.expr.text and is_temporary(step.name)):
                self._assignments.append((step, list(free_names(step.expr.tree)), {}))

    def inputs_of(self, node: ast.expr) -> frozenset[str]:
        """Return the planner's inputs on which an expression depends, through any lets."""
        if node not in self._inputs_by_node:
            each = (self._inputs.get(name, ()) for name in free_names(node))
            self._inputs_by_node[node] = frozenset().union(*each)
        return self._inputs_by_node[node]

    def decisions(self, plan: Plan) -> list[Decision]:
        values = {**plan.values, **plan.temporaries}
        found = []
        launched = [launch.spec for launch in plan.launches]
        for position, launch in enumerate(self._planner.launches):
            outcome = LAUNCHED if any(spec is launch.spec for spec in launched) else False
            possible = [LAUNCHED, False] if launch.spec.when else [LAUNCHED]
            found.append(self._decision(position, node_of(launch.is_on), [outcome], possible))
        for step, names, known in self._assignments:
            if step.name in values and self._inputs[step.name]:
                key = repr([values.get(name) for name in names])
                if key not in known:
                    known[key] = list(self._within(step.expr, step.expr.tree, values))
                found += known[key]
        return [decision for decision in found if decision.inputs]

    def ways(self, plan: Plan) -> set[Way]:
        return {way for decision in self.decisions(plan) for way in decision.taken}

    def _decision(
        self,
        key: object,
        node: ast.expr,
        taken: Sequence[object],
        possible: Sequence[object],
        compared: Mapping[str, Value] | None = None,
    ) -> Decision:
        return Decision(
            frozenset(Way(key, outcome) for outcome in taken),
            frozenset(Way(key, outcome) for outcome in possible),
            self.inputs_of(node),
            compared or {},
        )

    def _within(
        self, expr: Expr, node: ast.expr, values: Mapping[str, Value], is_test: bool = False
    ) -> Iterator[Decision]:
        """Yield the decisions in the parts of `node` that the planner evaluated."""

        def value(part: ast.expr) -> Value:
            return evaluate(expr, values.__getitem__, part)

        if isinstance(node, ast.BoolOp):
            for part in node.values:
                yield from self._within(expr, part, values, is_test=True)
                if bool(value(part)) == isinstance(node.op, ast.Or):
                    break
        elif isinstance(node, ast.IfExp):
            yield from self._within(expr, node.test, values, is_test=True)
            yield from self._within(expr, node.body if value(node.test) else node.orelse, values)
        elif isinstance(node, ast.UnaryOp):
            yield from self._within(expr, node.operand, values, isinstance(node.op, ast.Not))
        elif isinstance(node, ast.Compare):
            for position, (left, op, right) in enumerate(comparison_links(node)):
                holds = value(ast.Compare(left, [op], [right]))
                taken: list[object] = [holds]
                possible: list[object] = [True, False]
                if isinstance(op, _ORDERINGS):
                    possible.append(EQUAL)
                    if value(left) == value(right):
                        taken.append(EQUAL)
                sides = ((left, right), (right, left))
                compared = {a.id: value(b) for a, b in sides if isinstance(a, ast.Name)}
                yield self._decision((node, position), node, taken, possible, compared)
                yield from self._within(expr, left, values)
                yield from self._within(expr, right, values)
                if not holds:
                    break
        else:
            if is_test:
                yield self._decision((node, "truth"), node, [bool(value(node))], [True, False])
            parts: Sequence[ast.expr] = ()
            if isinstance(node, ast.BinOp):
                parts = (node.left, node.right)
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                parts = node.args
                if node.func.id in ("min", "max", "clamp"):
                    numbers = [float(value(part)) for part in parts]
                    yield self._decision(node, node, *_choices(node.func.id, numbers))
            for part in parts:
                yield from self._within(expr, part, values)


def _choices(function: str, numbers: Sequence[float]) -> tuple[list[object], list[object]]:
    """Return the outcomes of a `min`, `max` or `clamp`: those taken, and all that it has."""
    outcomes: dict[object, bool] = {}
    if function == "clamp":
        number, low, high = numbers
        outcomes["low"] = number < low
        outcomes["between"] = low <= number <= high
        outcomes["high"] = number > _PAST_A_CAP * high
        outcomes[FAR] = number > 2 * high
    else:
        for position, number in enumerate(numbers):
            others = [*numbers[:position], *numbers[position + 1 :]]
            if function == "max":
                outcomes[position] = number > max(others)
            else:
                outcomes[position] = min(others) > _PAST_A_CAP * number
                outcomes[position, FAR] = min(others) > 2 * number
    return [outcome for outcome, holds in outcomes.items() if holds], list(outcomes)


def is_essential(way: Way) -> bool:
    """Return whether a way runs other code, and does not merely stress what another way runs."""
    outcome = way.outcome[-1] if isinstance(way.outcome, tuple) else way.outcome
    return outcome not in (EQUAL, FAR)
