"""The tuner's outer loop: every goal on every model of card, and the upkeep of the lock."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

from kbuild.base.errors import KbuildError, UsageError, display_path
from kbuild.base.results import INLINE, Bindings, status_of
from kbuild.device.worker import DeviceWorker
from kbuild.hardware.target import Target
from kbuild.measure.tune.goals import list_goals, outdated_beside_rules, outdated_goals
from kbuild.measure.tune.ranges.goals import RuleGoal, gets_a_rule, list_rule_goals
from kbuild.measure.tune.ranges.result import RuleOutcome
from kbuild.measure.tune.ranges.run import survey
from kbuild.measure.tune.ranges.sample import ShapeOptions
from kbuild.measure.tune.result import TuneOutcome
from kbuild.measure.tune.search import Progress
from kbuild.measure.tune.space import Goal
from kbuild.measure.tune.tuner_pool import TunerPool
from kbuild.measure.verify.trials import Trial
from kbuild.plan.config_id import ConfigId
from kbuild.plan.lock.entries import card_and_variant, lock_path
from kbuild.plan.lock.model import LockEntry, Variants
from kbuild.plan.lock.update import merge_locks, remove_entry
from kbuild.plan.selection import Selection
from kbuild.recipe.cases import describe


@dataclass(frozen=True)
class UntunableResult:
    config: ConfigId = field(metadata=INLINE)
    status: str
    case: Bindings
    message: str


@dataclass(frozen=True)
class Untunable:
    """A recipe or a variant for which no search could be set up."""

    result: UntunableResult
    error: KbuildError

    @classmethod
    def of(cls, trial: Trial) -> Untunable:
        error = trial.error
        assert error
        config = ConfigId.of(trial.recipe, trial.config)
        return cls(UntunableResult(config, status_of(error), {}, str(error)), error)


@dataclass(frozen=True)
class CardsStarted:
    """The searches that follow run on these cards. It is sent only if there are several GPUs."""

    card: Target
    count: int


@dataclass(frozen=True)
class EntryRemoved:
    entry: LockEntry  # For a choice of a rule, the whole rule is removed.
    is_superseded: bool = False  # by a new rule. Otherwise nothing can run it any more.


TuneEvent = TuneOutcome | RuleOutcome | Untunable | CardsStarted | EntryRemoved


@dataclass
class Campaign:
    """One run of `kbuild tune`."""

    tuners: TunerPool
    selection: Selection
    is_whole_project: bool
    shapes: ShapeOptions
    warn: Callable[[str], None]
    progress: Callable[[], AbstractContextManager[Progress]]
    changed_locks: set[Path] = field(default_factory=set, init=False)

    def survey(self) -> Iterator[TuneEvent]:
        """Yield each goal's space, and what planning rules out. This needs no GPU."""
        return self._without_a_card(None)

    def run(self) -> Iterator[TuneEvent]:
        """Search for each goal, and write the winners to the lock."""
        try:
            groups = self.tuners.open_cards(self.selection, self.warn)
        except KbuildError as error:
            yield from self._without_a_card(error)
            return
        for workers in groups:
            card = workers[0].info().target
            assert card
            if len(groups) > 1 or len(workers) > 1:
                yield CardsStarted(card, len(workers))
            yield from self._on_cards(card, workers)

    @property
    def _by_case(self) -> Selection:
        """The recipes that get an entry for each case, and no rule."""
        selection = self.selection
        recipes = (r for r in selection.recipes if not gets_a_rule(r, selection, self.shapes))
        return replace(selection, recipes=tuple(recipes))

    def _rule_goals(self, card: Target | None) -> tuple[list[RuleGoal], list[Trial]]:
        selection, options = self.selection, self.tuners.options
        goals, refused = list_rule_goals(
            selection, card, self.shapes, options, self.is_whole_project
        )
        return selection.in_this_shard(goals), selection.in_this_shard(refused)

    def _without_a_card(self, error: KbuildError | None) -> Iterator[TuneEvent]:
        rules, refused = self._rule_goals(None)
        yield from map(Untunable.of, refused)
        for rule in rules:
            yield (
                RuleOutcome(rule, error=error) if error else survey(rule, self.tuners.options.seed)
            )
        goals, refused = list_goals(self._by_case, None)
        yield from map(Untunable.of, self.selection.in_this_shard(refused))
        for goal in self.selection.in_this_shard(goals):
            yield TuneOutcome(goal, error=error) if error else self.tuners.survey(goal)

    def _on_cards(self, card: Target, workers: Sequence[DeviceWorker]) -> Iterator[TuneEvent]:
        """Tune the rules, the `bench` cases and this card's outdated entries, and tidy the lock."""
        selection = self.selection
        rules, refused = self._rule_goals(card)
        yield from map(Untunable.of, refused)
        goals, unrunnable = list_goals(self._by_case, card)
        yield from map(Untunable.of, selection.in_this_shard(unrunnable))
        renewals, obsolete = outdated_goals(self._by_case, self.tuners.builder, card, goals)
        if selection.locks and self.is_whole_project and selection.is_complete and (goals or rules):
            obsolete += selection.locks.orphans(selection.recipes)
        yield from self._remove(obsolete, ())

        ruled: dict[Path, list[Variants]]
        ruled = {goal.recipe.path: [] for goal in goals if not goal.recipe.shapes}
        if rules:
            for rule in self.tuners.tune_rules(rules, workers, self.progress):
                if rule.draft:
                    ruled.setdefault(rule.goal.recipe.path, []).extend(rule.goal.variants)
                if rule.lock_changed:
                    self.changed_locks.add(lock_path(rule.goal.recipe))
                yield rule
        yield from self._tidy_beside_rules(card, ruled)

        for outcome in self.tuners.tune(
            selection.in_this_shard(goals + renewals), workers, self.progress
        ):
            if outcome.lock_changed:
                self.changed_locks.add(lock_path(outcome.goal.recipe))
                self._warn_if_ahead_of_a_rule(outcome.goal)
            yield outcome

    def _tidy_beside_rules(
        self, card: Target, ruled: Mapping[Path, Sequence[Variants]]
    ) -> Iterator[TuneEvent]:
        """`ruled` has, for each recipe that is tuned, the variants that have just got a rule."""
        selection = self.selection
        for recipe in (each for each in selection.recipes if each.path in ruled):
            new = ruled[recipe.path]
            obsolete, left = outdated_beside_rules(
                selection, self.tuners.builder, recipe, card, new
            )
            yield from self._remove(obsolete, new)
            for outdated in left if selection.shard[1] == 1 else ():
                advice = "tune it" if recipe.shapes else "tune it with --shapes, or delete it"
                self.warn(f"{outdated.error().message}; {advice}")

    def _remove(
        self, entries: Sequence[LockEntry], ruled: Sequence[Variants]
    ) -> Iterator[TuneEvent]:
        for entry in entries:
            assert entry.lock
            remove_entry(entry.lock, entry)
            self.changed_locks.add(entry.lock)
            yield EntryRemoved(entry, is_superseded=entry.variants in ruled)

    def _warn_if_ahead_of_a_rule(self, goal: Goal) -> None:
        recipe, locks = goal.recipe, self.selection.locks
        tuned = goal.target.name, describe(goal.variants)
        for entry in locks.entries(recipe) if locks else ():
            is_shipped_rule = entry.in_rule and entry.lock != lock_path(recipe)
            if is_shipped_rule and card_and_variant(entry) == tuned:
                self.warn(
                    f"your entries for {entry.owner_label} come before kbuild's own rule, also at"
                    " other shapes; to get a rule of your own, tune with --shapes or without --set"
                )
                return


def merge_shards(selection: Selection, shard_locks: Sequence[Path]) -> set[Path]:
    """Merge the locks that shards wrote into the project's. Return its path if it changed."""
    for path in shard_locks:
        if not path.is_file():
            raise UsageError(f"there is no file {display_path(path)}")
    if selection.errors:
        return set()
    lock = lock_path(selection.recipes[0])
    return {lock} if merge_locks(lock, list(shard_locks)) else set()
