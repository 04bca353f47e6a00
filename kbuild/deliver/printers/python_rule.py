"""A rule of the lock as a Python function.

Each new shape waits for the costs of all the choices, so a let that has the same formula in several
of them is computed once, and one that a choice's params make needless is left out.

Lets are not tested for overflow here. If one fails, the choice's planner refuses the call, and the
call then goes to the same choice as if this function had passed that one over.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from kbuild.deliver.printers.python_steps import PythonStepPrinter, function, indented
from kbuild.plan.lock.rule import COST, WHEN, Choice, Rule
from kbuild.plan.planner.steps import Assign, assignments


@dataclass(frozen=True)
class _Formula:
    text: str
    lets: frozenset[str]  # the variables of all the lets that it needs, directly or not


class _Variables:
    """The variables that all the choices of a rule use."""

    def __init__(self) -> None:
        self.shared: dict[str, str] = {}  # what no shape changes, by its text
        self.inputs: dict[str, str] = {}  # by their names
        self.lets: dict[str, _Formula] = {}  # each comes after those that it needs
        self._by_text: dict[str, str] = {}

    def variable_for(self, formula: _Formula, label: str) -> str:
        if formula.text.isidentifier():
            return formula.text
        variable = self._by_text.setdefault(formula.text, f"let{len(self.lets)}_{label}")
        self.lets.setdefault(variable, formula)
        return variable

    def assignments(self, wanted: frozenset[str]) -> list[str]:
        return [f"{name} = {each.text}" for name, each in self.lets.items() if name in wanted]


class _ChoicePrinter(PythonStepPrinter):
    def __init__(self, choice: Choice, variables: _Variables) -> None:
        super().__init__(choice.config, choice.inputs, choice.steps, variables.shared)
        self._all = variables
        self._needed: set[str] = set()
        self._is_in_let = False
        for name in self.inputs:
            own = f"in{len(variables.inputs)}_{self._identifiers[name]}"
            self._identifiers[name] = variables.inputs.setdefault(name, own)
        results = {step.name: self._assign(step) for step in assignments(choice.steps)}
        self.when, self.cost = results[WHEN], results[COST]

    def _assign(self, step: Assign) -> _Formula:
        tree = step.expr.tree
        self._is_in_let = step.name not in (WHEN, COST)
        self._needed = set()
        formula = _Formula(self.statement(tree), frozenset(self._needed))
        self._bounds.assign(step.name, tree)
        if (value := self.constant(tree)) is not None:
            self.constants[step.name] = value
        elif self._is_in_let:
            label = self._identifiers[step.name]
            self._identifiers[step.name] = self._all.variable_for(formula, label)
        return formula

    def identifier(self, variable: str) -> str:
        name = super().identifier(variable)
        if name in self._all.lets:
            self._needed |= {name, *self._all.lets[name].lets}
        return name

    def _fit(self, node: ast.expr, text: str) -> str:
        return f"({text})" if self._is_in_let else super()._fit(node, text)


def _unless_it_fails(lines: Iterable[str]) -> list[str]:
    """A let that has failed stays unassigned, so whatever needs it fails too."""
    return ["try:", *indented(lines), "except (*FAILURES, UnboundLocalError):", "    pass"]


def rule_function(name: str, rule: Rule) -> str:
    """Return `def name(card)`, which returns the rule's CostFunction."""
    variables = _Variables()
    printers = [_ChoicePrinter(choice, variables) for choice in rule.choices]
    users = Counter(let for each in printers for let in each.when.lets | each.cost.lets)
    common = frozenset(let for let, count in users.items() if count > 1)

    body = list(dict.fromkeys(line for each in printers for line in each.reads()))
    for assignment in variables.assignments(common):
        body += _unless_it_fails([assignment])
    body.append("found = []")
    for position, each in enumerate(printers):
        if_it_holds = [
            *variables.assignments(each.cost.lets - each.when.lets - common),
            f"cost = {each.cost.text}",
            "if cost < 1e999:",  # which is infinity, and leaves NaN out too
            f"    found.append((cost, {position}))",
        ]
        before = variables.assignments(each.when.lets - common)
        body += _unless_it_fails([*before, f"if {each.when.text}:", *indented(if_it_holds)])
    set_up = dict.fromkeys(line for each in printers for line in each.set_up())
    costs = ["def costs(values):", *indented([*body, "return found"])]
    return function(f"{name}(card)", [*set_up, "", *costs, "", "return costs"])
