"""What tuning over shapes found. Every time and loss here is measured."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from kbuild.base.errors import KbuildError
from kbuild.base.results import INLINE, OPTIONAL, Bindings, status_of
from kbuild.measure.tune.fit import Loss
from kbuild.measure.tune.ranges.draft import Draft
from kbuild.measure.tune.ranges.goals import RuleGoal
from kbuild.plan.config_id import ConfigId
from kbuild.recipe.cases import show


@dataclass(frozen=True)
class ChoiceResult:
    candidate: int  # a position in `candidates`
    choices: Bindings
    when: str | None
    cost: str | None
    shapes: int  # how many of the timed shapes get it


@dataclass(frozen=True)
class RuleSummary:
    model: str  # the kind that won the cross-validation, or "unchanged" if the lock's rule stays
    choices: Sequence[ChoiceResult]
    held_out: Loss | None
    default_held_out: Loss | None
    fitted: Loss | None
    default_fitted: Loss | None


@dataclass(frozen=True)
class CandidateResult:
    choices: Bindings
    status: str
    reason: str


@dataclass(frozen=True)
class ShapeResult:
    case: Bindings
    weight: int
    held_out: bool
    us: Sequence[float | None] | None  # by candidate: None if unmeasured, infinite if it refuses
    candidate: int | None  # the one that the rule gives it


@dataclass(frozen=True, kw_only=True)
class RuleResult:
    config: ConfigId = field(metadata=INLINE)
    status: str
    message: str | None = field(default=None, metadata=OPTIONAL)
    device_name: str
    same_for: Sequence[Bindings]  # the other variants that get the rule
    rule: RuleSummary | None
    measured: int
    recalled: int
    seconds: float
    phase_seconds: Mapping[str, float]
    candidates: Sequence[CandidateResult]  # the default first
    shapes: Sequence[ShapeResult]


@dataclass
class RuleOutcome:
    """The state of one rule's tuning, which the tuner fills in as it goes."""

    goal: RuleGoal
    times: dict[int, list[float | None]] = field(default_factory=dict)  # by shape, once timed
    draft: Draft | None = None  # once it has been written
    error: KbuildError | None = None
    warnings: list[str] = field(default_factory=list)
    measured: int = 0
    recalled: int = 0
    seconds: float = 0.0
    phase_seconds: dict[str, float] = field(default_factory=dict)
    lock_changed: bool = False

    def _summary(self, draft: Draft) -> RuleSummary:
        choices = [
            ChoiceResult(
                column,
                self.goal.candidates[column].choices,
                place.when.text if place.when else None,
                place.cost.text if place.cost else None,
                int((draft.picks == column).sum()),
            )
            for column, place, _ in draft.choices
        ]
        losses = draft.held_out, draft.default_held_out, draft.fitted, draft.default_fitted
        return RuleSummary(draft.model, choices, *losses)

    def result(self) -> RuleResult:
        goal, draft = self.goal, self.draft
        picks = dict(zip(self.times, draft.picks.tolist(), strict=True)) if draft else {}
        shapes = [
            ShapeResult(
                {name: v if isinstance(v, int) else show(v) for name, v in shape.case.items()},
                shape.weight,
                shape.is_held_out,
                self.times.get(row),
                picks.get(row),
            )
            for row, shape in enumerate(goal.sample.shapes)
        ]
        config = ConfigId.of(goal.recipe)
        return RuleResult(
            config=replace(config, variants=goal.variants[0], arch=str(goal.arch)),
            status=status_of(self.error, "tuned" if draft else "planned"),
            message=str(self.error or ""),
            device_name=goal.target.name,
            same_for=goal.variants[1:],
            rule=self._summary(draft) if draft else None,
            measured=self.measured,
            recalled=self.recalled,
            seconds=self.seconds,
            phase_seconds=self.phase_seconds,
            candidates=[CandidateResult(c.choices, c.status, c.reason) for c in goal.candidates],
            shapes=shapes,
        )
