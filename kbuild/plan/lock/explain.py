"""Why a case gets the choice of a rule that it does, for `kbuild plan`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from kbuild.base.errors import KbuildError
from kbuild.base.results import OPTIONAL, Bindings
from kbuild.plan.lock.rule import COST, Choice, Rule
from kbuild.plan.plan import Plan
from kbuild.plan.planner.evaluate import make_plan


@dataclass(frozen=True)
class ChoiceResult:
    choice: int
    params: Bindings
    schedule: Bindings | None = field(metadata=OPTIONAL)
    cost_us: float | None  # what its formula estimates; None if it has none, or does not compete
    status: str  # "chosen", "passed_over", "not_here", "refuses" or "fails"
    reason: str


def explain_rule(rule: Rule, plan: Plan) -> Sequence[ChoiceResult]:
    """Return what became of each choice at the plan's case."""
    results = []
    for choice in rule.choices:
        cost = choice.cost(plan.case, plan.target)
        config = choice.config
        results.append(
            ChoiceResult(
                choice.place.number,
                config.params,
                config.knobs or None,
                cost if choice.place.cost and cost < math.inf else None,
                *_outcome(choice, plan),
            )
        )
    return results


def _outcome(choice: Choice, plan: Plan) -> tuple[str, str]:
    if choice.config.tuned_as == plan.config.tuned_as:
        return "chosen", ""
    try:
        competes = COST in choice.variables(plan.case, plan.target)
    except KbuildError as error:
        return "fails", f"its `when` or `cost` fails: {error.message}"
    if not competes:
        return "not_here", f"`{choice.place.when}` does not hold"
    try:
        make_plan(choice.config, plan.case, plan.target, plan.seed)
    except KbuildError as error:
        return "refuses", error.message
    return "passed_over", ""
