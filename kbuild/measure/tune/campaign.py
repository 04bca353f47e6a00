"""The tuner's outer loop: every goal on every model of card, and the upkeep of the lock."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from kbuild.base.errors import KbuildError, UsageError, display_path
from kbuild.base.results import INLINE, Bindings, status_of
from kbuild.device.worker import DeviceWorker
from kbuild.hardware.target import Target
from kbuild.measure.tune.goals import list_goals, outdated_goals
from kbuild.measure.tune.result import TuneOutcome
from kbuild.measure.tune.search import Progress
from kbuild.measure.tune.tuner_pool import TunerPool
from kbuild.measure.verify.trials import Trial
from kbuild.plan.config_id import ConfigId
from kbuild.plan.lock.entries import lock_path
from kbuild.plan.lock.file import LockEntry, merge_locks, remove_entries
from kbuild.plan.selection import Selection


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
    entry: LockEntry


TuneEvent = TuneOutcome | Untunable | CardsStarted | EntryRemoved


@dataclass
class Campaign:
    """One run of `kbuild tune`."""

    tuners: TunerPool
    selection: Selection
    is_whole_project: bool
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

    def _without_a_card(self, error: KbuildError | None) -> Iterator[TuneEvent]:
        goals, refused = list_goals(self.selection, None)
        yield from map(Untunable.of, self.selection.in_this_shard(refused))
        for goal in self.selection.in_this_shard(goals):
            yield TuneOutcome(goal, error=error) if error else self.tuners.survey(goal)

    def _on_cards(self, card: Target, workers: Sequence[DeviceWorker]) -> Iterator[TuneEvent]:
        """Tune the `bench` cases, and this card's outdated entries; remove those that cannot be."""
        selection = self.selection
        goals, refused = list_goals(selection, card)
        yield from map(Untunable.of, selection.in_this_shard(refused))
        renewals, obsolete = outdated_goals(
            selection, self.tuners.builder, card, goals, self.is_whole_project
        )
        for entry in obsolete:
            assert entry.where and entry.where.path
            remove_entries(entry.where.path, [entry])
            self.changed_locks.add(entry.where.path)
            yield EntryRemoved(entry)
        for outcome in self.tuners.tune(
            selection.in_this_shard(goals + renewals), workers, self.progress
        ):
            if outcome.lock_changed:
                self.changed_locks.add(lock_path(outcome.goal.recipe))
            yield outcome


def merge_shards(selection: Selection, shard_locks: Sequence[Path]) -> set[Path]:
    """Merge the locks that shards wrote into the project's. Return its path if it changed."""
    for path in shard_locks:
        if not path.is_file():
            raise UsageError(f"there is no file {display_path(path)}")
    if selection.errors:
        return set()
    lock = lock_path(selection.recipes[0])
    return {lock} if merge_locks(lock, list(shard_locks)) else set()
