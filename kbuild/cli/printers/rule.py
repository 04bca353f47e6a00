"""Printing what `tune` found over a recipe's shapes."""

from __future__ import annotations

from kbuild.base.errors import first_line
from kbuild.cli.output import INDENT, Output, table, tally
from kbuild.measure.tune.fit import Loss
from kbuild.measure.tune.ranges.result import RuleOutcome, RuleResult, RuleSummary, ShapeResult
from kbuild.measure.tune.result import MISBEHAVED
from kbuild.recipe.cases import describe

_MOST_WARNINGS = 5


def print_rule(output: Output, outcome: RuleOutcome, verbose: bool) -> None:
    goal, result = outcome.goal, outcome.result()
    output.add(result)
    name = " ".join(filter(None, (goal.recipe.name, describe(goal.variants[0]), str(goal.arch))))
    title = f"{name}  a rule over {len(result.shapes)} shape(s)"
    if result.same_for:
        title += f", also for {', '.join(map(describe, result.same_for))}"
    output.status(result.status, title)
    if result.rule:
        output.say(_choices(result.rule))
        output.say(_losses(result.rule))
    output.say(INDENT + _effort(result))
    if verbose:
        rows = [(describe(c.choices), c.status, first_line(c.reason)) for c in result.candidates]
        output.say(table(rows, INDENT))
        output.say(table([_shape_row(shape, result) for shape in result.shapes], INDENT))
    warnings = _warnings(outcome, result)
    for warning in warnings if verbose else warnings[:_MOST_WARNINGS]:
        output.note(f"warning: {name}: {warning}")
    if len(warnings) > _MOST_WARNINGS and not verbose:
        output.note(f"warning: {name}: and {len(warnings) - _MOST_WARNINGS} more: see --verbose")
    if outcome.error:
        output.fail(outcome.error)


def _choices(rule: RuleSummary) -> str:
    rows = [
        (number, describe(choice.choices) or "nothing to choose", f"{choice.shapes} shape(s)")
        for number, choice in enumerate(rule.choices, 1)
    ]
    return table(rows, INDENT)


def _losses(rule: RuleSummary) -> str:
    def text(loss: Loss | None) -> str:
        return f"{loss.mean:.1%} on average, {loss.worst:.1%} at worst" if loss else "not timed"

    rows = [("loss against the best measured", "the rule", "the default")]
    for kind, own, default in (
        ("held-out", rule.held_out, rule.default_held_out),
        ("fitted", rule.fitted, rule.default_fitted),
    ):
        if own:
            rows.append((f"  on {own.shapes} {kind} shape(s)", text(own), text(default)))
    return table(rows, INDENT)


def _effort(result: RuleResult) -> str:
    statuses = tally(candidate.status for candidate in result.candidates)
    text = f"{len(result.candidates)} candidate(s): {statuses}"
    if result.phase_seconds:
        phases = ", ".join(f"{name} {time:.1f}" for name, time in result.phase_seconds.items())
        text += f"; {result.measured} time(s) measured and {result.recalled} recalled"
        text += f" in {result.seconds:.1f} s ({phases})"
    return text


def _shape_row(shape: ShapeResult, result: RuleResult) -> tuple[str, ...]:
    label = describe(shape.case), "held out" if shape.held_out else ""
    if shape.us is None or shape.candidate is None:
        return *label, "", ""
    best_us, best = min((us, position) for position, us in enumerate(shape.us) if us is not None)
    own_us = shape.us[shape.candidate]
    own = "not timed" if own_us is None else f"{own_us:.2f} us"
    if best == shape.candidate:
        return *label, own, ""
    return *label, own, f"best {best_us:.2f} us: {describe(result.candidates[best].choices)}"


def _warnings(outcome: RuleOutcome, result: RuleResult) -> list[str]:
    warnings = []
    timed = sum(shape.us is not None for shape in result.shapes)
    if result.rule and timed < len(result.shapes):
        warnings.append(f"only {timed} of the {len(result.shapes)} shapes were timed")
    untried = sum(candidate.status == "untried" for candidate in result.candidates)
    if result.rule and untried:
        warnings.append(f"the budget was spent before the turn of {untried} candidate(s)")
    warnings += outcome.warnings
    # A recipe's author has listed these to be tried, so each one that is not is worth a warning.
    shown = (
        (*MISBEHAVED, "failed", "pruned") if outcome.goal.recipe.tuning.candidates else MISBEHAVED
    )
    for candidate in result.candidates:
        if candidate.status in shown:
            reason = first_line(candidate.reason)
            warnings.append(f"{describe(candidate.choices)} is excluded: {reason}")
    return warnings
